"""Every figure of a point, computed from its records. What cannot be known is None."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cotenant.analysis.records import NS_PER_S, TenantLoad
from cotenant.analysis.request_table import Column, RequestTable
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
    column = np.asarray(values if isinstance(values, np.ndarray) else list(values), float)
    known = column[~np.isnan(column)]
    return float(np.percentile(known, rank)) if len(known) else None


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
    tables = [load.successes for load in loads]
    requests = sum(map(len, tables))
    # With no success at all there is no rate to speak of, only failures to show.
    rated = window is not None and bool(requests)
    percentiles: dict[str, Number] = {}
    for name in ("ttft", "itl", "latency"):
        values = _pooled(tables, f"{name}_ms")
        percentiles |= {f"{name}_p{rank}_ms": percentile(values, rank) for rank in (50, 99)}
    return Figures(
        requests=requests,
        failed_requests=sum(len(load.measured) for load in loads) - requests,
        input_tokens=_tokens(_pooled(tables, "input_tokens")),
        output_tokens=_tokens(_pooled(tables, "output_tokens")),
        cached_tokens=_tokens(_pooled(tables, "cached_tokens")),
        window_tokens=window_tokens if rated else None,
        tokens_per_s=_rate(window_tokens, window.start_ns, window.end_ns)
        if window and rated
        else None,
        tokens_per_s_summed=_total([_own_rate(load) for load in loads if load.successes]),
        tokens_per_s_span=_span_rate(tables) if requests else None,
        **percentiles,
    )


def _own_rate(load: TenantLoad) -> Number:
    """The rate in AIPerf's summary: all of a tenant's tokens over its whole phase."""
    return _rate(_tokens(load.successes.output_tokens), load.phase.start_ns, load.phase.end_ns)


def _span_rate(tables: Sequence[RequestTable]) -> Number:
    first_start_ns = int(_pooled(tables, "start_ns").min())
    last_finish_ns = int(_pooled(tables, "last_token_ns").max())
    return _rate(_tokens(_pooled(tables, "output_tokens")), first_start_ns, last_finish_ns)


def _pooled(tables: Sequence[RequestTable], column: str) -> Column:
    return np.concatenate([getattr(table, column) for table in tables] or [[]])


def _tokens(counts: Column) -> int | None:
    return None if not len(counts) or np.isnan(total := counts.sum()) else int(total)


def _rate(tokens: Number, start_ns: int, end_ns: int) -> Number:
    if tokens is None or end_ns <= start_ns:
        return None
    return tokens * NS_PER_S / (end_ns - start_ns)


def _total(values: Sequence[Number]) -> Number:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None
