"""The Airflow DAG that plans a fleet for a list of services, and verifies the plan."""

from cotenant.orchestration.dags.fleet import build_fleet_dag

size_fleet = build_fleet_dag()
