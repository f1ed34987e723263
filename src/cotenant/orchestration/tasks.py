"""The Python tasks of the DAGs: each hands over to a plain function."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from airflow.sdk import Context, get_current_context
from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException

from cotenant.benchmark.deploy.preflight import plan_gaps
from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.run import Run
from cotenant.benchmark.steps import prepare as steps
from cotenant.benchmark.steps.teardown import tear_down
from cotenant.benchmark.store.runs import RunRow
from cotenant.common.errors import CotenantError
from cotenant.config.identity import STUDY_DAG_ID, SWEEP_DAG_IDS, bench_dag_id, study_run_id
from cotenant.config.job_plans import JOB_KINDS
from cotenant.config.secrets import redacted
from cotenant.jobs.interruptions import latest_ending, was_stopped
from cotenant.jobs.job import Job, P, conclude_job
from cotenant.jobs.store import JobRow
from cotenant.kube.client import Cluster
from cotenant.kube.node.autoscalers import keep_node, may_patch_node, release_holder
from cotenant.orchestration import services, stopping
from cotenant.orchestration.freezing import frozen_run, frozen_site, frozen_study, release
from cotenant.orchestration.janitor import Janitor
from cotenant.orchestration.resuming import attended, ending_of, resume
from cotenant.orchestration.selection import chosen_modes
from cotenant.orchestration.study_runs import SEARCHED_ARMS_KEY
from cotenant.orchestration.task_context import (
    RETRIES_KEY,
    TURN_KEY,
    VALIDATE_TASK,
    fail_without_retry,
    given_params,
    is_active,
    run_of,
)
from cotenant.planning.store.simulations import SimulationRow
from cotenant.study.plan.build import Slot, plan_study
from cotenant.study.plan.estimate import estimate_study, in_words
from cotenant.study.store.judging import judge
from cotenant.study.store.studies import (
    StoredSearch,
    close_study,
    earlier_start_ups,
    open_study,
    running_study_of,
    runs_of_study,
)

logger = logging.getLogger(__name__)
# An XCom of a study's `validate`: by site, the node that it keeps from autoscalers.
_KEPT_NODES_KEY = "kept_nodes"
# How long `conclude` holds a worker while a run is ending, and how long it then leaves it free.
_RUN_END_WAIT_S = 20
_RUN_END_PAUSE = timedelta(seconds=5)


@contextmanager
def validating(context: Context) -> Iterator[None]:
    """Run a DAG's first task, and close its row if the DAG run ends there.

    No teardown follows a first task that fails or is marked by hand, yet a run that is resuming
    has an open row, and so has a study or a sweep that this task has just recorded.
    """
    stopping.begin(context)
    record = stopping.interruptions_of(context["dag_run"])
    try:
        with fail_without_retry():
            yield
    except AirflowFailException as error:
        record.note("failed", str(error))
        _close_unstarted(context)
        raise
    if record.ending().stopped:
        _close_unstarted(context)
        raise AirflowFailException("It was stopped. To resume it, clear the DAG run.")


def _close_unstarted(context: Context) -> None:
    warehouse, own_id = services.connect_warehouse(), services.dag_run_uuid(context)
    dag_id, ending = context["dag_run"].dag_id, latest_ending(warehouse, own_id)
    if dag_id == STUDY_DAG_ID:
        if ending.stopped and runs_of_study(warehouse, own_id) and not _active_runs(context):
            _close_study(context)
    elif dag_id in SWEEP_DAG_IDS:
        if ending.stopped and not ending.failed:
            SimulationRow(warehouse, own_id).close(ending.stopped)
    elif dag_id in JOB_KINDS:
        row = JobRow(warehouse, own_id)
        if (row.outcome() or [None])[0] == "running" and not row.live_attempt():
            row.close(
                row.latest_attempt() or 1, [f"It could not be resumed: {ending.failed}"], ending
            )
    elif (run := RunRow(warehouse, own_id)).outcome() and not run.live_attempt():
        run.close(None, ending=ending)
        judge(warehouse, own_id)


def validate_run(mode_name: str) -> dict[str, Any]:
    with validating(context := get_current_context()):
        given = given_params(context)
        given.pop(TURN_KEY, None)
        plan = frozen_run(context, lambda found: plan_run(found, mode_name, given))
        return plan.model_dump(mode="json")


def run_step(step: Callable[..., None], *args: object) -> None:
    with attended(context := get_current_context()):
        step(run_of(context), *args)


def tear_down_run(run: Run) -> None:
    tear_down(run, partial(ending_of, get_current_context()))


def conclude_or_resume_run() -> None:
    """Start another attempt if the run is due one, and otherwise give its verdict."""
    run, ending = run_of(context := get_current_context()), ending_of(context)
    with suppress(CotenantError):  # The janitor clears what is left.
        if run.row.live_attempt():
            tear_down_run(run)
        elif ending.stopped:
            # Airflow skips the teardown of a run that was stopped just as it took the lease.
            run.lease.release()
    run.row.close(None, ending=ending)
    if cause := run.row.why_resumed(ending):
        resume(context, cause)
    if ending.stopped == stopping.STUDY_DELETED:
        _close_deleted_study(run)
    with fail_without_retry():
        if ending.stopped and not run.row.outcome():
            raise CotenantError(f"{ending.stopped} before it had the node.")
        steps.verdict(run)
    release(context)


def _close_deleted_study(run: Run) -> None:
    """Close the row of the run's study, which has no task left to do so."""
    if study := running_study_of(run.warehouse, run.dag_id, run.dag_run_id):
        close_study(run.warehouse, study.study_id)
        judge(run.warehouse, study.study_id)


