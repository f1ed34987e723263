"""The Airflow DAG that tests whether a node is fit to measure on."""

from cotenant.orchestration.dags.probes import build_probe_dag

node_probe = build_probe_dag()
