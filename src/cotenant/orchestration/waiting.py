"""Lets a task wait for a DAG run that it has triggered, without holding a worker for long."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk.exceptions import AirflowRescheduleException
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.triggers.base import BaseTrigger, TriggerEvent

from cotenant.common.retry import wait_until
from cotenant.orchestration.task_context import ACTIVE_STATES

logger = logging.getLogger(__name__)
# How long a task holds a worker while a DAG run is ending, and how long it then leaves it free.
_WAIT_S = 20
_PAUSE = timedelta(seconds=5)
_POLL_S = 2


class RunGoneTrigger(BaseTrigger):
    """Fires when a DAG run is neither queued nor running.

    Airflow's own trigger waits for a final state, which a DAG run that was deleted never gets.
    """

    def __init__(self, awaited_dag_id: str, awaited_run_id: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.awaited_dag_id, self.awaited_run_id = awaited_dag_id, awaited_run_id

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("awaited_dag_id", "awaited_run_id")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while await asyncio.to_thread(self._is_active):
            await asyncio.sleep(_POLL_S)
        yield TriggerEvent(self.awaited_run_id)

    def _is_active(self) -> bool:
        dag_id, run_ids = self.awaited_dag_id, [self.awaited_run_id]
        return RuntimeTaskInstance.get_dr_count(dag_id, run_ids=run_ids, states=ACTIVE_STATES) > 0


def reschedule_until(condition: Callable[[], bool], awaited: str) -> None:
    """Return once the condition holds. If that takes long, have Airflow start the task again."""
    if not wait_until(condition, _WAIT_S, poll_s=1):
        logger.info("Waiting for %s", awaited)
        raise AirflowRescheduleException(datetime.now(UTC) + _PAUSE)
