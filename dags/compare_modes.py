"""The Airflow DAG that runs several modes as one study."""

from cotenant.orchestration.dags.study import build_compare_dag

compare_modes = build_compare_dag()
