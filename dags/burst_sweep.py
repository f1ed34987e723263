"""The Airflow DAG that simulates queueing and cloud bursting."""

from cotenant.orchestration.sweep_builders import build_burst_dag

burst_sweep = build_burst_dag()
