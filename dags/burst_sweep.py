"""The Airflow DAG that simulates queueing and cloud bursting."""

from cotenant.orchestration.dags.sweeps import build_burst_dag

burst_sweep = build_burst_dag()
