"""The load stage: measures levels, and stores each point before the next one starts."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotenant.analysis.engine_metrics import CacheCounters, cache_counters
from cotenant.analysis.pod_output import parse_phase
from cotenant.analysis.records import TenantLoad
from cotenant.cluster.aiperf_config import WARMUP_PHASE
from cotenant.cluster.channel import Agent
from cotenant.cluster.clock import measure_offset
from cotenant.cluster.load_batch import LoadBatch
from cotenant.cluster.naming import COLLECTOR, LOAD
from cotenant.orchestration.run import LiveAttempt
from cotenant.orchestration.samples import now_and_then, store_samples
from cotenant.orchestration.steps import image_of
from cotenant.spec.levels import Level

logger = logging.getLogger(__name__)


def missing_levels(attempt: LiveAttempt) -> list[Level]:
    sound = attempt.run.row.sound_levels()
    return [level for level in attempt.plan.levels if level not in sound]


def measure(attempt: LiveAttempt, levels: Sequence[Level], batch_number: int = 1) -> None:
    # A published study that starts AIPerf anew for each point is repeated in the same way.
    batches = [[level] for level in levels] if attempt.plan.suite.request_counts else [levels]
    with attempt.pods.agent(LOAD) as agent, attempt.pods.agent(COLLECTOR) as collector:
        attempt.add_versions(agent.call("describe") | {"aiperf_image": image_of(attempt, LOAD)})
        note_load_node(attempt, agent, collector)
        for number, own in enumerate(batches, start=batch_number):
            batch = LoadBatch(agent, attempt.plan, number)
            try:
                _run_batch(attempt, batch, own, collector)
            except Exception:
                _try_to_keep_export(attempt, batch)
                raise
            _keep_export(attempt, batch)


def note_load_node(attempt: LiveAttempt, agent: Agent, collector: Agent) -> None:
    node, clock = attempt.pods.live_pod(LOAD)["spec"]["nodeName"], {}
    if node != attempt.plan.site.node:
        offset = measure_offset(
            lambda: agent.call("clock")["time_ns"], lambda: collector.call("clock")["time_ns"]
        )
        clock = {"clock_offset_ms": offset.offset_ms, "clock_uncertainty_ms": offset.uncertainty_ms}
    attempt.run.row.note_load_node(attempt.identity.number, node, **clock)


def _run_batch(
    attempt: LiveAttempt, batch: LoadBatch, levels: Sequence[Level], collector: Agent
) -> None:
    pods, tenants = attempt.pods, [tenant.name for tenant in attempt.plan.tenants]
    meanwhile = now_and_then(attempt, collector)
    batch.start({tenant: pods.url(tenant) for tenant in tenants}, levels)
    attempt.measurements.add_warmup(_run_phase(attempt, batch, WARMUP_PHASE, meanwhile))
    counters = _cache_counters(attempt)
    for level in levels:
        attempt.require_store()
        loads = _run_phase(attempt, batch, level.phase, meanwhile)
        earlier, counters = counters, _cache_counters(attempt)
        caches = {name: now.since(earlier.get(name)) for name, now in counters.items()}
        for device, own in attempt.measurements.by_device(loads).items():
            _log_point(level, device, attempt.measurements.add_point(level, own, caches).point)
        store_samples(attempt, collector)
        # No device time for a run that has lost its node or one of its tenants.
        attempt.require_current()
        for tenant in tenants:
            pods.live_pod(tenant)
    batch.finish()


def _run_phase(
    attempt: LiveAttempt, batch: LoadBatch, phase: str, meanwhile: Callable[[], None]
) -> list[TenantLoad]:
    files = dict(batch.run_phase(phase, meanwhile))
    # Kept before they are parsed, so that an error's file and line can be looked up.
    for name, content in files.items():
        attempt.keep_if_possible("records", name, content)
    return [
        parse_phase(files, tenant.name, attempt.plan.params.output_tokens)
        for tenant in attempt.plan.tenants
    ]


def _cache_counters(attempt: LiveAttempt) -> dict[str, CacheCounters]:
    """Of the tenants whose engines answer."""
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
    for flag, reason in point["flags"].items():
        logger.warning("%s is flagged %s: %s", level.phase, flag, reason)


def _keep_export(attempt: LiveAttempt, batch: LoadBatch) -> None:
    for name, content in batch.export():
        attempt.artifacts.add("aiperf", name, content)


def _try_to_keep_export(attempt: LiveAttempt, batch: LoadBatch) -> None:
    try:
        _keep_export(attempt, batch)
    except Exception as error:  # noqa: BLE001 - it must not hide the failure that led here.
        logger.warning("AIPerf's own files could not be saved: %s", error)
