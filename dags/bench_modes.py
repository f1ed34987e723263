"""An Airflow DAG, `bench_<mode>`, for each file in the templates' `modes` folders."""

from cotenant.orchestration.dags.benchmark import build_bench_dags

globals().update({dag.dag_id: dag for dag in build_bench_dags()})
