"""Stored runs of services, made by replaying their plans through a known latency model.

    sources = [source_of(measured(*run[1:]) for run in found.needed_runs), *sources]

A server takes `SPEEDS` on a whole device, and is slower in proportion to the compute that it lacks.
"""

import math
from dataclasses import replace
from uuid import uuid4

import numpy as np

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.shares import most_concurrency
from cotenant.benchmark.store.runs import describe_run
from cotenant.config.catalogue import Catalogue
from cotenant.config.levels import Level
from cotenant.planning.latency.batches import BatchModel
from cotenant.planning.latency.requests import Recording, Requests, ServerLimits
from cotenant.planning.latency.steps import StepModel
from cotenant.planning.sizing.configurations import MeasurementSource, RunRecords
from cotenant.study.verdict.facts import FaultCell, PointFacts, RunFacts, StudyFacts
from cotenant.study.verdict.judgement import Judgement
from cotenant.study.verdict.services import TENANT_COLUMNS

# An idle server answers a chat request of 16 tokens in and out in 0.1 s, and any other in 0.02 s.
SPEEDS = {"chat": StepModel(0.005, 0.0006), "other": BatchModel(0, 0.01, 0.01, 0)}
PRODUCT = "NVIDIA A100-SXM4-40GB"
_REQUESTS = 120
_SEARCHED_FACTORS = (0.5, 0.75, 1, 1.5, 2, 3)


def measured(mode, params, slowdown=1, faults=(), setup=(), catalogue=None, **changes):
    """Return the stored run of `bench_<mode>` with these params. `changes` replace its fields."""
    plan = plan_run(catalogue or Catalogue(), mode, params)
    levels = plan.levels or [Level(1, each, plan.params.arrival) for each in _SEARCHED_FACTORS]
    observed = describe_run(plan) | plan.fingerprints | {"gpu_product": PRODUCT} | dict(setup)
    run = RunFacts(
        uuid4(),
        f"{mode}-{uuid4().hex[:6]}",
        mode,
        1,
        "measured",
        plan.mode.device_kind,
        plan.params.tenants,
        plan.settings,
        observed,
        [_point(plan, level, slowdown) for level in levels],
        [FaultCell(*each) for each in dict(faults).items()],
    )
    return replace(run, **changes)


def source_of(runs, has_records=True):
    """Return a study of these runs, each judged by itself. Without records, no model is fitted."""
    study = StudyFacts({"compare_arms": False}, list(runs))
    return MeasurementSource(Judgement(study), recordings=_records if has_records else None)


def _records(_run, points):
    rows = {(p.point_id, name): row for p in points for name, row in p.tenants.items()}
    limits = next(iter(rows.values()))["limits"]
    return RunRecords(limits, {key: row["recording"] for key, row in rows.items()})


def _point(plan, level, slowdown):
    tenants = {each.name: _tenant(plan, each, level, slowdown) for each in plan.tenants}
    latencies = {
        name: recording.timings.latencies(recording.requests.output_tokens)
        for name, row in tenants.items()
        if (recording := row.get("recording"))
    }
    row = {"verified": True, "arrival": level.arrival, "window_s": 600}
    for name in ("concurrency", "requests", "failed_requests", "requests_per_s", "tokens_per_s"):
        values = [each[name] for each in tenants.values()]
        row[name] = None if None in values else sum(values)
    return PointFacts(uuid4(), level.load, row, latencies, tenants)


def _tenant(plan, tenant, level, slowdown):
    """Return a tenant's row of `results.tenant_points`, with its recording and its limits."""
    service = plan.service_at(tenant.index)
    row = dict.fromkeys(TENANT_COLUMNS) | {"service": service.name, "kind": service.kind}
    if service.kind == "batch":
        return row | {"steps_per_s": 10 * tenant.share}
    concurrency, rate = plan.concurrency_of(tenant, level), plan.rate_of(tenant, level)
    gaps = np.random.default_rng(tenant.index).exponential(1 / (rate or math.inf), _REQUESTS)
    lengths = (
        np.full(_REQUESTS, n) for n in (service.input_tokens or 1, service.output_tokens or 0)
    )
    requests = Requests(np.cumsum(gaps), *lengths, concurrency)
    compute = tenant.grant.compute_fraction(plan.site.device)
    slowdown /= tenant.share if compute == 1 and plan.params.tenants > 1 else compute
    limits = ServerLimits(most_concurrency(plan.params)[tenant.index])
    timings = SPEEDS.get(service.kind, SPEEDS["other"]).slowed(slowdown).replay(requests, limits)
    per_s = _REQUESTS / timings.end_s.max()
    return row | {
        "concurrency": concurrency,
        "requests": _REQUESTS,
        "failed_requests": 0,
        "requests_per_s": per_s,
        "tokens_per_s": per_s * service.output_tokens if service.output_tokens else None,
        "limits": limits,
        "recording": Recording(requests, timings, np.ones(_REQUESTS, bool)),
    }
