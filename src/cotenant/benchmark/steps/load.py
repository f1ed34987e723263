"""The `load` task: measures each load level, and stores its point before the next one starts.

Start at `drive_load`. A `LoadBatch` has the pod program `load_agent.py` run a level, and fetches
its request records. `Measurements.add_point` then computes the metrics, such as `tokens_per_s`, and
stores them.

A batch is one AIPerf process for each tenant. A phase is the warm-up or one level.
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from statistics import median_low
from typing import Any, NamedTuple

from cotenant.benchmark.deploy.aiperf_config import (
    WARMUP_PHASE,
    Config,
    aiperf_config,
    most_prompts,
    scheduled_config,
    step_name,
    synthetic,
)
from cotenant.benchmark.metrics.engine import CacheCounters, cache_counters
from cotenant.benchmark.metrics.pod_output import parse_loads
from cotenant.benchmark.metrics.records import TenantLoad
from cotenant.benchmark.plan.rate_search import next_level
from cotenant.benchmark.plan.run_plan import BACKLOG_LIMIT_S, PROMPT_MAKING_LIMIT_S, RunPlan, Tenant
from cotenant.benchmark.plan.schedules import due_times_s, request_counts
from cotenant.benchmark.plan.shares import split_concurrency
from cotenant.benchmark.run import RunAttempt, periodic_sample_store, store_samples
from cotenant.benchmark.steps.deploy import image_of, start_load_pod
from cotenant.benchmark.steps.watchers import Watchers
from cotenant.benchmark.store.runs import SearchRows
from cotenant.common.errors import CotenantError
from cotenant.common.retry import wait_until
from cotenant.config.levels import Level
from cotenant.config.traces import (
    BLOCK_TOKENS,
    TraceRequest,
    first_seconds,
    parse_trace,
    split_among_tenants,
)
from cotenant.kube.agents import Agent, Message, measure_offset
from cotenant.kube.pods import COLLECTOR, LOAD, Create

logger = logging.getLogger(__name__)
_LONG_POLL_S = 20
# AIPerf needs this at most to start, or to write its export, apart from the load itself.
_OVERHEAD_LIMIT_S = 600
_TRACE_FILE = "trace.jsonl"
# A search's later rates are not known, so its batch gets this many times the first level's prompts.
_SEARCH_RESERVE = 16
# It gets at least as many prompts as AIPerf can make in about the time of its own start.
_CHEAP_PROMPT_TOKENS = 1_000_000
_CHEAP_PROMPTS = 2000
# The most levels in a search's batch. AIPerf must also pass through the unused ones, empty.
_SEARCH_STEPS = 24


class PodFile(NamedTuple):
    """A file that was fetched from the load pod."""

    name: str
    content: bytes


class LoadBatch:
    """Drives one AIPerf process per tenant through a batch of fixed-concurrency load levels.

    A level starts only on request, so that no work of ours falls in a measured window. A load pod
    runs any number of batches in turn, so a resumed run asks only for the levels that it lacks.
    """

    def __init__(self, agent: Agent, plan: RunPlan, number: int) -> None:
        self._agent, self._plan, self._name = agent, plan, f"load-{number}"
        self._first_seed = plan.params.seed + (number - 1) * len(plan.tenants)
        self._levels: list[Level] = []

    def start(self, urls: Mapping[str, str], levels: Sequence[Level]) -> None:
        """Start AIPerf for these levels. `urls` has each tenant's server, by tenant."""
        self._levels = list(levels)
        configs = {
            tenant: aiperf_config(self._plan, index, url, levels, self._seed(index))
            for index, (tenant, url) in enumerate(urls.items())
        }
        self._agent.call("start", batch=self._name, configs=configs)

    def can_run(self, level: Level) -> bool:
        """Tell whether the running AIPerf processes can run this level, or new ones are needed."""
        return level in self._levels

    def run_level(self, level: Level, on_poll: Callable[[], None] = lambda: None) -> list[PodFile]:
        """Run one level, and return its files. `on_poll` is called while it is running."""
        return self.run_phase(level.phase, on_poll)

    def run_phase(
        self, phase: str, on_poll: Callable[[], None] = lambda: None, folder: str = ""
    ) -> list[PodFile]:
        """Run the warm-up or one load level for every tenant, and return the files it wrote."""
        folder = folder or phase
        load_s = self._plan.params.duration_s + 2 * self._plan.suite.request_timeout_s
        if phase == WARMUP_PHASE:
            load_s += len(self._plan.tenants) * PROMPT_MAKING_LIMIT_S
        self._await("run_phase", load_s + _OVERHEAD_LIMIT_S, on_poll, phase=phase, folder=folder)
        return list(self._fetch(f"phases/{folder}"))

    def finish(self) -> None:
        """Wait until AIPerf has written its export and exited."""
        self._await("finish", _OVERHEAD_LIMIT_S, lambda: None)

    def export(self) -> Iterator[PodFile]:
        """Fetch the files that AIPerf itself has written so far."""
        return self._fetch("export")

    def _seed(self, tenant_index: int) -> int:
        """Return the seed of a tenant's prompts, which is the same in every mode.

        Each tenant and batch has its own seed, unless the suite repeats a published study.
        """
        if self._plan.suite.request_counts:
            return self._plan.params.seed
        return self._first_seed + tenant_index

    def _await(
        self, action: str, limit_s: float, on_poll: Callable[[], None], **message: object
    ) -> None:
        """Repeat a call to the load pod until it reports that the action is done."""

        def is_done() -> bool:
            if not (done := self._agent.call(action, wait_s=_LONG_POLL_S, **message)["done"]):
                on_poll()
            return bool(done)

        # The pod itself waits before it answers, so no pause is needed between two calls.
        if not wait_until(is_done, limit_s, poll_s=0):
            raise CotenantError(f"AIPerf hangs: no end to {action} {message} after {limit_s} s")

    def _fetch(self, folder: str) -> Iterator[PodFile]:
        for file in self._agent.files(f"{self._name}/{folder}"):
            yield PodFile(file["name"], self._agent.fetch(file))


