"""Leads the load pod through a batch of levels, one phase at a time."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cotenant.cluster.aiperf_config import WARMUP_PHASE, aiperf_config
from cotenant.cluster.channel import Agent
from cotenant.errors import CotenantError
from cotenant.spec.levels import Level
from cotenant.spec.plan import RunPlan
from cotenant.spec.run_plan import PROMPT_MAKING_LIMIT_S

_LONG_POLL_S = 20
# AIPerf needs this at most to start, or to write its export, apart from the load itself.
_OVERHEAD_LIMIT_S = 600


class PodFile(NamedTuple):
    name: str
    content: bytes


class LoadBatch:
    """A phase starts only when it is asked for, so nothing of ours runs in a measured window.

    A load pod runs any number of batches, one after the other. So a resumed run asks for the
    levels that it lacks. This kind of batch runs closed loops.
    """

    def __init__(self, agent: Agent, plan: RunPlan, number: int) -> None:
        self._agent, self._plan, self._name = agent, plan, f"load-{number}"
        self._first_seed = plan.params.seed + (number - 1) * len(plan.tenants)
        self._levels: list[Level] = []

    def start(self, urls: Mapping[str, str], levels: Sequence[Level]) -> None:
        self._levels = list(levels)
        configs = {
            tenant: aiperf_config(self._plan, index, url, levels, self._seed(index))
            for index, (tenant, url) in enumerate(urls.items())
        }
        self._agent.call("start", batch=self._name, configs=configs)

    def can_run(self, level: Level) -> bool:
        return level in self._levels

    def run_level(
        self, level: Level, meanwhile: Callable[[], None] = lambda: None
    ) -> list[PodFile]:
        return self.run_phase(level.phase, meanwhile)

    def run_phase(
        self, phase: str, meanwhile: Callable[[], None] = lambda: None, folder: str = ""
    ) -> list[PodFile]:
        """Returns when the phase has ended for every tenant, with its files."""
        folder = folder or phase
        load_s = self._plan.params.duration_s + 2 * self._plan.suite.request_timeout_s
        if phase == WARMUP_PHASE:
            load_s += len(self._plan.tenants) * PROMPT_MAKING_LIMIT_S
        self._await("run_phase", load_s + _OVERHEAD_LIMIT_S, meanwhile, phase=phase, folder=folder)
        return list(self._fetch(f"phases/{folder}"))

    def finish(self) -> None:
        self._await("finish", _OVERHEAD_LIMIT_S, lambda: None)

    def export(self) -> Iterator[PodFile]:
        """Whatever AIPerf itself has written so far."""
        return self._fetch("export")

    def _seed(self, tenant_index: int) -> int:
        """Each tenant and batch gets prompts of its own, and the same ones in every mode."""
        if self._plan.suite.request_counts:
            return self._plan.params.seed
        return self._first_seed + tenant_index

    def _await(
        self, action: str, limit_s: float, meanwhile: Callable[[], None], **message: object
    ) -> None:
        deadline = time.monotonic() + limit_s
        while not self._agent.call(action, wait_s=_LONG_POLL_S, **message)["done"]:
            if time.monotonic() > deadline:
                raise CotenantError(f"AIPerf hangs: no end to {action} {message} after {limit_s} s")
            meanwhile()

    def _fetch(self, folder: str) -> Iterator[PodFile]:
        for file in self._agent.files(f"{self._name}/{folder}"):
            yield PodFile(file["name"], self._agent.fetch(file))
