"""Computes goodput, SLO attainment, fairness and overlap. An unknown metric is None."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cotenant.benchmark.metrics.records import Column, RequestTable, TenantLoad
from cotenant.benchmark.metrics.request_metrics import Window, sending_window, tokens_in
from cotenant.config.params import Goal

_ROUNDING = 1e-9


class SloMetrics(NamedTuple):
    """The SLO metrics of a tenant or a device, named as the columns of `points`."""

    goodput_tokens_per_s: float | None = None
    slo_attainment_pct: float | None = None


def within_limits(ttft_ms: Column, itl_ms: Column, goal: Goal) -> Column:
    """Return a mask of the requests that are within both latency limits of the SLO.

    Pass an infinite TTFT for a failed request, which misses. Pass an ITL of NaN for a reply without
    a gap between tokens, which meets the ITL limit.
    """
    good: Column = ~np.isinf(ttft_ms)
    if goal.slo_ttft_ms:
        good &= ttft_ms <= goal.slo_ttft_ms
    if goal.slo_itl_ms:
        good &= ~(itl_ms > goal.slo_itl_ms)
    return good


def tenant_slo_metrics(load: TenantLoad, window: Window | None, goal: Goal) -> SloMetrics:
    """Return a tenant's goodput and SLO attainment. Both are None without an SLO.

    A request that failed, left no record or was never sent counts as a miss.
    """
    if not goal.has_slo or (is_within := _are_within(load.successes, goal)) is None:
        return SloMetrics()
    good = load.successes.take(is_within)
    return SloMetrics(
        _tokens_per_s(replace(load, requests=good), window),
        100 * len(good) / load.offered if load.offered else None,
    )


def device_slo_metrics(tenants: Sequence[SloMetrics]) -> SloMetrics:
    """Return the sum of the tenants' goodput, and the worst tenant's attainment."""
    rates = _all_known([each.goodput_tokens_per_s for each in tenants])
    attained = _all_known([each.slo_attainment_pct for each in tenants])
    return SloMetrics(sum(rates) if rates else None, min(attained, default=None))


def slo_met(tenants: Sequence[SloMetrics], goal: Goal) -> bool | None:
    """Tell whether every tenant met the SLO. Return None if none missed it but one is unknown."""
    known = [each.slo_attainment_pct for each in tenants if each.slo_attainment_pct is not None]
    if any(attained < goal.slo_percentile - _ROUNDING for attained in known):
        return False
    return True if len(known) == len(tenants) else None


def fairness(
    loads: Sequence[TenantLoad], window: Window | None, weights: Sequence[float]
) -> float | None:
    """Return Jain's index of the tenants' tokens per second, each divided by its load's weight."""
    rates = _all_known([_tokens_per_s(load, window) for load in loads])
    served = [rate / weight for rate, weight in zip(rates, weights, strict=False) if weight]
    if len(served) < 2 or not any(served):
        return None
    return min(1.0, sum(served) ** 2 / (len(served) * sum(each**2 for each in served)))


def overlap_pct(loads: Sequence[TenantLoad]) -> float | None:
    """Return the percentage of the point's duration in which all tenants were working.

    The duration runs from the first tenant's start to the last tenant's finish.
    """
    starts, finishes = [], []
    for load in loads:
        if (sending := sending_window(load)) is None:
            return None
        # A tenant of an open loop is under load also while it waits for its next request.
        idle_until = [sending.end_ns] if load.phase.is_open else []
        starts.append(sending.start_ns)
        finishes.append(max([*idle_until, int(load.measured.last_token_ns.max(initial=0))]))
    span_ns = max(finishes) - min(starts)
    return 100 * max(0, min(finishes) - max(starts)) / span_ns if span_ns else None


def _are_within(requests: RequestTable, goal: Goal) -> Column | None:
    """Return a mask of the requests within the SLO, or None if a needed latency is unknown."""
    # A reply of one token has no gap that could be too long.
    itl_ms = np.where(requests.output_tokens <= 1, 0, requests.itl_ms)
    for values, limit in ((requests.ttft_ms, goal.slo_ttft_ms), (itl_ms, goal.slo_itl_ms)):
        if limit and np.isnan(values).any():
            return None
    return within_limits(requests.ttft_ms, itl_ms, goal)


def _tokens_per_s(load: TenantLoad, window: Window | None) -> float | None:
    tokens = tokens_in(window, load) if window else None
    return tokens / window.length_s if window and tokens is not None else None


def _all_known(values: Sequence[float | None]) -> list[float]:
    """Return the values if none is None, and otherwise an empty list."""
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else []
