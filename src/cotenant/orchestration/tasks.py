"""The Python tasks of the DAGs: each hands over to a plain function."""

from collections.abc import Callable
from typing import Any

from airflow.sdk import Context, get_current_context

from cotenant.errors import CotenantError
from cotenant.orchestration import services
from cotenant.orchestration.task_context import failing_plainly, run_of
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.identity import bench_dag_id, study_run_prefix
from cotenant.spec.plan import plan_run
from cotenant.spec.settings import chosen_by_user
from cotenant.spec.study import plan_study
from cotenant.warehouse.studies import close_study, open_study


def validate_run(mode_name: str) -> dict[str, Any]:
    with failing_plainly():
        return plan_run(Catalogue(), mode_name, _given(get_current_context())).model_dump(
            mode="json"
        )


def run_step(step: Callable[..., None], *args: object) -> None:
    with failing_plainly():
        step(run_of(get_current_context()), *args)


def validate_study() -> list[dict[str, Any]]:
    """Records the study, and returns what starts each of its runs."""
    context = get_current_context()
    with failing_plainly():
        plan = plan_study(Catalogue(), _given(context))
    study_id = services.dag_run_uuid(context)
    slots = [
        {
            "position": slot.position,
            "round": slot.round,
            "arm": slot.mode,
            "dag_id": bench_dag_id(slot.mode),
            "dag_run_id": f"{study_run_prefix(study_id)}round{slot.round}",
        }
        for slot in plan.slots
    ]
    open_study(
        services.connect_warehouse(), study_id, context["dag_run"].run_id, plan.settings, slots
    )
    return [
        {"trigger_dag_id": row["dag_id"], "trigger_run_id": row["dag_run_id"], "conf": slot.conf}
        for row, slot in zip(slots, plan.slots, strict=True)
    ]


def conclude_study() -> None:
    study_id = services.dag_run_uuid(get_current_context())
    with failing_plainly():
        if failure := close_study(services.connect_warehouse(), study_id):
            raise CotenantError(f"The study {study_id} failed: {failure}")


def _given(context: Context) -> dict[str, Any]:
    return chosen_by_user(context["dag_run"].conf or {}, context["dag"].params.dump())
