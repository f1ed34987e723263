"""The Python tasks of the DAGs: each hands over to a plain function."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from uuid import UUID

from airflow.sdk import Context, get_current_context

from cotenant.cluster.api import Cluster
from cotenant.cluster.node_autoscalers import keep_node, may_patch_node, release_holder
from cotenant.cluster.preflight import plan_gaps
from cotenant.errors import CotenantError
from cotenant.orchestration import services
from cotenant.orchestration.janitor import Janitor
from cotenant.orchestration.selection import chosen_modes
from cotenant.orchestration.study_runs import SEARCHED_ARMS_KEY
from cotenant.orchestration.task_context import (
    RETRIES_KEY,
    VALIDATE_TASK,
    failing_plainly,
    given_params,
    is_active,
    run_of,
)
from cotenant.spec.estimate import estimate_study, in_words
from cotenant.spec.identity import bench_dag_id, study_run_id
from cotenant.spec.plan import RunPlan, plan_run
from cotenant.spec.site import CHOSEN_NODES_KEY, ChosenNodes, Site
from cotenant.spec.study import Slot, plan_study
from cotenant.spec.withholding import withheld
from cotenant.warehouse.judging import judge
from cotenant.warehouse.start_ups import earlier_start_ups
from cotenant.warehouse.studies import close_study, open_study
from cotenant.warehouse.tenant_searches import StoredSearch

logger = logging.getLogger(__name__)
# An XCom of a study's `validate`: by site, the node that it keeps from autoscalers.
_KEPT_NODES_KEY = "kept_nodes"


def validate_run(mode_name: str) -> dict[str, Any]:
    with failing_plainly():
        given = given_params(get_current_context())
        chosen = ChosenNodes.parse({"nodes": given.pop(CHOSEN_NODES_KEY, {})}, CHOSEN_NODES_KEY)
        plan = plan_run(services.catalogue(chosen.nodes), mode_name, given)
        return withheld(plan).model_dump(mode="json")


def run_step(step: Callable[..., None], *args: object) -> None:
    with failing_plainly():
        step(run_of(get_current_context()), *args)


def validate_study() -> list[dict[str, Any]]:
    """Records the study, and returns what starts each of its runs."""
    context, catalogue = get_current_context(), services.catalogue()
    with failing_plainly():
        plan = plan_study(catalogue, given_params(context), _find_gaps)
    for arm, reason in plan.skipped.items():
        logger.warning("Leaving out %s: %s", arm, reason)
    warehouse, study_id = services.connect_warehouse(), services.dag_run_uuid(context)
    earlier = earlier_start_ups(warehouse, plan.plans.values())
    estimates = [estimate for _, estimate in estimate_study(plan, earlier)]
    logger.info(in_words(estimates))
    turns = [_turn(study_id, slot, slot.arm in plan.searches) for slot in plan.slots]
    if chosen := catalogue.chosen_nodes().model_dump()["nodes"]:
        turns = [turn | {"conf": turn["conf"] | {CHOSEN_NODES_KEY: chosen}} for turn in turns]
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
    with failing_plainly():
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


def keep_nodes_again(context: Context) -> None:
    """Mark the study's nodes before a run, since a study that is resumed has given them up."""
    _on_kept_nodes(context, keep_node)


def _on_kept_nodes(context: Context, change: Callable[[Cluster, str, str], None]) -> None:
    kept = context["ti"].xcom_pull(VALIDATE_TASK, key=_KEPT_NODES_KEY) or {}
    for name, node in kept.items():
        try:
            cluster = services.connect_cluster(services.catalogue().get(Site, name))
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
    context = get_current_context()
    study_id = services.dag_run_uuid(context)
    with failing_plainly():
        _on_kept_nodes(context, release_holder)
        failure = close_study(warehouse := services.connect_warehouse(), study_id)
        judge(warehouse, study_id)
        if failure:
            raise CotenantError(f"The study {study_id} failed: {failure}")


def clear_up() -> None:
    janitor = Janitor(
        services.catalogue(),
        services.connect_warehouse(),
        # It comes round again soon.
        partial(services.connect_cluster, patience_s=0),
        partial(is_active, get_current_context()),
    )
    with failing_plainly():
        janitor.run()


def _find_gaps(plan: RunPlan) -> list[str]:
    if plan.mode.name not in {mode.name for mode in chosen_modes(services.catalogue())}:
        return ["Airflow's setting [cotenant] modes leaves out its DAG"]
    plan = withheld(plan)
    return plan_gaps(services.connect_cluster(plan.site, patience_s=0, plan=plan), plan)
