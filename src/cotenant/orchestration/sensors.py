"""The two waits of a run: for its node, and for its tenants."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, Context

from cotenant.orchestration import task_code
from cotenant.orchestration.dag_parts import REPEATABLE
from cotenant.orchestration.task_context import run_of

if TYPE_CHECKING:
    from cotenant.benchmark.run import LiveAttempt
    from cotenant.kube.lease import NodeLease


class NodeLeaseSensor(BaseSensorOperator):
    """Waits for the node without holding a worker."""

    def __init__(self, **kwargs: Any) -> None:
        # Seldom, since each look starts a process while another run is measuring.
        waiting: dict[str, Any] = {"mode": "reschedule", "poke_interval": 20, "timeout": 48 * 3600}
        super().__init__(**kwargs | REPEATABLE | waiting)

    def lease_of(self, context: Context) -> NodeLease | None:
        return run_of(context).lease

    def poke(self, context: Context) -> bool:
        if (lease := self.lease_of(context)) is None:
            return True
        with task_code.resuming.attended(context):
            owner = lease.try_acquire()
        if owner:
            self.log.info("Waiting for the node %s, held by %s", lease.node, owner)
        return owner is None


class TenantsReadySensor(BaseSensorOperator):
    """Waits until every tenant has completed a request, and fails as soon as one never can."""

    _attempt: LiveAttempt
    _waiting: dict[str, str]
    _store_samples: Callable[[], None]

    def __init__(self, **kwargs: Any) -> None:
        # The limits on the image's pull and on the server's start end the wait before this one.
        super().__init__(mode="poke", poke_interval=0.5, timeout=3 * 3600, **kwargs)

    def execute(self, context: Context) -> None:
        with task_code.resuming.attended(context), run_of(context).step() as self._attempt:
            self._waiting = {tenant.name: "" for tenant in self._attempt.plan.tenants}
            with task_code.samples.sampling(self._attempt) as self._store_samples:
                super().execute(context)
            task_code.steps.note_tenants(self._attempt)

    def poke(self, context: Context) -> bool:
        self._store_samples()
        for tenant, earlier in list(self._waiting.items()):
            reason = self._attempt.pods.why_not_ready(tenant)
            if reason is None:
                self.log.info("%s has completed a request", tenant)
                del self._waiting[tenant]
            elif reason != earlier:
                self.log.info("Waiting for %s: %s", tenant, reason)
                self._waiting[tenant] = reason
        return not self._waiting
