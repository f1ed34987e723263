"""Compares the load that another tool was asked for with the load that it really applied."""

import math
from dataclasses import dataclass

import numpy as np

from cotenant.analysis.generator import mean_in_flight
from cotenant.analysis.records import NS_PER_S, TenantLoad
from cotenant.analysis.tool_results import AskedLoad, Stated, ToolResult
from cotenant.analysis.validity import MAX_ERROR_RATE
from cotenant.analysis.window import Window, sending_window

# Of the requests that a closed loop was to keep in flight. A summary allows only an estimate.
MIN_IN_FLIGHT_BY_RECORDS = 0.9
MIN_IN_FLIGHT_BY_SUMMARY = 0.8
MAX_IN_FLIGHT_BY_RECORDS = 1.25
# A rate may fall short by two standard errors of its random arrivals, within these bounds.
RATE_TOLERANCES = (0.05, 0.25)
# The wait for a free slot is in no latency, and from this part of the requests on a p99 shows it.
MAX_TIME_AT_LIMIT = 0.01
MAX_RAMP_OF_RUN = 0.1
# Where a summary has no tail of its latency: how much longer than the mean the last reply may be.
_LONGEST_REPLY = 4
_RANDOM_ARRIVALS = ("poisson", "bursty", "gamma", "trace")


@dataclass(frozen=True)
class Reached:
    """What the records show, or what follows from a summary. None is not known."""

    requests: int
    duration_s: float | None = None
    # Requests per second: the best estimate, and the most that it can have been.
    rate: float | None = None
    rate_at_most: float | None = None
    in_flight: float | None = None
    # The part of the asked concurrency below which `in_flight` shows that it was not kept up.
    min_in_flight: float = MIN_IN_FLIGHT_BY_RECORDS
    # The part of the time for which an open loop's limit on concurrency left no slot free.
    time_at_limit: float = 0
    has_records: bool = False


def reached_load(result: ToolResult) -> Reached:
    asked = result.asked or AskedLoad("closed")
    if result.load:
        return _load_from_records(result.load, asked.concurrency)
    return _from_summary(result.stated, asked) if result.stated else Reached(0)


def ran_as_closed_loop(asked: AskedLoad, reached: Reached) -> bool:
    """Return whether a limit on concurrency, and not the rate, decided when requests were sent."""
    return bool(
        asked.concurrency
        and asked.arrival != "user_centric"
        and _misses_rate(asked, reached)
        and not _ramps(asked, reached)
        and reached.in_flight is not None
        and not _why_not_kept_up(asked.concurrency, reached)
    )


def why_not_reached(asked: AskedLoad, reached: Reached) -> str | None:
    """Say how the load that ran differs from the one that was asked for."""
    if _ramps(asked, reached):
        if asked.ramp_s >= (reached.duration_s or 0):
            return "its load was changing all the time, so its figures belong to no one load"
        return f"its load was still rising for {asked.ramp_s:g} of its {reached.duration_s:.3g} s"
    if asked.arrival == "closed":
        return _why_not_kept_up(asked.concurrency or 1, reached)
    if _misses_rate(asked, reached):
        verb = "sent" if reached.has_records else "served"
        return f"{asked.rate:g} requests/s were asked for, but {reached.rate:.3g} were {verb}"
    if asked.arrival in _RANDOM_ARRIVALS and reached.time_at_limit > MAX_TIME_AT_LIMIT:
        return (
            f"its limit of {asked.concurrency} in flight held requests back for "
            f"{'' if reached.has_records else 'about '}{reached.time_at_limit:.0%} of the time, "
            "and its latencies leave out that wait"
        )
    return None


def _why_not_kept_up(concurrency: int, reached: Reached) -> str | None:
    asked = f"{concurrency} requests in flight were asked for"
    if reached.requests < concurrency:
        return f"{asked}, but there were only {reached.requests} requests in all"
    if reached.in_flight is None:
        return None
    fraction = reached.in_flight / concurrency
    # Older versions of AIPerf replay a trace by its timestamps without saying so.
    is_exceeded = reached.has_records and fraction > MAX_IN_FLIGHT_BY_RECORDS
    if fraction >= reached.min_in_flight and not is_exceeded:
        return None
    if reached.requests == concurrency:
        asked = f"all {concurrency} requests were sent at once"
    return f"{asked}, but on average {reached.in_flight:.3g} were in flight"


