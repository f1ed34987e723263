"""The tasks of `power_model` that need no node: its first, and those from `extract` on."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any
from uuid import UUID

from airflow.sdk import get_current_context

from cotenant.common.errors import CotenantError, describe_failure
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import RuntimeOverride
from cotenant.jobs.job import Job
from cotenant.orchestration import services
from cotenant.power import steps as power_training
from cotenant.power.plan import STRESS_NG, EarlierRun, PowerPlan, plan_power
from cotenant.power.store.recordings import (
    earlier_power_run,
    flags_of,
    load_recording,
    reuse_recording,
)
from cotenant.power.train.recording import check_recording

logger = logging.getLogger(__name__)
PowerJob = Job[PowerPlan]
_FAILURE_KEY = "failure"


def make_plan(catalogue: Catalogue, given: Mapping[str, Any]) -> PowerPlan:
    plan = plan_power(catalogue, given, _find_earlier)
    power_training.check_abs_models(services.connect_warehouse(), plan.params)
    if store := plan.site.power.store:
        from cotenant.orchestration.publishing import store_access

        store_access(store)
    for note in plan.notes():
        logger.info(note)
    return _with_stress_ng(plan) if plan.stresses and not plan.on_gpu else plan


def _find_earlier(text: str) -> EarlierRun:
    with closing(services.open_warehouse()) as connection:
        return earlier_power_run(connection, text)


def _with_stress_ng(plan: PowerPlan) -> PowerPlan:
    """The embedded node pulls no images, so the program is fetched, before the node is taken."""
    from cotenant.stack.embedded_site import KUBERNETES_CONN_ID
    from cotenant.stack.probe_software import stress_ng

    runtimes = plan.site.runtimes
    if plan.site.kubernetes_conn_id != KUBERNETES_CONN_ID or STRESS_NG in runtimes:
        return plan
    fetched = RuntimeOverride(image=runtimes["collector"].image, program=str(stress_ng()))
    site = plan.site.model_copy(update={"runtimes": runtimes | {STRESS_NG: fetched}})
    return plan.model_copy(update={"site": site})


def _extract(job: PowerJob) -> list[str]:
    if earlier := job.plan.params.retrain_from:
        reuse_recording(job.warehouse, job.job_id, UUID(earlier))
    sound, flags = check_recording(load_recording(job.warehouse, job.job_id))
    problems = [f"{name}: {reason}" for name, reason in flags.items()]
    if problems and not sound.meters:
        raise CotenantError(f"No meter can be trusted. {'; '.join(problems)}")
    return problems + power_training.extract(job.warehouse, job.job_id, sound, job.plan.params)


def _publish(job: PowerJob) -> list[str]:
    from cotenant.orchestration.publishing import publish

    return [publish(job.warehouse, job.plan.site.power.store, job.job_id)]


STAGES: dict[str, Callable[[PowerJob], list[str]]] = {
    "extract": _extract,
    "isolate": lambda job: power_training.isolate(job.warehouse, job.job_id, job.plan.params),
    "train": lambda job: power_training.train(job.warehouse, job.job_id, job.plan.params),
    "publish": _publish,
}


def run_stage(name: str, job: PowerJob) -> None:
    """Leaves word for the verdict, which Airflow removes when the task runs again."""
    task = get_current_context()["ti"]
    try:
        lines = STAGES[name](job)
    except Exception as error:
        task.xcom_push(_FAILURE_KEY, describe_failure(error))
        raise
    task.xcom_push(_FAILURE_KEY, "")
    for line in lines:
        logger.info("%s", line)


def find_problems(job: PowerJob) -> list[str]:
    task = get_current_context()["ti"]
    for name in STAGES:
        if (failure := task.xcom_pull(task_ids=name, key=_FAILURE_KEY)) != "":
            return [f"{name}: {failure or 'it has not run to its end'}"]
    if job.plan.needs_node and (cause := flags_of(job.warehouse, job.job_id).get("incomplete")):
        return [cause]
    return list(filter(None, [power_training.why_unsound(job.warehouse, job.job_id)]))
