"""The DAGs that run a grid of simulations in batches."""

from datetime import timedelta

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, conf

from cotenant.config.identity import BURST_DAG_ID, PLACEMENT_DAG_ID
from cotenant.orchestration import task_code
from cotenant.orchestration.dag_parts import REPEATABLE, new_dag, python_task
from cotenant.orchestration.form import with_form
from cotenant.orchestration.sweep_form import sweep_form
from cotenant.orchestration.task_context import VALIDATE_TASK

_BATCH_LIMIT = timedelta(hours=24)


def build_placement_dag() -> DAG:
    """`placement_sweep`: simulates how policies place pods on a cluster's GPUs."""
    description = "Simulates how much of a cluster's GPUs each placement policy can allocate."
    return _sweep_dag(PLACEMENT_DAG_ID, description, "placements")


def build_burst_dag() -> DAG:
    """`burst_sweep`: simulates a queue that overflows into a cloud."""
    description = "Simulates what each policy of queueing and cloud bursting costs, and its waits."
    return _sweep_dag(BURST_DAG_ID, description, "bursts")


def _sweep_dag(dag_id: str, description: str, view: str) -> DAG:
    doc = _DOC.format(view=view)
    with new_dag(dag_id, description, doc, "simulated", task_defaults=REPEATABLE) as dag:
        validate = python_task(VALIDATE_TASK, lambda: task_code.sweep_tasks.validate_sweep())
        validate.as_setup()
        batches = PythonOperator.partial(
            task_id="simulate",
            python_callable=_simulate,
            execution_timeout=_BATCH_LIMIT,
            # So that a benchmark, whose device would wait, still finds a free worker.
            max_active_tis_per_dag=conf.getint("cotenant", "sweep_tasks", fallback=0) or None,
            do_xcom_push=False,
        ).expand(op_args=validate.output)
        # A teardown, so that the row is closed even if the DAG run is marked as failed.
        conclude = python_task("conclude", lambda: task_code.sweep_tasks.conclude_sweep())
        batches >> conclude.as_teardown(setups=validate, on_failure_fail_dagrun=True)
    return with_form(dag, sweep_form(dag_id))


def _simulate(*batch: int) -> None:
    task_code.sweep_tasks.simulate(*batch)


_DOC = """
Simulates every combination of the listed options. Nothing is run on a cluster.

`validate` checks the input and stores it, and `simulate` runs the cases in batches, storing them
as they end. A batch that is retried or cleared runs only what is missing.

Results: the run's **Report** tab, or `results.{view}`.
"""
