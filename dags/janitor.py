"""The Airflow DAG that clears away what dead runs have left."""

from cotenant.orchestration.dags.janitor import build_janitor_dag

janitor = build_janitor_dag()
