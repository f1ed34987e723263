"""The Airflow DAG that simulates placement policies."""

from cotenant.orchestration.dags.sweeps import build_placement_dag

placement_sweep = build_placement_dag()
