"""Whether a deployment met an SLO at one load. The SLO need not be the one that it ran with."""

from collections.abc import Sequence
from typing import NamedTuple

from cotenant.analysis.decision.facts import Point
from cotenant.analysis.decision.readings import Readings
from cotenant.analysis.service_level import within_limits
from cotenant.spec.goal import Goal

# Each can only flatter a latency, so a miss stands despite it.
_FLATTERING = frozenset({"cache_hits", "low_overlap", "errors"})


class Attainment(NamedTuple):
    """`met` is None where that cannot be told."""

    met: bool | None
    reason: str
    # Why a pass is weaker than it looks.
    caveat: str | None = None


def attainment(points: Sequence[Point], goal: Goal, readings: Readings) -> Attainment:
    limits = {"ttft": goal.slo_ttft_ms, "itl": goal.slo_itl_ms}
    limits = {name: limit for name, limit in limits.items() if limit}
    doubts = {flag for name in limits for flag in readings.flags(points, f"{name}_p50_ms")}
    if all(point.latencies for point in points):
        found = _from_records(points, goal)
        # A failure is counted as a miss here.
        doubts.discard("errors")
    else:
        found = _from_summaries(points, limits, goal.slo_percentile)
    if doubts - _FLATTERING or (doubts and found.met):
        return Attainment(None, f"its latencies are barred by {', '.join(sorted(doubts))}")
    return found


def _from_records(points: Sequence[Point], goal: Goal) -> Attainment:
    """Each trial and GPU must meet it, as in `results.capacities`."""
    counts = [within_limits(*own, goal) for point in points for own in point.latencies.values()]
    worst_pct = min(100 * int(own.sum()) / len(own) for own in counts if len(own))
    if not (fewest := min(map(len, counts))) and worst_pct >= goal.slo_percentile:
        return Attainment(None, "a tenant had no request")
    reason = f"{worst_pct:.4g}% of the worst tenant's requests were within the limits"
    # The trials together are what a pass rests on.
    fewest *= len({point.get("trial") for point in points})
    needed = round(100 / (100 - goal.slo_percentile)) if goal.slo_percentile < 100 else 0
    too_few = f"a tenant had under {needed} requests, too few to show a p{goal.slo_percentile:g}"
    return Attainment(
        worst_pct >= goal.slo_percentile, reason, too_few if fewest < needed else None
    )


def _from_summaries(
    points: Sequence[Point], limits: dict[str, float], percentile: float
) -> Attainment:
    """A stated percentile settles it only from one side, unless it is the very one asked for."""
    unsettled = []
    for name, limit in limits.items():
        stated = {rank: _worst(points, f"{name}_p{rank}_ms") for rank in (50, 99)}
        known = {rank: value for rank, value in stated.items() if value is not None}
        for rank, value in known.items():
            if rank <= percentile and value > limit:
                return Attainment(False, f"its {name.upper()} p{rank} is {value:.4g} ms")
        if not any(rank >= percentile and value <= limit for rank, value in known.items()):
            unsettled.append(name.upper())
    if unsettled:
        what = " or ".join(unsettled)
        return Attainment(None, f"its summary does not tell the p{percentile:g} of {what}")
    caveat = "the SLO is judged by a summary's percentiles, not by each tenant's requests"
    return Attainment(True, "its stated percentiles are within the limits", caveat)


def _worst(points: Sequence[Point], column: str) -> float | None:
    values = [point.get(f"worst_{column}") or point.get(column) for point in points]
    return None if None in values else float(max(values))
