"""The `load` task: measures each load level, and stores its point before the next one starts.

`load_batch` has the load pod run a level and fetches its request records. `Measurements.add_point`
then computes the metrics, such as `tokens_per_s`, and stores them.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from cotenant.benchmark.deploy.aiperf_config import WARMUP_PHASE
from cotenant.benchmark.metrics.engine import CacheCounters, cache_counters
from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.benchmark.metrics.records import TenantLoad
from cotenant.benchmark.plan.rate_search import next_level
from cotenant.benchmark.plan.run_plan import BACKLOG_LIMIT_S
from cotenant.benchmark.run import RunAttempt
from cotenant.benchmark.steps.deploy import image_of, start_load_pod
from cotenant.benchmark.steps.load_batch import LoadBatch, PodFile, ScheduledBatch, TraceBatch
from cotenant.benchmark.steps.samples import periodic_sample_store, store_samples
from cotenant.benchmark.steps.watchers import Watchers
from cotenant.benchmark.store.runs import SearchRows
from cotenant.common.errors import CotenantError
from cotenant.common.retry import wait_until
from cotenant.config.levels import Level
from cotenant.config.traces import first_seconds, parse_trace
from cotenant.kube.agents import Agent, measure_offset
from cotenant.kube.pods import COLLECTOR, LOAD, Create

logger = logging.getLogger(__name__)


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
        """Add the next level of a search, or store the search's result if it has ended."""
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
    """Run batches in the load pod until no level is left, and save AIPerf's export of each."""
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
    """Warm up, and then measure and store as many of the pending levels as this batch can run."""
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
        if level.arrival != "closed" and await_no_backlog(
            loads, lambda tenant: pods.why_not_serving(tenant, plan.params.output_tokens), on_poll
        ):
            counters = _cache_counters(attempt)
        pending.pop()
    batch.finish()


def _save_and_parse(attempt: RunAttempt, files: Sequence[PodFile]) -> list[TenantLoad]:
    """Save a phase's files, and return each tenant's requests from them.

    The files are saved first, so that the file and line in a parse error can be looked up.
    """
    for name, content in files:
        attempt.save_if_possible("records", name, content)
    return [
        parse_phase(dict(files), tenant.name, attempt.plan.params.output_tokens)
        for tenant in attempt.plan.tenants
    ]


def _batches(attempt: RunAttempt, agent: Agent) -> Iterator[LoadBatch]:
    """Return an endless series of batches of the kind that the plan's arrivals need."""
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
    """Wait until each overloaded server has drained its queue, and tell whether there was any.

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
        "Stored %s on %s: %s tokens/s, %d requests, %d failed",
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
