"""Runs probes beside a benchmark's tenants. A probe's failure never fails the measurement."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cotenant.benchmark.run import RunAttempt
from cotenant.common.errors import describe_failure
from cotenant.kube.pods import Create
from cotenant.probes.execution import Execution, InstallTools
from cotenant.probes.pods import PodPlacement

logger = logging.getLogger(__name__)
# The limit is short, since the device waits, and the probes started before the tenants did.
_START_LIMIT_S = 120


class Watchers:
    """The probes that run beside an attempt's tenants, such as `iostat`.

    If the plan has no probe, no method calls the cluster or the warehouse.
    """

    def __init__(self, attempt: RunAttempt) -> None:
        self._attempt = attempt
        self._followed: list[Execution] = []

    def start(self, create: Create, install_tools: InstallTools) -> None:
        """Start each probe's pod, without waiting for it."""
        plan, identity = self._attempt.plan, self._attempt.identity
        markers = {each.name: identity.marker(each.name) for each in plan.tenants}
        for planned in plan.watchers:
            with self._recording_failure(execution := Execution(self._attempt, planned)):
                execution.open()
                execution.fetch_tools(install_tools)
                setting = {"time_limit_s": plan.time_limit_s, "tenants": markers}
                execution.start(planned.pods[0], PodPlacement(plan.site.node), create, **setting)

    def await_start(self) -> None:
        """Wait for the probes to start, and remove any that is late.

        A late probe could otherwise start during a measured window.
        """
        for execution in self._open_executions():
            with self._recording_failure(execution):
                if _comes_up(execution):
                    self._followed.append(execution)
                else:
                    execution.finish()

    def store(self) -> None:
        """Store the probes' new log lines. Call it between two points, never during one."""
        for execution in self._followed:
            try:
                execution.poll()
            except Exception:
                logger.exception("Could not store the log of %s yet", execution.planned.name)

    def finish(self) -> None:
        """Stop the probes that are still open, and store their results."""
        for execution in self._open_executions():
            with self._recording_failure(execution):
                execution.finish()

    def _open_executions(self) -> Iterator[Execution]:
        """Yield the probes that an earlier task has started and that are not closed yet."""
        for planned in self._attempt.plan.watchers:
            try:
                execution = Execution.resumed(self._attempt, planned)
            except Exception:
                logger.exception("Could not read what is stored of %s", planned.name)
                continue
            if execution:
                yield execution

    @contextmanager
    def _recording_failure(self, execution: Execution) -> Iterator[None]:
        """Store any error in the `with` block as the probe's failure, instead of raising it."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - it is stored as the probe's failure.
            try:
                execution.finish(describe_failure(error))
            except Exception:
                logger.exception("Could not close the probe %s", execution.planned.name)


def _comes_up(execution: Execution) -> bool:
    """Wait for a probe's pod to start, and tell whether it is running."""
    [pod] = execution.pods.values()
    execution.wait(lambda: pod.has_started or pod.is_done, _START_LIMIT_S)
    if not pod.is_done and not pod.has_started:
        pod.give_up(f"it had not started {_START_LIMIT_S} s after the tenants")
    return not pod.is_done
