"""Probes beside a benchmark's tenants. Whatever befalls them, the measurement goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cotenant.benchmark.run import RunAttempt
from cotenant.common.errors import describe_failure
from cotenant.kube.pods import Create
from cotenant.probes.execution import Execution, InstallTools
from cotenant.probes.pods import Place

logger = logging.getLogger(__name__)
# The device waits meanwhile, and they have had the tenants' start-up already.
_START_LIMIT_S = 120


class Watchers:
    """With no probe in the plan, no method asks the cluster or the warehouse anything."""

    def __init__(self, attempt: RunAttempt) -> None:
        self._attempt = attempt
        self._followed: list[Execution] = []

    def start(self, create: Create, install_tools: InstallTools) -> None:
        plan, identity = self._attempt.plan, self._attempt.identity
        markers = {each.name: identity.marker(each.name) for each in plan.tenants}
        for planned in plan.watchers:
            with self._sparing_the_run(execution := Execution(self._attempt, planned)):
                execution.open()
                execution.fetch_tools(install_tools)
                setting = {"time_limit_s": plan.time_limit_s, "tenants": markers}
                execution.start(planned.pods[0], Place(plan.site.node), create, **setting)

    def await_start(self) -> None:
        """One that is not up is removed, or it could start during a measured window."""
        for execution in self._resume():
            with self._sparing_the_run(execution):
                if _comes_up(execution):
                    self._followed.append(execution)
                else:
                    execution.finish()

    def store(self) -> None:
        """Between two points. During one, their lines only pile up in memory."""
        for execution in self._followed:
            try:
                execution.look()
            except Exception:
                logger.exception("Could not store the log of %s yet", execution.planned.name)

    def finish(self) -> None:
        for execution in self._resume():
            with self._sparing_the_run(execution):
                execution.finish()

    def _resume(self) -> Iterator[Execution]:
        for planned in self._attempt.plan.watchers:
            try:
                execution = Execution.resumed(self._attempt, planned)
            except Exception:
                logger.exception("Could not read what is stored of %s", planned.name)
                continue
            if execution:
                yield execution

    @contextmanager
    def _sparing_the_run(self, execution: Execution) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - it is stored as the probe's failure.
            try:
                execution.finish(describe_failure(error))
            except Exception:
                logger.exception("Could not close the probe %s", execution.planned.name)


def _comes_up(execution: Execution) -> bool:
    [pod] = execution.pods.values()
    execution.wait(lambda: pod.has_started or pod.is_done, _START_LIMIT_S)
    if not pod.is_done and not pod.has_started:
        pod.give_up(f"it had not started {_START_LIMIT_S} s after the tenants")
    return not pod.is_done
