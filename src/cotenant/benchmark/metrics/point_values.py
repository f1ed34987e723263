"""Assembles a point's metrics and flags into its rows of `points` and `tenant_points`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from cotenant.benchmark.metrics import request_metrics, validity
from cotenant.benchmark.metrics.records import TenantLoad
from cotenant.benchmark.metrics.request_metrics import point_metrics, slo_met, work_rates
from cotenant.benchmark.metrics.validity import GENERATOR_FLAGS, flag_point, flag_unequal_caches
from cotenant.benchmark.plan.run_plan import RunPlan, Tenant
from cotenant.config.identity import EXTERNAL_MODE
from cotenant.config.levels import Level
from cotenant.config.services import Slo

Row = dict[str, Any]


class PointValues(NamedTuple):
    """The values of a row of `points`, and of each tenant's row of `tenant_points`, by column."""

    point: Row
    tenants: dict[str, Row]


def point_values(
    loads: Sequence[TenantLoad],
    level: Level | None = None,
    plan: RunPlan | None = None,
    *,
    goal: Slo | None = None,
    kv_cache_tokens: Mapping[str, int | None] | None = None,
) -> PointValues:
    """Compute the metrics and validity flags of one load level, as rows for the warehouse.

    `loads` holds the request records of one device's tenants. Without a plan, the tenants are
    assumed to have had equal loads, and `goal` holds the SLO of them all.
    """
    slos = {load.tenant: goal or Slo() for load in loads}
    figures = point_metrics(loads)
    is_in_pod = plan is None or plan.mode.name != EXTERNAL_MODE
    window, flags = figures.window, flag_point(loads, figures, is_in_pod)
    planned: dict[str, Row] = {load.tenant: {} for load in loads}
    if plan and level:
        on_device = [each for each in plan.tenants if each.name in planned]
        planned |= {each.name: _planned(plan, each, level) for each in on_device}
        slos |= {each.name: plan.service_at(each.index).slo for each in on_device}
        cache_groups = {each.name: _cache_group(plan, each) for each in on_device}
        sizes = {name: (kv_cache_tokens or {}).get(name) for name in cache_groups}
        flags |= flag_unequal_caches(sizes, cache_groups)

    slo_metrics = [request_metrics.tenant_slo_metrics(x, window, slos[x.tenant]) for x in loads]
    weights = [_load_weight(load, planned[load.tenant]) for load in loads]
    busy_pct, lag_ms = validity.busy_pct(loads), validity.send_lag_p99_ms(loads)
    if validity.has_report(loads):
        generator_lagged = not GENERATOR_FLAGS.isdisjoint(flags)
    else:
        generator_lagged = bool(
            validity.why_saturated(busy_pct, lag_ms, figures.device.ttft_p50_ms)
        )
    point = {
        **(level._asdict() | {"concurrency": level.concurrency} if level else {}),
        **asdict(figures.device),
        **request_metrics.device_slo_metrics(slo_metrics, [*slos.values()])._asdict(),
        "slo_met": None if generator_lagged else slo_met(slo_metrics, [*slos.values()]),
        "fairness": request_metrics.fairness(loads, window, weights),
        "overlap_pct": request_metrics.overlap_pct(loads),
        "generator_busy_pct": busy_pct,
        "send_lag_p99_ms": lag_ms,
        **validity.generator_readings(loads)._asdict(),
        "flags": flags,
        "window_start_ns": window.start_ns if window else None,
        "window_end_ns": window.end_ns if window else None,
        "start_spread_ms": figures.start_spread_ms,
        "edge_error_pct": figures.edge_error_pct,
    }
    tenants = {
        name: {"tenant": name} | planned[name] | asdict(metrics) | slo._asdict()
        for (name, metrics), slo in zip(figures.tenants.items(), slo_metrics, strict=True)
    }
    if plan:
        point |= work_rates(loads, window)._asdict()
        for load in loads:
            tenants[load.tenant] |= work_rates([load], window)._asdict()
    return PointValues(point, tenants)


def _planned(plan: RunPlan, tenant: Tenant, level: Level) -> Row:
    """Return the columns of `tenant_points` that say what the plan gave a tenant."""
    grant, service = tenant.grant, plan.service_at(tenant.index)
    slo = service.slo
    return {
        "share": tenant.share or None,
        "service": service.name,
        "kind": service.kind,
        "model": service.model,
        **{name: (value or None) if slo.has_slo else None for name, value in slo},
        "concurrency": plan.concurrency_of(tenant, level),
        "request_rate_per_s": plan.rate_of(tenant, level),
        "granted_cores": grant.cores or None,
        "cpu_limit_cores": grant.cpu_limit_cores,
        "memory_limit_mib": grant.memory_limit_mib,
        "threads": grant.threads or None,
        "gpu_memory_mib": grant.memory_mib,
        "compute_limit_pct": grant.compute_limit_pct or grant.thread_pct,
        **plan.share_meanings(tenant),
    }


def _load_weight(load: TenantLoad, planned: Row) -> float:
    """Return the load offered to a tenant, by which the fairness index divides its throughput.

    It is the concurrency, or in an open loop the output tokens that were asked for.
    """
    if load.phase.is_open:
        return sum(load.phase.asked_tokens or [load.offered])
    return planned.get("concurrency") or 1


def _cache_group(plan: RunPlan, tenant: Tenant) -> tuple[object, ...]:
    """Return a key that is equal for tenants whose KV caches should be the same size."""
    serving = tenant.serving
    sized = serving and (serving.max_sequences, serving.kv_cache_tokens)
    return tenant.share, plan.service_at(tenant.index).name, sized
