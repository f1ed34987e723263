"""The Airflow DAG that records a device under stress and trains power models."""

from cotenant.orchestration.dags.power import build_power_dag

power_model = build_power_dag()