def _misses_rate(asked: AskedLoad, reached: Reached) -> bool:
    if not asked.rate or reached.rate_at_most is None:
        return False
    least, most = RATE_TOLERANCES
    is_random = asked.arrival in _RANDOM_ARRIVALS
    chance = 2 / math.sqrt(reached.requests * (asked.burstiness or 1)) if is_random else 0
    return reached.rate_at_most < asked.rate * (1 - min(max(chance, least), most))


def _ramps(asked: AskedLoad, reached: Reached) -> bool:
    return asked.ramp_s > MAX_RAMP_OF_RUN * (reached.duration_s or 0)


def _load_from_records(load: TenantLoad, limit: int | None) -> Reached:
    starts, ends = load.measured.start_ns, load.measured.end_ns
    if not (count := len(starts)) or ends.max() == starts.min():
        return Reached(count, has_records=True)
    whole = Window(int(starts.min()), int(ends.max()))
    sending = sending_window(load)
    # Where every request starts at once, the load is only ever draining.
    is_one_wave = count == limit or sending is None or sending.length_s <= 0
    window = whole if is_one_wave or sending is None else sending
    sending_s = float(starts.max() - starts.min()) / NS_PER_S
    rate = (count - 1) / sending_s if sending_s else None
    return Reached(
        count,
        whole.length_s,
        rate,
        rate,
        None if _has_errors(len(load.successes), count) else mean_in_flight(load, window),
        MIN_IN_FLIGHT_BY_SUMMARY if is_one_wave else MIN_IN_FLIGHT_BY_RECORDS,
        _time_at_limit(load, window, limit) if limit else 0,
        has_records=True,
    )


def _has_errors(succeeded: int, ended: int) -> bool:
    """Requests that fail at once leave their slots empty, and have a flag of their own."""
    return ended - succeeded > MAX_ERROR_RATE * ended


def _time_at_limit(load: TenantLoad, window: Window, limit: int) -> float:
    requests = load.measured
    times = np.concatenate([requests.end_ns, requests.start_ns])
    order = np.argsort(times, kind="stable")
    in_flight = np.cumsum(np.where(order < len(requests), -1, 1))
    lasting_ns = np.diff(times[order].clip(window.start_ns, window.end_ns))
    return float(lasting_ns[in_flight[:-1] >= limit].sum()) / NS_PER_S / window.length_s


def _from_summary(stated: Stated, asked: AskedLoad) -> Reached:
    """Allow for the end of the run, when nothing more is sent and the last replies arrive."""
    figures, limit = stated.figures, asked.concurrency
    count = figures["requests"] + figures["failed_requests"] + stated.unfinished
    ended = count - stated.unfinished
    if not (stated.duration_s and figures["requests"]):
        return Reached(count)
    sending = 1 - _drain_s(stated) / stated.duration_s
    rate = ended / stated.duration_s
    in_flight = None if _has_errors(figures["requests"], ended) else stated.mean_in_flight
    bounds = [rate / sending] if sending > 0 else []
    bounds += [count / stated.time_limit_s] if stated.time_limit_s else []
    time_at_limit = 0.0
    if limit and in_flight and count > limit and (stated.peak_in_flight or limit) >= limit:
        # By Little's law. A short run's own mean in flight is lowered by its start and its end.
        latency_s = in_flight / rate
        bounds.append(limit / latency_s)
        time_at_limit = _chance_of_at_least(limit, min((asked.rate or rate) * latency_s, count))
    return Reached(
        count,
        stated.duration_s,
        rate,
        min(bounds, default=None),
        in_flight,
        MIN_IN_FLIGHT_BY_SUMMARY * (1 if count == limit else max(sending, 0.5)),
        time_at_limit,
    )


def _drain_s(stated: Stated) -> float:
    """Estimate how long the last replies took, apart from any queue that overload built up."""
    own = stated.figures
    first_ms = own["ttft_p50_ms"] or 0
    if own["latency_p99_ms"]:
        longest_ms = own["latency_p99_ms"] - (own["ttft_p99_ms"] or 0) + first_ms
        return float(max(longest_ms, own["latency_p50_ms"] or 0) / 1000)
    tokens = (own["output_tokens"] or 0) / own["requests"]
    longest_ms = first_ms + _LONGEST_REPLY * tokens * (own["itl_p50_ms"] or 0)
    return float(max(longest_ms, own["latency_p50_ms"] or 0) / 1000)


def _chance_of_at_least(count: int, mean: float) -> float:
    """Use the Poisson distribution, which requests in flight follow under random arrivals."""
    from scipy.special import gammainc

    return float(gammainc(count, mean))
