"""What triggering a DAG would do, worked out without Airflow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy.exc import DBAPIError

from cotenant.errors import CotenantError
from cotenant.spec.estimate import Estimate, StartUp, estimate_run, estimate_study
from cotenant.spec.identity import JANITOR_DAG_ID, STUDY_DAG_ID, mode_of
from cotenant.spec.plan import plan_run
from cotenant.spec.run_plan import RunPlan
from cotenant.spec.study import StudyPlan, dag_ids, plan_study
from cotenant.spec.validation import match_keys, match_name
from cotenant.stack.connections import catalogue_with_connections
from cotenant.stack.services import analyst_url
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.start_ups import earlier_start_ups


class Turn(NamedTuple):
    """A run, or a search, whose tenants are not known yet."""

    round: int | None
    arm: str
    mode: str
    tenants: int | None
    estimate: Estimate


class Preview(NamedTuple):
    dag_id: str
    conf: dict[str, Any]
    turns: list[Turn]
    skipped: Mapping[str, str] = {}
    plans: Sequence[RunPlan] = ()


def preview(dag: str, given: Mapping[str, Any]) -> Preview:
    """Validates too, so that a mistake is answered at once and leaves no failed run."""
    catalogue = catalogue_with_connections()
    dag_id = match_name("DAG", dag, dag_ids(catalogue))
    if dag_id == JANITOR_DAG_ID:
        return Preview(dag_id, match_keys("param", given, []), [])
    if dag_id == STUDY_DAG_ID:
        study = plan_study(catalogue, given)
        return Preview(dag_id, study.conf, _turns(study), study.skipped, [*study.plans.values()])
    plan = plan_run(catalogue, mode_of(dag_id), given)
    estimate = estimate_run(plan, _earlier([plan]))
    turn = Turn(None, plan.mode.name, plan.mode.name, plan.params.tenants, estimate)
    return Preview(dag_id, plan.settings, [turn], plans=[plan])


def _turns(study: StudyPlan) -> list[Turn]:
    tenants = {arm: plan.params.tenants for arm, plan in study.plans.items()}
    return [
        Turn(slot.round, slot.arm, slot.mode, tenants.get(slot.arm), estimate)
        for slot, estimate in estimate_study(study, _earlier(study.plans.values()))
    ]


def _earlier(plans: Iterable[RunPlan]) -> list[StartUp]:
    """None without a warehouse, and the estimate then says that its start-up is assumed."""
    try:
        return earlier_start_ups(engine_at(analyst_url()), plans)
    except (CotenantError, DBAPIError):
        return []
