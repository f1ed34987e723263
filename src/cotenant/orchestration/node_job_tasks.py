"""Airflow's side of a node job: the tasks from which its DAG is built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import Context, get_current_context

from cotenant.common.errors import CotenantError
from cotenant.config.catalogue import Catalogue
from cotenant.config.job_plans import JobPlan
from cotenant.orchestration import task_code
from cotenant.orchestration.dag_parts import REPEATABLE, python_task
from cotenant.orchestration.operators import OutlivingPodOperator
from cotenant.orchestration.sensors import NodeLeaseSensor
from cotenant.orchestration.task_context import VALIDATE_TASK, given_params

if TYPE_CHECKING:
    from cotenant.jobs.job import Job, JobAttempt, P
    from cotenant.kube.lease import NodeLease
    from cotenant.kube.pods import Create, Manifest

MakePlan = Callable[[Catalogue, Mapping[str, Any]], JobPlan]


def job_of(context: Context, plan_type: type[P]) -> Job[P]:
    plan = plan_type.model_validate(context["ti"].xcom_pull(task_ids=VALIDATE_TASK))
    services = task_code.services
    return task_code.node_job.Job(
        job_id=services.dag_run_uuid(context),
        dag_id=context["dag_run"].dag_id,
        dag_run_id=context["dag_run"].run_id,
        plan=plan,
        connect=partial(services.connect_cluster, plan.site, plan=plan),
        warehouse=services.connect_warehouse(),
    )


def validation_task(plan_type: type[JobPlan], make_plan: MakePlan) -> PythonOperator:
    def validate() -> dict[str, Any]:
        with task_code.tasks.validating(context := get_current_context()):
            plan = task_code.freezing.frozen_job(
                context, plan_type, lambda catalogue: make_plan(catalogue, given_params(context))
            )
            return plan.model_dump(mode="json")

    return python_task(VALIDATE_TASK, validate, **REPEATABLE)


def job_task(
    task_id: str, plan_type: type[P], step: Callable[[Job[P]], None], **options: Any
) -> PythonOperator:
    def run() -> None:
        with task_code.resuming.attended(context := get_current_context()):
            step(job_of(context, plan_type))

    return python_task(task_id, run, **options)


def verdict_task(
    plan_type: type[P], find_problems: Callable[[Job[P]], Sequence[str]]
) -> PythonOperator:
    def conclude() -> None:
        task_code.tasks.conclude_or_resume_job(
            job_of(get_current_context(), plan_type), find_problems
        )

    return python_task("verdict", conclude, **REPEATABLE)


class JobLeaseSensor(NodeLeaseSensor):
    def __init__(self, plan_type: type[JobPlan], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_type = plan_type

    def lease_of(self, context: Context) -> NodeLease | None:
        job = job_of(context, self.plan_type)
        return job.lease if job.plan.needs_node else None


class JobPodOperator(OutlivingPodOperator):
    """Does nothing in a job that needs no node."""

    plan_type: ClassVar[type[JobPlan]]

    def execute(self, context: Context) -> None:
        if not (job := job_of(context, self.plan_type)).plan.needs_node:
            self.log.info("This job works from stored data, and starts no pod")
            return
        with (
            task_code.resuming.attended(context),
            job.step() as attempt,
            self.on_site(job.plan.site),
        ):
            self.work(attempt, partial(self._create, attempt, context))

    def work(self, attempt: JobAttempt[Any], create: Create) -> None:
        raise NotImplementedError

    def _create(
        self, attempt: JobAttempt[Any], context: Context, part: str, made: Manifest
    ) -> None:
        self.require_not_killed()
        attempt.require_current()
        cluster, metadata = attempt.job.cluster, made["metadata"]
        if made["kind"] == "Pod" and cluster.pod(metadata["namespace"], metadata["name"]):
            raise CotenantError(f"This attempt has a {part} pod already. Clear the whole DAG run.")
        suffix = "" if made["kind"] == "Pod" else f"-{made['kind'].lower()}"
        keep = partial(attempt.keep_json, "manifest", f"manifests/{part}{suffix}.json")
        if made["kind"] == "Pod":
            self.start_pod(made, context, keep, cluster.private)
            return
        keep(made)
        cluster.create(made)
