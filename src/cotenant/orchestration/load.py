"""The load stage: measures levels, and stores each point before the next one starts."""

import logging
from collections.abc import Sequence

from cotenant.analysis.pod_output import parse_phase
from cotenant.analysis.records import TenantLoad
from cotenant.cluster.aiperf_config import WARMUP_PHASE
from cotenant.cluster.load_batch import LoadBatch
from cotenant.cluster.naming import COLLECTOR, LOAD
from cotenant.orchestration.run import LiveAttempt
from cotenant.orchestration.steps import image_of, store_samples
from cotenant.spec.plan import Level

logger = logging.getLogger(__name__)


def missing_levels(attempt: LiveAttempt) -> list[Level]:
    sound = attempt.run.row.sound_levels()
    return [level for level in attempt.plan.levels if level not in sound]


def measure(attempt: LiveAttempt, levels: Sequence[Level], batch_number: int = 1) -> None:
    pods = attempt.pods
    with pods.agent(LOAD) as agent, pods.agent(COLLECTOR) as collector:
        attempt.add_versions(agent.call("describe") | {"aiperf_image": image_of(attempt, LOAD)})
        batch = LoadBatch(agent, attempt.plan, batch_number)
        batch.start({tenant.name: pods.url(tenant.name) for tenant in attempt.plan.tenants}, levels)
        try:
            attempt.measurements.add_warmup(_run_phase(attempt, batch, WARMUP_PHASE))
            for level in levels:
                _store_point(attempt, level, _run_phase(attempt, batch, level.phase))
                store_samples(attempt, collector)
                # No device time for a run that has lost its node or one of its tenants.
                attempt.run.lease.renew()
                for tenant in attempt.plan.tenants:
                    pods.live_pod(tenant.name)
            batch.finish()
        except Exception:
            _try_to_keep_export(attempt, batch)
            raise
        _keep_export(attempt, batch)


def _run_phase(attempt: LiveAttempt, batch: LoadBatch, phase: str) -> list[TenantLoad]:
    files = dict(batch.run_phase(phase))
    # Kept before they are parsed, so that an error's file and line can be looked up.
    for name, content in files.items():
        attempt.artifacts.add("records", name, content)
    return [
        parse_phase(files, tenant.name, attempt.plan.params.output_tokens)
        for tenant in attempt.plan.tenants
    ]


def _store_point(attempt: LiveAttempt, level: Level, loads: Sequence[TenantLoad]) -> None:
    figures, flags = attempt.measurements.add_point(level, loads)
    device = figures.device
    rate = "no" if device.tokens_per_s is None else f"{device.tokens_per_s:.1f}"
    logger.info(
        "Stored %s: %s tokens/s, %d requests, %d failed",
        *(level.phase, rate, device.requests, device.failed_requests),
    )
    for flag, reason in flags.items():
        logger.warning("%s is flagged %s: %s", level.phase, flag, reason)


def _keep_export(attempt: LiveAttempt, batch: LoadBatch) -> None:
    for name, content in batch.export():
        attempt.artifacts.add("aiperf", name, content)


def _try_to_keep_export(attempt: LiveAttempt, batch: LoadBatch) -> None:
    try:
        _keep_export(attempt, batch)
    except Exception as error:  # noqa: BLE001 - it must not hide the failure that led here.
        logger.warning("AIPerf's own files could not be saved: %s", error)
