"""The Airflow DAG that loads servers which already run, as a site lists them."""

from cotenant.orchestration.dags.endpoints import build_endpoints_dag

measure_endpoints = build_endpoints_dag()
