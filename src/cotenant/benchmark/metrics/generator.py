"""Checks whether the load generator kept up. If not, a point measured it and not the device.

Our load generator reports on itself in each phase. Imported points have no such report, and get the
coarser check of `why_saturated`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cotenant.benchmark.metrics.records import NO_TIME, NS_PER_MS, NS_PER_S, Column, TenantLoad
from cotenant.benchmark.metrics.request_metrics import Window, percentile, sending_window

# A point that passes should be accurate to 5% in throughput, and to 10% or 3 ms in TTFT. These
# limits leave some of that margin for errors that the load generator cannot see.
MIN_LOAD_FRACTION = 0.97
_PERCENTILES = (50, 90, 99)


class Allowance(NamedTuple):
    """The delay that is harmless: `ms`, or a `fraction` of the measured latency if that is more."""

    ms: float
    fraction: float

    def is_exceeded(self, delay_ms: float, latency_ms: float) -> bool:
        return delay_ms > max(self.ms, self.fraction * latency_ms)


TTFT_ERROR = Allowance(2, 0.07)
ITL_ERROR = Allowance(1, 0.07)
# The limits by percentile. Even on an idle machine, a few requests wait for another process's time
# slice to end.
RUN_QUEUE_WAIT = {50: Allowance(3, 0.1), 90: Allowance(3, 0.1), 99: Allowance(5, 0.1)}
# A late request is still timed from its real start, but it finds the server's queue in another
# state than it would have.
SEND_LAG = Allowance(10, 0.1)

# The operating system's messages for a client that has run out of file descriptors or ports.
_CLIENT_FAILURES = ("Too many open files", "Cannot assign requested address")
_WORKER_IS_BUSY_PCT = 70

# The limits for points that have no report from the load generator.
MAX_BUSY_PCT = 90
MAX_LAG_MS = 100
MAX_LAG_OF_TTFT = 0.1


class Readings(NamedTuple):
    """The load generator's measurements of itself, named as the columns of `points`."""

    concurrency_reached: float | None = None
    rate_reached_per_s: float | None = None
    read_lag_p99_ms: float | None = None
    run_queue_wait_p99_ms: float | None = None
    generator_throttled_pct: float | None = None


def has_report(loads: Sequence[TenantLoad]) -> bool:
    """Tell whether the load generator reported on itself for every tenant."""
    return bool(loads) and all(load.phase.generator for load in loads)


def readings(loads: Sequence[TenantLoad]) -> Readings:
    """Summarise the load generator's reports for a point. Without them, every field is None."""
    if not has_report(loads):
        return Readings()
    windows = [(load, window) for load in loads if (window := _time_of_sending(load))]
    return Readings(
        sum(mean_in_flight(*each) for each in windows),
        sum(_sent_per_s(*each) for each in windows),
        percentile(_reported(loads, "read_lag_ms"), 99),
        percentile(_reported(loads, "run_queue_wait_ms"), 99),
        _throttled_pct(loads),
    )


def mean_in_flight(load: TenantLoad, window: Window) -> float:
    """Return how many requests were in flight on average, the failed ones included."""
    edges, requests = (window.start_ns, window.end_ns), load.measured
    inside_ns = requests.end_ns.clip(*edges) - requests.start_ns.clip(*edges)
    return float(inside_ns.sum(dtype=float)) / NS_PER_S / window.length_s


def why_not_reached(loads: Sequence[TenantLoad]) -> str | None:
    """Describe each tenant that got less load than was asked for, or return None."""
    found = [(load.tenant, _shortfall(load)) for load in loads if not load.phase.cancelled]
    return "; ".join(f"{tenant}: {why}" for tenant, why in found if why) or None


def why_delayed(loads: Sequence[TenantLoad]) -> str | None:
    """Describe how the load generator's delay may have changed the latencies, or return None."""
    reasons = [f"{load.tenant}: {why}" for load in loads if (why := next(_delays([load]), None))]
    return "; ".join(reasons) or next(_delays(loads), None)


