"""The common window: the time during which every tenant was under load."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from cotenant.analysis.records import NS_PER_MS, NS_PER_S, Request, TenantLoad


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
    starts = [request.start_ns for request in load.measured]
    if not starts:
        return None
    if phase.duration_s is not None and not phase.cancelled:
        planned_end_ns = phase.start_ns + round(phase.duration_s * NS_PER_S)
        if planned_end_ns <= phase.end_ns:
            return Window(min(starts), planned_end_ns)
    return Window(min(starts), max(starts))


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
    total = 0.0
    for request in load.successes:
        if request.output_tokens is None:
            return None
        arrivals = _chunk_arrivals_ns(request)
        # A chunk may carry several tokens; the record says only how many there were in all.
        total += request.output_tokens * sum(map(window.holds, arrivals)) / len(arrivals)
    return total


def edge_error_pct(window: Window, loads: Sequence[TenantLoad], counted: float) -> float | None:
    """How far the window's edges move its `counted` tokens from the steady rate.

    A request yields no token while its prompt is read, so one that an edge cuts counts for too
    little or too much. The yardstick spreads each request's tokens over its whole duration.
    An open loop starts idle, so there the yardstick is all that its requests yielded in the end.
    """
    if all(load.phase.is_open for load in loads):
        in_all = sum(request.output_tokens or 0 for load in loads for request in load.successes)
        return 100 * (counted / in_all - 1) if in_all else None
    steady = 0.0
    for load in loads:
        for request in load.successes:
            start_ns, end_ns = request.start_ns, max(request.last_token_ns, request.start_ns + 1)
            inside_ns = max(0, min(end_ns, window.end_ns) - max(start_ns, window.start_ns))
            steady += (request.output_tokens or 0) * inside_ns / (end_ns - start_ns)
    return 100 * (counted / steady - 1) if steady else None


def _chunk_arrivals_ns(request: Request) -> list[int]:
    if request.ttft_ms is None or request.chunk_gaps_ms is None:
        return [request.last_token_ns]
    offsets_ms = accumulate(request.chunk_gaps_ms, initial=request.ttft_ms)
    return [request.start_ns + round(offset * NS_PER_MS) for offset in offsets_ms]
