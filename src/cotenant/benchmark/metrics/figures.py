"""Every figure of a point, computed from its records. What cannot be known is None.

The common window: the time during which every tenant was under load.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from cotenant.benchmark.metrics.records import (
    NS_PER_MS,
    NS_PER_S,
    Column,
    Request,
    RequestTable,
    TenantLoad,
    sum_in_order,
    whole_ns,
)


@dataclass(frozen=True)
class Window:
    """Includes its start and excludes its end."""

    start_ns: int
    end_ns: int

    @property
    def length_s(self) -> float:
        return (self.end_ns - self.start_ns) / NS_PER_S

    def holds(self, time_ns: int) -> bool:
        return self.start_ns <= time_ns < self.end_ns

    def holds_each(self, times_ns: Column) -> Column:
        return (times_ns >= self.start_ns) & (times_ns < self.end_ns)


def sending_window(load: TenantLoad) -> Window | None:
    """From a tenant's first measured request until it stops sending.

    It does not run to the last response, because the load thins while requests drain. An open
    loop is under way from its phase's start, however late its first request is due.
    """
    phase = load.phase
    if phase.is_open and phase.duration_s is not None:
        planned_end_ns = phase.start_ns + round(phase.duration_s * NS_PER_S)
        return Window(
            phase.start_ns, min(planned_end_ns, phase.end_ns) if phase.cancelled else planned_end_ns
        )
    if not len(starts := load.measured.start_ns):
        return None
    if phase.duration_s is not None and not phase.cancelled:
        planned_end_ns = phase.start_ns + round(phase.duration_s * NS_PER_S)
        if planned_end_ns <= phase.end_ns:
            return Window(int(starts.min()), planned_end_ns)
    return Window(int(starts.min()), int(starts.max()))


def common_window(loads: Sequence[TenantLoad]) -> Window | None:
    """None where the tenants were never all sending at once."""
    windows = [window for load in loads if (window := sending_window(load))]
    if not windows or len(windows) < len(loads):
        return None
    start_ns = max(window.start_ns for window in windows)
    end_ns = min(window.end_ns for window in windows)
    return Window(start_ns, end_ns) if start_ns < end_ns else None


def tokens_in(window: Window, load: TenantLoad) -> float | None:
    """Tokens by their time of arrival. None if a successful request has no token count."""
    requests = load.successes
    tokens = requests.output_tokens
    if np.isnan(tokens).any():
        return None
    ttft_ms, last_ns = requests.ttft_ms, requests.last_token_ns
    until_ms = ttft_ms + requests.streaming_ms
    is_one_chunk = np.isnan(until_ms)
    first_ns = np.where(is_one_chunk, last_ns, requests.start_ns + whole_ns(ttft_ms))
    # A millisecond late, which is far more than another order of adding the gaps can change.
    last_ns = np.where(is_one_chunk, last_ns, requests.start_ns + whole_ns(until_ms + 1))
    is_inside = window.holds_each(first_ns) & window.holds_each(last_ns)
    counted = np.where(is_inside, tokens, 0)
    is_cut = ~is_inside & (first_ns < window.end_ns) & (last_ns >= window.start_ns)
    for row in np.flatnonzero(is_cut).tolist():
        arrivals = _chunk_arrivals_ns(requests[row])
        # A chunk may carry several tokens; the record says only how many there were in all.
        counted[row] = tokens[row] * sum(map(window.holds, arrivals)) / len(arrivals)
    return sum_in_order(counted)


def edge_error_pct(window: Window, loads: Sequence[TenantLoad], counted: float) -> float | None:
    """How far the window's edges move its `counted` tokens from the steady rate.

    A request yields no token while its prompt is read, so one that an edge cuts counts for too
    little or too much. The yardstick spreads each request's tokens over its whole duration.
    An open loop starts idle, so there the yardstick is all that its requests yielded in the end.
    """
    if all(load.phase.is_open for load in loads):
        in_all = sum(float(np.nansum(load.successes.output_tokens)) for load in loads)
        return 100 * (counted / in_all - 1) if in_all else None
    parts = []
    for requests in (load.successes for load in loads):
        start_ns = requests.start_ns
        end_ns = np.maximum(requests.last_token_ns, start_ns + 1)
        edges = window.start_ns, window.end_ns
        inside_ns = end_ns.clip(*edges) - start_ns.clip(*edges)
        parts.append(np.nan_to_num(requests.output_tokens) * inside_ns / (end_ns - start_ns))
    steady = sum_in_order(np.concatenate(parts))
    return 100 * (counted / steady - 1) if steady else None


def _chunk_arrivals_ns(request: Request) -> list[int]:
    if request.ttft_ms is None or request.chunk_gaps_ms is None:
        return [request.last_token_ns]
    offsets_ms = accumulate(request.chunk_gaps_ms, initial=request.ttft_ms)
    return [request.start_ns + round(offset * NS_PER_MS) for offset in offsets_ms]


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
