"""Every value of a point's row and of its tenants' rows that follows from records and a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from cotenant.benchmark.metrics import generator, service_level
from cotenant.benchmark.metrics.figures import point_figures
from cotenant.benchmark.metrics.records import TenantLoad
from cotenant.benchmark.metrics.validity import GENERATOR_FLAGS, flag_point, flag_unequal_caches
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.config.goal import Goal
from cotenant.config.levels import Level

Row = dict[str, Any]


class PointValues(NamedTuple):
    """By the names of the columns of `points` and, for each tenant, of `tenant_points`."""

    point: Row
    tenants: dict[str, Row]


def point_values(
    loads: Sequence[TenantLoad],
    level: Level | None = None,
    plan: RunPlan | None = None,
    *,
    goal: Goal | None = None,
    kv_cache_tokens: Mapping[str, int | None] | None = None,
) -> PointValues:
    """Of one device's tenants. Without a plan, they are taken to have had equal loads."""
    goal = goal or (plan.params if plan else Goal())
    figures = point_figures(loads)
    window, flags = figures.window, flag_point(loads, figures)
    planned: dict[str, Row] = {load.tenant: {} for load in loads}
    if plan and level:
        own = [each for each in plan.tenants if each.name in planned]
        planned |= {each.name: _planned(plan, each, level) for each in own}
        likeness = {each.name: _likeness(plan, each) for each in own}
        sizes = {name: (kv_cache_tokens or {}).get(name) for name in likeness}
        flags |= flag_unequal_caches(sizes, likeness)

    services = [service_level.tenant_service(load, window, goal) for load in loads]
    parts = [_part_of_load(load, planned[load.tenant]) for load in loads]
    busy_pct, lag_ms = generator.busy_pct(loads), generator.send_lag_p99_ms(loads)
    if generator.has_account(loads):
        is_spoiled = not GENERATOR_FLAGS.isdisjoint(flags)
    else:
        is_spoiled = bool(generator.why_saturated(busy_pct, lag_ms, figures.device.ttft_p50_ms))
    point = {
        **(level._asdict() | {"concurrency": level.concurrency} if level else {}),
        **asdict(figures.device),
        **service_level.device_service(services)._asdict(),
        "slo_met": None if is_spoiled else service_level.slo_met(services, goal),
        "fairness": service_level.fairness(loads, window, parts),
        "overlap_pct": service_level.overlap_pct(loads),
        "generator_busy_pct": busy_pct,
        "send_lag_p99_ms": lag_ms,
        **generator.readings(loads)._asdict(),
        "flags": flags,
        "window_start_ns": window.start_ns if window else None,
        "window_end_ns": window.end_ns if window else None,
        "start_spread_ms": figures.start_spread_ms,
        "edge_error_pct": figures.edge_error_pct,
    }
    tenants = {
        name: {"tenant": name} | planned[name] | asdict(own_figures) | service._asdict()
        for (name, own_figures), service in zip(figures.tenants.items(), services, strict=True)
    }
    return PointValues(point, tenants)


def _planned(plan: RunPlan, tenant: Tenant, level: Level) -> Row:
    grant = tenant.grant
    return {
        "share": tenant.share,
        "model": plan.workload_of(tenant.name).name,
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


def _part_of_load(load: TenantLoad, planned: Row) -> float:
    """Its requests in flight, or in an open loop the tokens that were asked of it."""
    if load.phase.is_open:
        return sum(load.phase.asked_tokens or [load.offered])
    return planned.get("concurrency") or 1


def _likeness(plan: RunPlan, tenant: Tenant) -> tuple[object, ...]:
    serving = tenant.serving
    sized = serving and (serving.max_sequences, serving.kv_cache_tokens)
    return tenant.share, plan.workload_of(tenant.name).name, sized
