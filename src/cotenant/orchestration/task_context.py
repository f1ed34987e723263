"""What a task reads from Airflow's context, and how our errors become Airflow's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from cotenant.errors import CotenantError
from cotenant.orchestration import task_code
from cotenant.spec.plan import RunPlan
from cotenant.spec.settings import chosen_by_user

if TYPE_CHECKING:
    from cotenant.orchestration.run import Run

VALIDATE_TASK = "validate"
FORM_DEFAULTS = "form_defaults"
RETRIES_KEY = "retries"


def run_of(context: Context) -> Run:
    plan = RunPlan.model_validate(context["ti"].xcom_pull(task_ids=VALIDATE_TASK))
    services = task_code.services
    return task_code.run.Run(
        run_id=services.dag_run_uuid(context),
        dag_id=context["dag_run"].dag_id,
        dag_run_id=context["dag_run"].run_id,
        plan=plan,
        cluster=services.connect_cluster(plan.site, plan=plan),
        warehouse=services.connect_warehouse(),
        store=services.artifact_store(),
    )


def given_params(context: Context) -> dict[str, Any]:
    defaults = (context["dag"].user_defined_macros or {}).get(FORM_DEFAULTS, {})
    return chosen_by_user(context["dag_run"].conf or {}, defaults)


def is_active(context: Context, dag_id: str, dag_run_id: str) -> bool:
    states = ["queued", "running"]
    return context["ti"].get_dr_count(dag_id, run_ids=[dag_run_id], states=states) > 0


@contextmanager
def failing_plainly() -> Iterator[None]:
    """Our own errors say all there is to say, and no retry would mend them."""
    try:
        yield
    except CotenantError as error:
        raise AirflowFailException(str(error)) from None