class ScheduledBatch(LoadBatch):
    """Drives one AIPerf process per tenant through load levels that are given as request rates.

    The rates are set by the user or chosen by a search. Each level's send times are handed to
    AIPerf just before the level starts.
    """

    def __init__(self, agent: Agent, plan: RunPlan, number: int) -> None:
        super().__init__(agent, plan, number)
        # These lists go by a tenant's index on its device. The warm-up uses the first prompts.
        self._warmups = split_concurrency(max(plan.params.concurrency), plan.params)
        self._prompts: list[int] = []
        self._used = [0] * plan.params.tenants
        self._steps = self._step = 0

    def start(self, urls: Mapping[str, str], levels: Sequence[Level]) -> None:
        plan = self._plan
        self._steps = min(plan.most_levels, _SEARCH_STEPS) if plan.is_search else len(levels)
        self._prompts = [self._prompts_for(levels, index) for index in range(plan.params.tenants)]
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
        """Tell whether the running AIPerf has an unused phase and enough fresh prompts for a level.

        If it already has the most prompts that are allowed, it reuses them instead.
        """
        counts, most = (
            request_counts(self._plan.params, level.load),
            most_prompts(self._plan.params),
        )
        return self._step < self._steps and all(
            used + count <= available or available == most
            for used, count, available in zip(self._used, counts, self._prompts, strict=True)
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
        """Return when each of a tenant's requests is due at this level, and its prompt's number."""
        params, index = self._plan.params, tenant.index
        due_s = self._due_times_s(tenant, level)
        numbers = range(self._used[index], self._used[index] + len(due_s))
        prompts = [self._warmups[index] + number % self._prompts[index] for number in numbers]
        return {"duration_s": params.duration_s, "due_s": due_s, "prompts": prompts}

    def _due_times_s(self, tenant: Tenant, level: Level) -> list[float]:
        return due_times_s(self._plan.params, level, tenant.slot, tenant.index)

    def _prompts_for(self, levels: Sequence[Level], index: int) -> int:
        """Return how many prompts to make for the tenant with this index, besides the warm-up's."""
        params = self._plan.params
        needed = sum(request_counts(params, level.load)[index] for level in levels)
        if self._plan.is_search:
            cheap = min(_CHEAP_PROMPTS, _CHEAP_PROMPT_TOKENS // params.input_tokens)
            needed = max(_SEARCH_RESERVE * needed, cheap)
        return min(needed, most_prompts(params))

    def _dataset(self, tenant: Tenant) -> Config:
        entries = self._warmups[tenant.index] + self._prompts[tenant.index]
        return synthetic(self._plan.params, entries)

    def _files(self, tenant: Tenant) -> dict[str, str]:
        """Return the extra input files of a tenant's AIPerf, by name."""
        return {}


class TraceBatch(ScheduledBatch):
    """Drives one AIPerf process per tenant through one replay of a request trace, split among them.

    The next replay has new processes with other seeds, so it finds none of its prompts in a cache.
    """

    def __init__(
        self, agent: Agent, plan: RunPlan, number: int, trace: Sequence[TraceRequest]
    ) -> None:
        super().__init__(agent, plan, number)
        self._tenant_traces = split_among_tenants(trace, plan.params.load_parts)

    def can_run(self, level: Level) -> bool:
        return self._step == 0

    def _schedule(self, tenant: Tenant, level: Level) -> Message:
        lengths = [request.output_tokens for request in self._tenant_traces[tenant.index]]
        return super()._schedule(tenant, level) | {"asked_tokens": lengths}

    def _due_times_s(self, tenant: Tenant, level: Level) -> list[float]:
        return [request.at_s for request in self._tenant_traces[tenant.index]]

    def _prompts_for(self, levels: Sequence[Level], index: int) -> int:
        return len(self._tenant_traces[index])

    def _dataset(self, tenant: Tenant) -> Config:
        return {
            "type": "file",
            "path": _TRACE_FILE,
            "format": "mooncake_trace",
            "sampling": "sequential",
        }

    def _files(self, tenant: Tenant) -> dict[str, str]:
        """Return the tenant's part of the trace in Mooncake's format, after warm-up requests."""
        requests = self._tenant_traces[tenant.index]
        typical = TraceRequest(
            at_s=0,
            input_tokens=median_low(request.input_tokens for request in requests),
            output_tokens=median_low(request.output_tokens for request in requests),
            blocks=(),
        )
        # AIPerf refuses an id that stands for blocks of two sizes, and a last block may be short.
        ids: dict[tuple[int, int], int] = {}
        lines = []
        for request in [typical] * self._warmups[tenant.index] + requests:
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


class _PendingLevels:
    """The levels that an attempt has yet to measure."""

    def __init__(self, attempt: RunAttempt) -> None:
        run, self._plan = attempt.job, attempt.plan
        self._search = SearchRows(run.warehouse, run.plan, run.id, attempt.number)
        if self._plan.is_search:
            self._search.resume()
        measured = run.row.valid_levels()
        # A search for the highest rate knows only its next level, so the list may still grow.
        self.levels = [level for level in self._plan.levels if level not in measured]
        self._ask_search()

    def pop(self) -> None:
        """Drop the level that has just been measured, and add a search's next level."""
        del self.levels[0]
        self._ask_search()

    def _ask_search(self) -> None:
        """Queue a rate search's next level, or store its final number of points if it is over."""
        if not self._plan.is_search:
            return
        if level := next_level(self._plan.params, self._search.met()):
            self.levels.append(level)
        else:
            self._search.conclude()


def drive_load(attempt: RunAttempt, create: Create) -> None:
    """Measure each load level that no earlier attempt has measured."""
    if not (pending := _PendingLevels(attempt)).levels:
        logger.info("An earlier attempt has measured every level")
        return
    if attempt.pods.pod(LOAD) is None:
        start_load_pod(attempt, create)
    _measure(attempt, pending)


def _measure(attempt: RunAttempt, pending: _PendingLevels) -> None:
    """Measure every pending load level, restarting AIPerf as needed, and save AIPerf's exports."""
    (watchers := Watchers(attempt)).await_start()
    with attempt.pods.agent(LOAD) as agent, attempt.pods.agent(COLLECTOR) as collector:
        if agent.call("batches")["names"]:
            raise CotenantError("This attempt has had its load already. Clear the whole DAG run.")
        attempt.add_versions(agent.call("describe") | {"aiperf_image": image_of(attempt, LOAD)})
        record_load_node(attempt, agent, collector)
        batches = _batches(attempt, agent)
        while pending.levels:
            batch = next(batches)
            try:
                _run_batch(attempt, batch, pending, collector, watchers)
            except Exception:
                _try_to_save_export(attempt, batch)
                raise
            _save_export(attempt, batch)


def _run_batch(
    attempt: RunAttempt,
    batch: LoadBatch,
    pending: _PendingLevels,
    collector: Agent,
    watchers: Watchers,
) -> None:
    """Start AIPerf and warm up, then measure and store as many pending levels as it can run."""
    plan, pods, tenants = attempt.plan, attempt.pods, [each.name for each in attempt.plan.tenants]
    on_poll = periodic_sample_store(attempt, collector)
    # A published study that starts AIPerf anew for each point is repeated in the same way.
    levels = pending.levels[:1] if plan.suite.request_counts or plan.trace else pending.levels
    batch.start({tenant: pods.url(tenant) for tenant in tenants}, levels)
    attempt.measurements.add_warmup(
        _save_and_parse(attempt, batch.run_phase(WARMUP_PHASE, on_poll))
    )
    counters = _cache_counters(attempt)
    while pending.levels and batch.can_run(level := pending.levels[0]):
        attempt.require_store()
        loads = _save_and_parse(attempt, batch.run_level(level, on_poll))
        earlier, counters = counters, _cache_counters(attempt)
        caches = {name: now.since(earlier.get(name)) for name, now in counters.items()}
        for device, device_loads in attempt.measurements.by_device(loads).items():
            _log_point(
                level, device, attempt.measurements.add_point(level, device_loads, caches).point
            )
        store_samples(attempt, collector)
        watchers.store()
        # Stop here if the run has lost its node or a tenant, rather than waste device time.
        attempt.require_current()
        for tenant in tenants:
            pods.live_pod(tenant)
        if level.arrival != "closed" and await_no_backlog(loads, pods.why_not_serving, on_poll):
            counters = _cache_counters(attempt)
        pending.pop()
    batch.finish()


def _save_and_parse(attempt: RunAttempt, files: Sequence[PodFile]) -> list[TenantLoad]:
    """Save a phase's files, and return each tenant's requests from them.

    The files are saved first, so that the file and line in a parse error can be looked up.
    """
    for name, content in files:
        attempt.save_if_possible("records", name, content)
    return parse_loads(dict(files), attempt.plan)


def _batches(attempt: RunAttempt, agent: Agent) -> Iterator[LoadBatch]:
    """Return an endless series of AIPerf drivers for the load: closed-loop, scheduled or trace."""
    plan = attempt.plan
    if not plan.trace:
        kind = LoadBatch if plan.params.arrival == "closed" else ScheduledBatch
        return (kind(agent, plan, number) for number in count(1))
    full_trace = parse_trace(attempt.artifacts.read(plan.trace.file_name), plan.trace.file_name)
    trace = first_seconds(full_trace, plan.params.duration_s, plan.params.trace_max_tokens)
    return (TraceBatch(agent, plan, number, trace) for number in count(1))


def record_load_node(attempt: RunAttempt, agent: Agent, collector: Agent) -> None:
    """Record the load pod's node, and its clock's offset if that is not the device's node."""
    node, clock = attempt.pods.live_pod(LOAD)["spec"]["nodeName"], {}
    if node != attempt.plan.site.node:
        offset = measure_offset(
            lambda: agent.call("clock")["time_ns"], lambda: collector.call("clock")["time_ns"]
        )
        clock = {"clock_offset_ms": offset.offset_ms, "clock_uncertainty_ms": offset.uncertainty_ms}
    attempt.job.row.record_load_node(attempt.number, node, **clock)


def await_no_backlog(
    loads: Sequence[TenantLoad],
    why_no_completion: Callable[[str], str | None],
    on_poll: Callable[[], None] = lambda: None,
    limit_s: float = BACKLOG_LIMIT_S,
) -> bool:
    """Wait until each overloaded server has drained its queue. Return whether any was overloaded.

    A server may go on with requests that the client has given up, which would spoil the next point.
    So `why_no_completion` sends one more request of full length, which queues behind them.
    """
    overloaded = [load.tenant for load in loads if len(load.successes) < load.offered]
    waiting, reason = list(overloaded), None

    def have_recovered() -> bool:
        nonlocal reason
        while waiting:
            if reason := why_no_completion(waiting[0]):
                on_poll()
                return False
            del waiting[0]
        return True

    if not wait_until(have_recovered, limit_s, poll_s=1):
        raise CotenantError(
            f"{waiting[0]} has not recovered {limit_s:g} s after an overload: {reason}"
        )
    return bool(overloaded)


def _cache_counters(attempt: RunAttempt) -> dict[str, CacheCounters]:
    """Return the prefix cache's counters of each tenant whose engine serves its metrics."""
    metrics = attempt.plan.engine.metrics
    if not (metrics and metrics.cache_hit_tokens):
        return {}
    pages = {each.name: attempt.pods.metrics_page(each.name) for each in attempt.plan.tenants}
    return {name: cache_counters(page, metrics) for name, page in pages.items() if page}


def _log_point(level: Level, device: str, point: Mapping[str, Any]) -> None:
    rate = "no" if point["tokens_per_s"] is None else f"{point['tokens_per_s']:.1f}"
    logger.info(
        "Stored %s on %s: %s tokens/s, %s requests, %s failed",
        *(level.phase, device, rate, point["requests"], point["failed_requests"]),
    )
    if point["slo_met"] is not None:
        logger.info("%s %s the SLO", level.phase, "meets" if point["slo_met"] else "misses")
    for flag, reason in point["flags"].items():
        logger.warning("%s is flagged %s: %s", level.phase, flag, reason)


def _save_export(attempt: RunAttempt, batch: LoadBatch) -> None:
    for name, content in batch.export():
        attempt.artifacts.add("aiperf", name, content)


def _try_to_save_export(attempt: RunAttempt, batch: LoadBatch) -> None:
    try:
        _save_export(attempt, batch)
    except Exception as error:  # noqa: BLE001 - it must not hide the failure that led here.
        logger.warning("AIPerf's own files could not be saved: %s", error)
