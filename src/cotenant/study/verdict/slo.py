"""TODO."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cotenant.benchmark.metrics.service_level import within_limits
from cotenant.common.text import listed
from cotenant.config.goal import Goal
from cotenant.study.verdict.facts import Point
from cotenant.study.verdict.readings import Readings
from cotenant.study.verdict.wording import causes

_RANKS = (50, 99)


class Attainment(NamedTuple):
    """`met` is None where that cannot be told."""

    met: bool | None
    reason: str
    # Why a pass is weaker than it looks, and that caveat's code.
    caveat: str | None = None
    caveat_code: str | None = None
    # A summary's median is within the limits, but the SLO asks for a higher percentile.
    median_is_within: bool = False


class CountedLoads(NamedTuple):
    """Which loads of one deployment count toward its capacity. Each list is in rising order."""

    passed: list[float]
    # The miss that ends them, or the lowest miss if none counts. Infinite if there is no miss.
    limit: float
    # Misses below all the passes, which outnumber them.
    outweighed: list[float]
    # Passes above the limit. They are shown, and decide nothing.
    uncounted: list[float]


def count_loads(met: Mapping[float, bool | None]) -> CountedLoads:
    """Count the passes from the lowest one up to the first miss above it.

    A pass above that miss may be luck. Misses below every pass are set aside only if more loads
    passed than missed there: latency rises with load, so the passes are the stronger evidence.
    The view `capacities` applies the same rule.
    """
    passes, misses = (sorted(x for x in met if met[x] is wanted) for wanted in (True, False))
    first_pass = min(passes, default=math.inf)
    below = [load for load in misses if load < first_pass]
    limit = min((load for load in misses if load > first_pass), default=math.inf)
    passed = [load for load in passes if load < limit]
    if len(passed) > len(below):
        return CountedLoads(passed, limit, below, passes[len(passed) :])
    return CountedLoads([], min(misses, default=math.inf), [], passes)


def attainment(points: Sequence[Point], goal: Goal, readings: Readings) -> Attainment:
    """Judge one load, which every trial and GPU must meet.

    An excluded latency gives neither a pass nor a miss.
    """
    judged = [point_attainment(point, goal, readings) for point in points]
    if misses := [each for each in judged if each.met is False]:
        return misses[0]
    if unknown := [each for each in judged if each.met is None]:
        return min(unknown, key=lambda each: each.median_is_within)
    if not all(point.latencies for point in points):
        caveat = "the SLO is judged by a summary's percentiles, not by each tenant's requests"
        return judged[0]._replace(caveat=caveat, caveat_code="slo_from_summary")
    # The trials together are what a pass rests on.
    fewest = min(len(own.ttft_ms) for point in points for own in point.latencies.values())
    fewest *= len({point.get("trial") for point in points})
    needed = round(100 / (100 - goal.slo_percentile)) if goal.slo_percentile < 100 else 0
    if fewest < needed:
        caveat = f"a tenant had under {needed} requests, too few to show a p{goal.slo_percentile:g}"
        return judged[0]._replace(caveat=caveat, caveat_code="slo_from_few_requests")
    return judged[0]


def point_attainment(point: Point, goal: Goal, readings: Readings) -> Attainment:
    """Judge one point, by its requests if it has records and otherwise by its summary."""
    limits = {"ttft": goal.slo_ttft_ms, "itl": goal.slo_itl_ms}
    limits = {name: limit for name, limit in limits.items() if limit}
    judge = _from_records if point.latencies else _from_summary
    return judge(point, limits, goal, readings)


def _from_records(
    point: Point, limits: Mapping[str, float], goal: Goal, readings: Readings
) -> Attainment:
    # A failed request is counted as a miss here, so failures hide nothing.
    flags = {name: readings.flags([point], f"{name}_p50_ms") - {"errors"} for name in limits}
    # Measured tenants start together, so it is slow replies that make them end far apart. A request
    # that was too slow even so is a miss: otherwise the worst overload would never count as one.
    harmless = {"low_overlap"} if point.get("origin") == "measured" else set()
    excluded = [name for name, own in flags.items() if own - harmless]
    if limits and len(excluded) == len(limits):
        return Attainment(None, _excluded("latency", set().union(*flags.values())))
    unmeasured = [name for name in limits if _is_unmeasured(point, name)]
    doubts = {name: _excluded(name.upper(), own) for name, own in flags.items() if own}
    doubts |= {name: f"its {name.upper()} was not measured" for name in unmeasured}
    usable = goal.model_copy(update={f"slo_{name}_ms": 0 for name in (*excluded, *unmeasured)})
    counts = [within_limits(*own, usable) for own in point.latencies.values()]
    worst_pct = min((100 * int(own.sum()) / len(own) for own in counts if len(own)), default=100)
    reason = f"{worst_pct:.4g}% of the worst tenant's requests were within the limits"
    if worst_pct < goal.slo_percentile:
        return Attainment(False, reason)
    if doubts:
        return Attainment(None, next(iter(doubts.values())))
    if not all(map(len, counts)):
        return Attainment(None, "a tenant had no request")
    return Attainment(True, reason)


def _is_unmeasured(point: Point, name: str) -> bool:
    """Return whether successful requests lack this latency, as when replies were not streamed."""
    tenants = point.latencies.values()
    if name == "ttft":
        return any(np.isnan(own.ttft_ms).any() for own in tenants)
    # A reply of one token has no gap that could be too long.
    has_single_tokens = point.get("output_tokens") == point.get("requests")
    return not has_single_tokens and not any(np.isfinite(own.itl_ms).any() for own in tenants)


def _from_summary(
    point: Point, limits: Mapping[str, float], goal: Goal, readings: Readings
) -> Attainment:
    """A stated percentile settles it only from one side, unless it is the very one asked for."""
    percentile, unsettled, medians_are_within = goal.slo_percentile, [], True
    failed, succeeded = point.get("failed_requests"), point.get("requests")
    # The audit excludes a point's latencies for its failures, but their count is a fact.
    if failed and succeeded is not None and not readings.flags([point], "goodput_tokens_per_s"):
        sent = failed + succeeded
        if 100 * succeeded / sent < percentile:
            return Attainment(False, f"{failed} of its {sent} requests failed")
    for name, limit in limits.items():
        known, flags = _stated_percentiles(point, name, readings)
        for rank, value in known.items():
            if rank <= percentile and value > limit:
                return Attainment(False, f"its {name.upper()} p{rank} is {value:.4g} ms")
        medians_are_within &= any(value <= limit for value in known.values())
        if not any(rank >= percentile and value <= limit for rank, value in known.items()):
            what = f"{name.upper()} p{percentile:g}" if known else name.upper()
            unsettled.append((what, flags))
    if not unsettled:
        return Attainment(True, "its stated percentiles are within the limits")
    flags = {flag for _, own in unsettled for flag in own}
    if excluded := [what for what, own in unsettled if own]:
        reason = _excluded(listed(excluded), flags, are_several=len(excluded) > 1)
    else:
        reason = f"its summary has no {listed((what for what, _ in unsettled), 'or')}"
    return Attainment(None, reason, median_is_within=medians_are_within)


def _stated_percentiles(
    point: Point, name: str, readings: Readings
) -> tuple[dict[int, float], set[str]]:
    """Return a latency's usable percentiles by rank, and the flags that exclude the others."""
    known, flags = {}, set[str]()
    for rank in _RANKS:
        column = f"{name}_p{rank}_ms"
        if (value := point.get(f"worst_{column}") or point.get(column)) is None:
            continue
        if barring := readings.flags([point], column):
            # What excludes the median excludes more than the tail, and is the cause to name.
            flags = flags or barring - {"few_requests"} or barring
        else:
            known[rank] = value
    return known, flags


def _excluded(what: str, flags: set[str], are_several: bool = False) -> str:
    return f"its {what} {'are' if are_several else 'is'} excluded because {causes(flags)}"