def remedy(loads: Sequence[TenantLoad]) -> str:
    """Return advice on what to change, based on the most likely cause of the shortfall or delay."""
    if throttled_pct := _throttled_pct(loads):
        return (
            f"Its CPU limit throttled the load pod in {throttled_pct:.0f}% of the periods: raise "
            "or remove the limit, under resources.load in the site"
        )
    if (used_pct := busy_pct(loads) or 0) >= _WORKER_IS_BUSY_PCT:
        return (
            f"A process of the load generator used {used_pct:.0f}% of a core: raise the CPU "
            "request under resources.load in the site, which adds workers, or lower the load"
        )
    if (percentile(_reported(loads, "run_queue_wait_ms"), 99) or 0) > RUN_QUEUE_WAIT[99].ms:
        return (
            "Stop other work on the load pod's node, or give the pod cores or a node of its own "
            "(load_cores or load_node_selector in the site)"
        )
    return (
        "The requests are too short or too close together for the load generator: ask for longer "
        "replies, lower the load, or raise the CPU request under resources.load in the site"
    )


def busy_pct(loads: Sequence[TenantLoad]) -> float | None:
    """Return the highest use of one core by any process of the load generator, if it is known."""
    known = [load.phase.busy_pct for load in loads if load.phase.busy_pct is not None]
    return max(known, default=None)


def send_lag_p99_ms(loads: Sequence[TenantLoad]) -> float | None:
    """Return the 99th percentile of how much later than due the requests were sent."""
    lags_ms = [np.empty(0)]
    for load in loads:
        due_ns = load.measured.scheduled(load.phase.due_ns)
        due_ns = np.where(due_ns, due_ns, load.measured.issued_ns)
        lags_ns = (load.measured.start_ns - due_ns)[due_ns != NO_TIME]
        lags_ms.append(lags_ns.clip(0) / NS_PER_MS)
    return percentile(np.concatenate(lags_ms), 99)


def why_saturated(
    busy_pct: float | None, lag_p99_ms: float | None, ttft_p50_ms: float | None
) -> str | None:
    """Return why the load generator was saturated, if it was, for a point without its report."""
    if busy_pct is not None and busy_pct >= MAX_BUSY_PCT:
        return f"a process of the load generator used {busy_pct:.0f}% of a core"
    allowed_ms = max(MAX_LAG_MS, MAX_LAG_OF_TTFT * (ttft_p50_ms or 0))
    if lag_p99_ms is not None and lag_p99_ms > allowed_ms:
        return f"the load generator sent requests {lag_p99_ms:.0f} ms late at the 99th percentile"
    return None


def _shortfall(load: TenantLoad) -> str | None:
    """Describe how a tenant's request rate or concurrency fell short, or return None."""
    phase, window = load.phase, _time_of_sending(load)
    if window is None or phase.generator is None:
        return None
    if phase.due_ns and phase.duration_s:
        due, sent = len(phase.due_ns), len(load.measured) if phase.sent is None else phase.sent
        asked, reached = due / phase.duration_s, sent / window.length_s
        if sent < due or reached < MIN_LOAD_FRACTION * asked:
            rates = f"{reached:.4g} a second in place of {asked:.4g}"
            return f"{sent} of {due} requests were sent, at {rates}"
    slots, in_flight = phase.generator.concurrency, mean_in_flight(load, window)
    if slots and in_flight < MIN_LOAD_FRACTION * slots:
        return f"{in_flight:.2f} requests were in flight on average, not {slots}"
    return None