def conclude_or_resume_job(job: Job[P], find_problems: Callable[[Job[P]], Sequence[str]]) -> None:
    """Start another attempt if a power run or a set of probes was cut off, or give its verdict."""
    ending = ending_of(context := get_current_context())
    if ending.cut_off and ending.resumes():
        resume(context, ending.cut_off)
    if ending.stopped and job.plan.needs_node and not job.row.live_attempt():
        with suppress(CotenantError):
            job.lease.release()
    with fail_without_retry():
        if ending.stopped and not job.row.outcome():
            raise CotenantError(f"{ending.stopped} before it had the node.")
        conclude_job(job, find_problems, ending)
    release(context)


def validate_study() -> list[dict[str, Any]]:
    """Records the study, and returns what starts each of its runs."""
    with validating(context := get_current_context()):
        return _open_study(context)


def _open_study(context: Context) -> list[dict[str, Any]]:
    plan = frozen_study(context, lambda found: plan_study(found, given_params(context), _find_gaps))
    for arm, reason in plan.skipped.items():
        logger.warning("Leaving out %s: %s", arm, reason)
    warehouse, study_id = services.connect_warehouse(), services.dag_run_uuid(context)
    earlier = earlier_start_ups(warehouse, plan.plans.values())
    estimates = [estimate for _, estimate in estimate_study(plan, earlier)]
    logger.info(in_words(estimates))
    turns = [_turn(study_id, slot, slot.arm in plan.searches) for slot in plan.slots]
    slots = [
        slot.model_dump(include={"position", "round", "arm"})
        | {"dag_id": turn["trigger_dag_id"], "dag_run_id": turn["trigger_run_id"]}
        for slot, turn in zip(plan.slots, turns, strict=True)
        if slot.arm not in plan.searches
    ]
    open_study(
        warehouse,
        study_id,
        context["dag_run"].run_id,
        plan.settings,
        slots,
        plan.skipped,
        plan.searches,
        sum(each.device_s for each in estimates),
        plan.conf,
    )
    if context["dag_run"].clear_number:
        judge(warehouse, study_id)  # The stored verdict says that it has ended.
    _keep_nodes(context, study_id, plan.plans.values())
    searched = (arm for search in plan.searches.values() for arm in search.arms.values())
    context["ti"].xcom_push(SEARCHED_ARMS_KEY, {arm: plan.plans[arm].settings for arm in searched})
    context["ti"].xcom_push(RETRIES_KEY, plan.retries)
    return turns


def _keep_nodes(context: Context, study_id: UUID, plans: Iterable[RunPlan]) -> None:
    """Keep autoscalers off the study's nodes, which are empty before and between its runs."""
    sites = {plan.site.name: plan.site for plan in plans if may_patch_node(plan.site)}
    context["ti"].xcom_push(_KEPT_NODES_KEY, {name: site.node for name, site in sites.items()})
    for site in sites.values():
        keep_node(services.connect_cluster(site), site.node, str(study_id))


