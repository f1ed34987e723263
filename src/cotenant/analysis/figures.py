"""Every figure of a point, computed from its records. What cannot be known is None."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cotenant.analysis.records import NS_PER_S, Request, TenantLoad
from cotenant.analysis.window import (
    Window,
    common_window,
    edge_error_pct,
    sending_window,
    tokens_in,
)

Number = int | float | None


@dataclass(frozen=True)
class Figures:
    """The figures of one tenant, or of all tenants of a device together."""

    requests: int
    failed_requests: int
    input_tokens: Number
    output_tokens: Number
    cached_tokens: Number
    window_tokens: Number
    tokens_per_s: Number
    tokens_per_s_summed: Number
    tokens_per_s_span: Number
    ttft_p50_ms: Number
    ttft_p99_ms: Number
    itl_p50_ms: Number
    itl_p99_ms: Number
    latency_p50_ms: Number
    latency_p99_ms: Number


@dataclass(frozen=True)
class PointFigures:
    window: Window | None
    device: Figures
    tenants: dict[str, Figures]
    # Between the first and the last tenant's start.
    start_spread_ms: Number
    edge_error_pct: Number


def percentile(values: Iterable[float | None], rank: float) -> float | None:
    """Interpolates linearly, as AIPerf and Postgres's `percentile_cont` do."""
    known = [value for value in values if value is not None]
    return float(np.percentile(known, rank)) if known else None


def point_figures(loads: Sequence[TenantLoad]) -> PointFigures:
    window = common_window(loads)
    in_window = [tokens_in(window, load) if window else None for load in loads]
    counted = _total(in_window)
    firsts = [own.start_ns for load in loads if (own := sending_window(load))]
    return PointFigures(
        window=window,
        device=_figures(loads, window, counted),
        tenants={
            load.tenant: _figures([load], window, tokens)
            for load, tokens in zip(loads, in_window, strict=True)
        },
        start_spread_ms=(max(firsts) - min(firsts)) / 1e6 if len(firsts) == len(loads) else None,
        edge_error_pct=(
            edge_error_pct(window, loads, counted) if window and counted is not None else None
        ),
    )


def _figures(loads: Sequence[TenantLoad], window: Window | None, window_tokens: Number) -> Figures:
    pooled = [request for load in loads for request in load.successes]
    ttft_ms = [request.ttft_ms for request in pooled]
    itl_ms = [request.itl_ms for request in pooled]
    latency_ms = [request.latency_ms for request in pooled]
    # With no success at all there is no rate to speak of, only failures to show.
    rated = window is not None and bool(pooled)
    return Figures(
        requests=len(pooled),
        failed_requests=sum(len(load.measured) for load in loads) - len(pooled),
        input_tokens=_total([request.input_tokens for request in pooled]),
        output_tokens=_output_tokens(pooled),
        cached_tokens=_total([request.cached_tokens for request in pooled]),
        window_tokens=window_tokens if rated else None,
        tokens_per_s=_rate(window_tokens, window.start_ns, window.end_ns)
        if window and rated
        else None,
        tokens_per_s_summed=_total([_own_rate(load) for load in loads if load.successes]),
        tokens_per_s_span=_span_rate(pooled),
        ttft_p50_ms=percentile(ttft_ms, 50),
        ttft_p99_ms=percentile(ttft_ms, 99),
        itl_p50_ms=percentile(itl_ms, 50),
        itl_p99_ms=percentile(itl_ms, 99),
        latency_p50_ms=percentile(latency_ms, 50),
        latency_p99_ms=percentile(latency_ms, 99),
    )


def _own_rate(load: TenantLoad) -> Number:
    """The rate in AIPerf's summary: all of a tenant's tokens over its whole phase."""
    return _rate(_output_tokens(load.successes), load.phase.start_ns, load.phase.end_ns)


def _span_rate(requests: Sequence[Request]) -> Number:
    if not requests:
        return None
    first_start_ns = min(request.start_ns for request in requests)
    last_finish_ns = max(request.last_token_ns for request in requests)
    return _rate(_output_tokens(requests), first_start_ns, last_finish_ns)


def _output_tokens(requests: Sequence[Request]) -> Number:
    return _total([request.output_tokens for request in requests])


def _rate(tokens: Number, start_ns: int, end_ns: int) -> Number:
    if tokens is None or end_ns <= start_ns:
        return None
    return tokens * NS_PER_S / (end_ns - start_ns)


def _total(values: Sequence[Number]) -> Number:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None
