"""Leads the load pod through a batch of levels, one phase at a time.

Batches of an open loop: each level's schedule is handed to AIPerf when its turn comes.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from cotenant.benchmark.deploy.aiperf_config import (
    WARMUP_PHASE,
    Config,
    aiperf_config,
    most_prompts,
    scheduled_config,
    step_name,
    synthetic,
)
from cotenant.benchmark.plan.run_plan import PROMPT_MAKING_LIMIT_S, RunPlan
from cotenant.benchmark.plan.schedules import due_times_s, request_counts
from cotenant.benchmark.plan.shares import split_concurrency
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.common.errors import CotenantError
from cotenant.config.levels import Level
from cotenant.config.traces import BLOCK_TOKENS, TraceRequest, deal
from cotenant.kube.agents import Agent, Message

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

    def run_level(self, level: Level, on_poll: Callable[[], None] = lambda: None) -> list[PodFile]:
        return self.run_phase(level.phase, on_poll)

    def run_phase(
        self, phase: str, on_poll: Callable[[], None] = lambda: None, folder: str = ""
    ) -> list[PodFile]:
        """Returns when the phase has ended for every tenant, with its files."""
        folder = folder or phase
        load_s = self._plan.params.duration_s + 2 * self._plan.suite.request_timeout_s
        if phase == WARMUP_PHASE:
            load_s += len(self._plan.tenants) * PROMPT_MAKING_LIMIT_S
        self._await("run_phase", load_s + _OVERHEAD_LIMIT_S, on_poll, phase=phase, folder=folder)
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
        self, action: str, limit_s: float, on_poll: Callable[[], None], **message: object
    ) -> None:
        deadline = time.monotonic() + limit_s
        while not self._agent.call(action, wait_s=_LONG_POLL_S, **message)["done"]:
            if time.monotonic() > deadline:
                raise CotenantError(f"AIPerf hangs: no end to {action} {message} after {limit_s} s")
            on_poll()

    def _fetch(self, folder: str) -> Iterator[PodFile]:
        for file in self._agent.files(f"{self._name}/{folder}"):
            yield PodFile(file["name"], self._agent.fetch(file))


_TRACE_FILE = "trace.jsonl"
# A search's next rates are not known. It gets prompts for this many points like its first,
_SEARCH_RESERVE = 16
# and at least as many as take about the time of AIPerf's own start to make.
_CHEAP_PROMPT_TOKENS = 1_000_000
_CHEAP_PROMPTS = 2000
# Those that it does not need still have to be passed through, empty.
_SEARCH_STEPS = 24


class ScheduledBatch(LoadBatch):
    """At set rates, or at those that a search chooses as it goes."""

    def __init__(self, agent: Agent, plan: RunPlan, number: int) -> None:
        super().__init__(agent, plan, number)
        # By a tenant's place on its device. The first prompts are the warm-up's.
        self._warmups = split_concurrency(max(plan.params.concurrency), plan.params)
        self._prompts: list[int] = []
        self._used = [0] * plan.params.tenants
        self._steps = self._step = 0

    def start(self, urls: Mapping[str, str], levels: Sequence[Level]) -> None:
        plan = self._plan
        self._steps = min(plan.most_levels, _SEARCH_STEPS) if plan.is_search else len(levels)
        self._prompts = [self._prompts_for(levels, place) for place in range(plan.params.tenants)]
        configs = {
            tenant.name: scheduled_config(
                plan,
                tenant.index,
                urls[tenant.name],
                self._seed(number),
                self._dataset(tenant),
                self._warmups[tenant.index],
                self._steps,
            )
            for number, tenant in enumerate(plan.tenants)
        }
        files = {tenant.name: self._files(tenant) for tenant in plan.tenants}
        self._agent.call("start", batch=self._name, configs=configs, files=files)

    def can_run(self, level: Level) -> bool:
        """Whether it has new prompts left for it, or as many as any batch could have."""
        counts, most = (
            request_counts(self._plan.params, level.load),
            most_prompts(self._plan.params),
        )
        return self._step < self._steps and all(
            used + count <= made or made == most
            for used, count, made in zip(self._used, counts, self._prompts, strict=True)
        )

    def run_level(self, level: Level, on_poll: Callable[[], None] = lambda: None) -> list[PodFile]:
        self._step += 1
        step, schedules = step_name(self._step), {}
        for tenant in self._plan.tenants:
            schedules[tenant.name] = self._schedule(tenant, level)
        for tenant in self._plan.tenants[: self._plan.params.tenants]:
            self._used[tenant.index] += len(schedules[tenant.name]["due_s"])
        self._agent.call("schedule", phase=step, schedules=schedules)
        return self.run_phase(step, on_poll, folder=level.phase)

    def _schedule(self, tenant: Tenant, level: Level) -> Message:
        params, place = self._plan.params, tenant.index
        due_s = self._due_times_s(tenant, level)
        numbers = range(self._used[place], self._used[place] + len(due_s))
        prompts = [self._warmups[place] + number % self._prompts[place] for number in numbers]
        return {"duration_s": params.duration_s, "due_s": due_s, "prompts": prompts}

    def _due_times_s(self, tenant: Tenant, level: Level) -> list[float]:
        return due_times_s(self._plan.params, level, tenant.slot, tenant.index)

    def _prompts_for(self, levels: Sequence[Level], place: int) -> int:
        params = self._plan.params
        needed = sum(request_counts(params, level.load)[place] for level in levels)
        if self._plan.is_search:
            cheap = min(_CHEAP_PROMPTS, _CHEAP_PROMPT_TOKENS // params.input_tokens)
            needed = max(_SEARCH_RESERVE * needed, cheap)
        return min(needed, most_prompts(params))

    def _dataset(self, tenant: Tenant) -> Config:
        entries = self._warmups[tenant.index] + self._prompts[tenant.index]
        return synthetic(self._plan.params, entries)

    def _files(self, tenant: Tenant) -> dict[str, str]:
        return {}


class TraceBatch(ScheduledBatch):
    """One replay. The next has other seeds, and so finds none of its prompts in a cache."""

    def __init__(
        self, agent: Agent, plan: RunPlan, number: int, trace: Sequence[TraceRequest]
    ) -> None:
        super().__init__(agent, plan, number)
        self._hands = deal(trace, plan.params.load_parts)

    def can_run(self, level: Level) -> bool:
        return self._step == 0

    def _schedule(self, tenant: Tenant, level: Level) -> Message:
        lengths = [request.output_tokens for request in self._hands[tenant.index]]
        return super()._schedule(tenant, level) | {"asked_tokens": lengths}

    def _due_times_s(self, tenant: Tenant, level: Level) -> list[float]:
        return [request.at_s for request in self._hands[tenant.index]]

    def _prompts_for(self, levels: Sequence[Level], place: int) -> int:
        return len(self._hands[place])

    def _dataset(self, tenant: Tenant) -> Config:
        return {
            "type": "file",
            "path": _TRACE_FILE,
            "format": "mooncake_trace",
            "sampling": "sequential",
        }

    def _files(self, tenant: Tenant) -> dict[str, str]:
        hand = self._hands[tenant.index]
        typical = TraceRequest(
            at_s=0,
            input_tokens=median_low(request.input_tokens for request in hand),
            output_tokens=median_low(request.output_tokens for request in hand),
            blocks=(),
        )
        # AIPerf refuses an id that stands for blocks of two sizes, as a prompt's last one may.
        ids: dict[tuple[int, int], int] = {}
        lines = []
        for request in [typical] * self._warmups[tenant.index] + hand:
            sized = [
                (block, min(BLOCK_TOKENS, request.input_tokens - at * BLOCK_TOKENS))
                for at, block in enumerate(request.blocks)
            ]
            line: Message = {
                "input_length": request.input_tokens,
                "output_length": request.output_tokens,
                "hash_ids": [ids.setdefault(each, len(ids)) for each in sized],
            }
            if self._plan.suite.force_output_length:
                line["extra"] = {"min_tokens": request.output_tokens}
            lines.append(json.dumps(line) + "\n")
        return {_TRACE_FILE: "".join(lines)}