def prepare_turn(context: Context) -> None:
    """Mark the study's nodes before a run, since a study that is resumed has given them up.

    A task that was marked by hand runs on for some seconds, and must start no run in that time.
    """
    _on_kept_nodes(context, keep_node)
    if stopping.interruptions_of(context["dag_run"]).ending().stopped:
        raise AirflowFailException("The study was stopped")


def has_succeeded(context: Context, dag_id: str, dag_run_id: str) -> bool:
    """Tell whether the warehouse holds a whole result of this run of the study."""
    runs = runs_of_study(services.connect_warehouse(), services.dag_run_uuid(context))
    return (dag_id, dag_run_id, "succeeded") in {(r.dag_id, r.dag_run_id, r.status) for r in runs}


def was_run_stopped(dag_id: str, dag_run_id: str) -> bool:
    return was_stopped(services.connect_warehouse(), dag_id, dag_run_id)


def _on_kept_nodes(context: Context, change: Callable[[Cluster, str, str], None]) -> None:
    kept = context["ti"].xcom_pull(VALIDATE_TASK, key=_KEPT_NODES_KEY) or {}
    for name, node in kept.items():
        try:
            cluster = services.connect_cluster(frozen_site(context, name))
            change(cluster, node, str(services.dag_run_uuid(context)))
        except CotenantError as error:  # A run sets marks of its own, and the janitor lifts any.
            logger.warning("Cannot change the marks against autoscalers on %s: %s", node, error)


def _turn(study_id: UUID, slot: Slot, is_search: bool) -> dict[str, Any]:
    """The arguments of its RunModeOperator."""
    return {
        "trigger_dag_id": bench_dag_id(slot.mode),
        "trigger_run_id": study_run_id(study_id, slot.mode, slot.arm, slot.round),
        "conf": slot.conf,
        **({"search": {"arm": slot.arm, "round": slot.round}} if is_search else {}),
    }


def stored_search(context: Context, arm: str, round_: int) -> StoredSearch:
    study_id = services.dag_run_uuid(context)
    return StoredSearch.load(services.connect_warehouse(), study_id, arm, round_)


def conclude_study() -> None:
    """Wait until none of the study's runs holds the node, and then close the study's row."""
    ending = ending_of(context := get_current_context())
    deadline, active = time.monotonic() + _RUN_END_WAIT_S, _active_runs(context)
    while active := [each for each in active if is_active(context, *each)]:
        if time.monotonic() > deadline:
            logger.info("Waiting for the run %s of %s to end", active[0][1], active[0][0])
            raise AirflowRescheduleException(datetime.now(UTC) + _RUN_END_PAUSE)
        time.sleep(1)
    with fail_without_retry():
        if failure := _close_study(context):
            study_id = services.dag_run_uuid(context)
            raise CotenantError(
                failure if ending.stopped else f"The study {study_id} failed: {failure}"
            )
    release(context)


def _active_runs(context: Context) -> list[tuple[str, str]]:
    """Return the DAG and the DAG run id of each of the study's runs that has not ended."""
    runs = runs_of_study(services.connect_warehouse(), services.dag_run_uuid(context))
    unfinished = ((run.dag_id, run.dag_run_id) for run in runs if run.status != "succeeded")
    return [each for each in unfinished if is_active(context, *each)]


def _close_study(context: Context) -> str | None:
    warehouse, study_id = services.connect_warehouse(), services.dag_run_uuid(context)
    _on_kept_nodes(context, release_holder)
    for run in runs_of_study(warehouse, study_id):
        # One that was stopped between two attempts has had no teardown to close it.
        row = RunRow(warehouse, run.run_id) if run.run_id and run.status == "running" else None
        if run.run_id and row and not row.live_attempt():
            row.close(None, ending=latest_ending(warehouse, run.run_id))
    failure = close_study(warehouse, study_id)
    judge(warehouse, study_id)
    return failure


def clear_up() -> None:
    janitor = Janitor(
        services.catalogue(),
        services.connect_warehouse(),
        # It comes round again soon.
        partial(services.connect_cluster, retry_timeout_s=0),
        partial(is_active, get_current_context()),
    )
    with fail_without_retry():
        janitor.run()


def _find_gaps(plan: RunPlan) -> list[str]:
    if plan.mode.name not in {mode.name for mode in chosen_modes(services.catalogue())}:
        return ["Airflow's setting [cotenant] modes leaves out its DAG"]
    plan = redacted(plan)
    return plan_gaps(services.connect_cluster(plan.site, retry_timeout_s=0, plan=plan), plan)
