"""The Airflow DAG that runs several modes as one study."""

from cotenant.orchestration.builders import build_compare_dag

compare_modes = build_compare_dag()
