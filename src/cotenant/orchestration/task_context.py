"""What a task reads from Airflow's context, and how our errors become Airflow's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from cotenant.benchmark.plan.settings import chosen_by_user
from cotenant.common.errors import CotenantError

VALIDATE_TASK = "validate"
# The macro of a DAG that holds the defaults of its trigger form.
FORM_DEFAULTS = "form_defaults"
RUN_MODE_TASK = "run_mode"
# An XCom of a study's `validate`: how often a failed run is retried.
RETRIES_KEY = "retries"
# In the conf of a study's run: the map index of the study's task that waits for it.
TURN_KEY = "study_turn"
ACTIVE_STATES = ["queued", "running"]
ENDED_STATES = {"success", "failed", "skipped", "upstream_failed", "removed"}


def given_params(context: Context) -> dict[str, Any]:
    """Return the params that the user has chosen, without the form's empty fields."""
    defaults = (context["dag"].user_defined_macros or {}).get(FORM_DEFAULTS, {})
    return chosen_by_user(context["dag_run"].conf or {}, defaults)


def is_active(context: Context, dag_id: str, dag_run_id: str) -> bool:
    """Tell whether a DAG run is queued or running."""
    return context["ti"].get_dr_count(dag_id, run_ids=[dag_run_id], states=ACTIVE_STATES) > 0


def task_states(context: Context) -> dict[str, str | None]:
    """Return the state of each task of this DAG run, by its id and any map index."""
    ti = context["ti"]
    return dict(ti.get_task_states(ti.dag_id, run_ids=[ti.run_id]).get(ti.run_id, {}))


@contextmanager
def fail_without_retry() -> Iterator[None]:
    """Make a `CotenantError` in the block fail the task at once, as a retry would not mend it."""
    try:
        yield
    except CotenantError as error:
        raise AirflowFailException(str(error)) from None