def _delays(loads: Sequence[TenantLoad]) -> Iterator[str]:
    """Yield a description of each load generator delay that is too long for these requests."""
    if client_failure := _client_failure(loads):
        yield f"requests failed in the load generator itself ({client_failure})"
    ttft_ms, itl_ms = _of_successes(loads, "ttft_ms"), _of_successes(loads, "itl_ms")
    error_ms = np.nan_to_num(_reported(loads, "ttft_error_ms"))
    gaps = np.maximum(_of_successes(loads, "output_tokens") - 1, 1)
    waits_ms = _reported(loads, "run_queue_wait_ms")
    for rank in _PERCENTILES:
        for name, recorded, other, allowance in (
            ("TTFT", ttft_ms, ttft_ms - error_ms, TTFT_ERROR),
            ("ITL", itl_ms, itl_ms + error_ms / gaps, ITL_ERROR),
        ):
            low, high = sorted(percentile(each, rank) or 0 for each in (recorded, other))
            if allowance.is_exceeded(high - low, low):
                yield (
                    f"the load generator read replies so late that the {name} p{rank} may be "
                    f"anywhere from {low:.1f} to {high:.1f} ms"
                )
        wait_ms, latency_ms = (percentile(each, rank) or 0 for each in (waits_ms, ttft_ms))
        if RUN_QUEUE_WAIT[rank].is_exceeded(wait_ms, latency_ms):
            yield (
                f"the load generator waited {wait_ms:.1f} ms for a CPU at p{rank}, against a TTFT "
                f"of {latency_ms:.1f} ms"
            )
    # A closed loop's late requests show in the concurrency that it reached.
    if all(load.phase.is_open for load in loads):
        lag_ms, latency_ms = send_lag_p99_ms(loads) or 0, _first_answer_p99_ms(loads)
        if SEND_LAG.is_exceeded(lag_ms, latency_ms):
            yield (
                f"the load generator sent requests {lag_ms:.1f} ms late at p99, against a TTFT of "
                f"{latency_ms:.1f} ms"
            )


def _client_failure(loads: Sequence[TenantLoad]) -> str | None:
    """Return the error text if a request failed for lack of file descriptors or ports."""
    failures = (each for load in loads for each in load.measured.take(~load.measured.succeeded))
    messages = (each.error_message or "" for each in failures if _never_connected(each.error_type))
    return next((words for text in messages for words in _CLIENT_FAILURES if words in text), None)


def _never_connected(error_type: str | None) -> bool:
    """Tell whether an error came from our own socket. A server's reply may have the same text."""
    return error_type in ("ClientConnectorError", "ClientOSError", "OSError")


def _first_answer_p99_ms(loads: Sequence[TenantLoad]) -> float:
    """Return the p99 of TTFT, taking the full duration of a request that got no token.

    This includes the timeouts of an overloaded server.
    """
    tables = [load.measured for load in loads]
    times_ms = [
        np.where(np.isnan(each.ttft_ms), (each.end_ns - each.start_ns) / NS_PER_MS, each.ttft_ms)
        for each in tables
    ]
    return percentile(np.concatenate(times_ms), 99) or 0


def _time_of_sending(load: TenantLoad) -> Window | None:
    """Return a tenant's sending window, extended to an open loop's last late request."""
    if (window := sending_window(load)) is None:
        return None
    last_start_ns = int(load.measured.start_ns.max(initial=0)) if load.phase.is_open else 0
    end_ns = max(window.end_ns, last_start_ns)
    return Window(window.start_ns, end_ns) if end_ns > window.start_ns else None


def _sent_per_s(load: TenantLoad, window: Window) -> float:
    return int((load.measured.start_ns <= window.end_ns).sum()) / window.length_s


def _of_successes(loads: Sequence[TenantLoad], column: str) -> Column:
    return np.concatenate([getattr(load.successes, column) for load in loads])


def _reported(loads: Sequence[TenantLoad], name: str) -> Column:
    """Return a list from the generator's report for each successful request, NaN if missing."""
    columns = []
    for load in loads:
        reported = np.array([*getattr(load.phase.generator, name), None], float)
        number = load.successes.number
        is_listed = (number >= 0) & (number < len(reported))
        columns.append(reported[np.where(is_listed, number, -1).astype(np.intp)])
    return np.concatenate(columns)


def _throttled_pct(loads: Sequence[TenantLoad]) -> float | None:
    reports = (load.phase.generator for load in loads)
    known = [each.throttled_pct for each in reports if each and each.throttled_pct is not None]
    return max(known, default=None)
