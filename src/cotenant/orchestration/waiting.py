"""Lets a task wait for a DAG run that it has triggered, without holding a worker for long."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.triggers.external_task import DagStateTrigger
from airflow.sdk.exceptions import AirflowRescheduleException

from cotenant.common.retry import wait_until

logger = logging.getLogger(__name__)
# How long a task holds a worker while a DAG run is ending, and how long it then leaves it free.
_WAIT_S = 20
_PAUSE = timedelta(seconds=5)


def defer_until_ended(operator: TriggerDagRunOperator, dag_run_id: str) -> None:
    """Defer the operator until this run of its DAG has ended. It goes on in `execute_complete`."""
    trigger = DagStateTrigger(
        dag_id=operator.trigger_dag_id,
        states=[*operator.allowed_states, *operator.failed_states],
        run_ids=[dag_run_id],
        poll_interval=operator.poke_interval,
    )
    operator.defer(trigger=trigger, method_name="execute_complete")


def reschedule_until(condition: Callable[[], bool], awaited: str) -> None:
    """Return once the condition holds. If that takes long, have Airflow start the task again."""
    if not wait_until(condition, _WAIT_S, poll_s=1):
        logger.info("Waiting for %s", awaited)
        raise AirflowRescheduleException(datetime.now(UTC) + _PAUSE)
