"""The DAG that records a device under stress, and trains power models on that."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import DAG, BaseOperator, Context, chain

from cotenant.config.catalogue import Catalogue
from cotenant.config.identity import POWER_DAG_ID
from cotenant.orchestration import task_code
from cotenant.orchestration.dag_parts import LOAD_LIMIT, REPEATABLE, SWITCH_LIMIT, new_dag
from cotenant.orchestration.form import with_form
from cotenant.orchestration.node_job_tasks import (
    JobLeaseSensor,
    JobPodOperator,
    job_of,
    job_task,
    validation_task,
    verdict_task,
)
from cotenant.orchestration.power_form import power_form
from cotenant.power.plan import PowerPlan

if TYPE_CHECKING:
    from cotenant.kube.pods import Create
    from cotenant.orchestration.power_stages import PowerJob
    from cotenant.power.record.recorder import PowerAttempt

_STAGES = ("extract", "isolate", "train", "publish")


class PowerPodOperator(JobPodOperator):
    plan_type = PowerPlan


class PowerPreflightOperator(PowerPodOperator):
    def execute(self, context: Context) -> None:
        with task_code.resuming.attended(context):
            task_code.node_job.open_job(job_of(context, PowerPlan))
        super().execute(context)

    def work(self, attempt: PowerAttempt, create: Create) -> None:
        task_code.power_preflight.preflight(attempt, create)


class TryLoadsOperator(PowerPodOperator):
    def work(self, attempt: PowerAttempt, create: Create) -> None:
        task_code.power_steps.try_loads(attempt, create)


class ServeOperator(PowerPodOperator):
    def work(self, attempt: PowerAttempt, create: Create) -> None:
        task_code.power_steps.serve(attempt, create)


def build_power_dag() -> DAG:
    """`power_model`: records a device at idle and under stress, and trains models of its power."""
    description = "Records a device under stress, and trains models of the power that it draws."
    limit = {"execution_timeout": SWITCH_LIMIT}
    with new_dag(POWER_DAG_ID, description, _DOC, "power", task_defaults=limit) as dag:
        validate = validation_task(
            PowerPlan, lambda *given: task_code.power_stages.make_plan(*given)
        )
        # As setups, these run again whenever a later one is cleared: a recording is of one piece.
        setups = [
            JobLeaseSensor(task_id="lease", plan_type=PowerPlan),
            PowerPreflightOperator(task_id="preflight"),
            TryLoadsOperator(task_id="try_loads"),
            _on_node("collect_idle", lambda attempt: task_code.power_steps.collect_idle(attempt)),
            _on_node(
                "stress",
                lambda attempt: task_code.power_steps.run_stresses(attempt),
                execution_timeout=LOAD_LIMIT,
            ),
            ServeOperator(task_id="serve", execution_timeout=LOAD_LIMIT),
        ]
        collect = _on_node("collect", lambda attempt: task_code.power_steps.collect(attempt))
        teardown = job_task("teardown", PowerPlan, _tear_down, **REPEATABLE)
        teardown.as_teardown(setups=setups)
        stages = [
            job_task(name, PowerPlan, partial(_run_stage, name), **REPEATABLE) for name in _STAGES
        ]
        verdict = verdict_task(PowerPlan, _find_problems).as_teardown(
            setups=validate, on_failure_fail_dagrun=True
        )
        chain(validate, *setups, collect, teardown, *stages, verdict)
        collect >> stages[0]
        teardown >> verdict
    return with_form(dag, power_form(Catalogue()))


def _on_node(task_id: str, step: Callable[[PowerAttempt], None], **options: Any) -> BaseOperator:
    def run(job: PowerJob) -> None:
        if job.plan.needs_node:
            with job.step() as attempt:
                step(attempt)

    return job_task(task_id, PowerPlan, run, **options)


def _run_stage(name: str, job: PowerJob) -> None:
    task_code.power_stages.run_stage(name, job)


def _tear_down(job: PowerJob) -> None:
    steps = task_code.power_steps
    task_code.node_job.tear_down_job(job, steps.save_samples, steps.save_logs)


def _find_problems(job: PowerJob) -> list[str]:
    return task_code.power_stages.find_problems(job)


_DOC = """
Takes the node, checks that it has a meter, and records it at idle and under each load, with rests
between them. Then it gives the node back, trains power models, and pushes them to the site's store.
With `retrain_from` it trains on an earlier run's samples, and touches no node.

`verdict` is green only if the recording is whole, a meter is sound, models are trained and the push
has succeeded. After a failed push, clear `publish` alone.

Results: the run's **Report** tab, or `results.power_models` and `results.power_samples`.
"""
