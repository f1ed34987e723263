"""Traces how one run's latency rose with the load on each tenant, against one SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.benchmark.metrics.energy import MIN_COVERAGE_PCT
from cotenant.config.params import Goal
from cotenant.study.verdict.facts import Latencies, PointFacts, RunFacts
from cotenant.study.verdict.readings import Readings, combine_points
from cotenant.study.verdict.slo import (
    Attainment,
    PassCaveat,
    attainment,
    count_loads,
    fewest_requests,
)
from cotenant.study.verdict.wording import Reason, ReasonCode

# A server that is overloaded by a tenth builds up a wait of a tenth of the point's length. So a
# longer wait may be a queue that was still growing, whatever the SLO allows.
POINT_LENGTHS_PER_WAIT = 10
# Where only the median ITL is known, the limit must be this many times as high.
_ROOM_FOR_THE_TAIL = 2
# Nothing is interpolated between two loads whose ratio is greater than this.
_WIDEST_STEP = 2.5
_SAME_LOAD = 1e-6


class CurveReason(ReasonCode):
    """Why a run gives no latency curve, if none of its loads has a reason of its own."""

    NOT_VERIFIED = "its mode was not proven"


class LoadPoint(NamedTuple):
    """One measured load on each tenant, with its SLO verdict and its metrics."""

    load: float
    judged: Attainment
    # The metrics by name. `slo_ratio` is the worst tenant's latency at the SLO's percentile,
    # divided by its limit.
    values: dict[str, float | None]

    @property
    def holds(self) -> bool:
        """Whether the load met the SLO, in a point long enough to rule out a growing queue."""
        return bool(self.judged.met) and (self.values["slo_ratio"] or 0) <= 1


@dataclass
class LatencyCurve:
    """The latencies of one run at each load per tenant, up to its first miss of the SLO."""

    # The judged loads in rising order, up to the first that fails. A pass above that may be luck.
    load_points: list[LoadPoint] = field(default_factory=list)
    # The reason for each load that could not be judged.
    unknowns: list[Reason] = field(default_factory=list)
    # Each tenant's loads that missed below all the passes, and those that passed above the limit.
    outweighed: list[float] = field(default_factory=list)
    uncounted: list[float] = field(default_factory=list)

    @property
    def has_limit(self) -> bool:
        """Whether the curve ends at a load that failed."""
        return not self.load_points[-1].holds

    @property
    def highest_pass(self) -> float:
        """The highest measured load that held, or 0 if none did.

        It is the `highest_load_met` of the view `capacities`, per tenant, with two differences: a
        point must also be long enough for its latency, and its throughput may be excluded.
        """
        return max((point.load for point in self.load_points if point.holds), default=0)

    @property
    def is_coarse(self) -> bool:
        """Whether the last pass and the first miss are too far apart to interpolate."""
        return self.has_limit and self.load_points[-1].load > _WIDEST_STEP * self.highest_pass

    @property
    def interpolated_limit(self) -> float:
        """The load at which a straight line from the last pass to the first miss reaches the SLO.

        Where no such line can be drawn, it is `highest_pass`.
        """
        if not self.has_limit or self.is_coarse:
            return self.highest_pass
        held, missed = self.load_points[-2:]
        before, after = held.values["slo_ratio"], missed.values["slo_ratio"]
        if before is None or after is None or after <= 1:
            return held.load
        return held.load + (missed.load - held.load) * (1 - before) / (after - before)

    def at(self, load: float, name: str) -> float | None:
        """Return a metric interpolated at this load, or None if the measurements do not give it."""
        below = [point for point in self.load_points if point.load <= load * (1 + _SAME_LOAD)]
        if not (below and (above := self.at_or_above(load))):
            return None
        low, high = below[-1].values[name], above.values[name]
        is_coarse = above.load > _WIDEST_STEP * below[-1].load
        if low is None or high is None or math.isinf(high) or is_coarse:
            return None
        span = above.load - below[-1].load
        return low + (high - low) * (load - below[-1].load) / span if span > 0 else high

    def at_or_above(self, load: float) -> LoadPoint | None:
        return next(
            (point for point in self.load_points if point.load >= load * (1 - _SAME_LOAD)), None
        )


def latency_curve_of(run: RunFacts, goal: Goal, readings: Readings) -> LatencyCurve:
    """Build a run's latency curve. `count_loads` decides which loads count, as in the standings."""
    curve, tenants, load_points = LatencyCurve(), run.tenants or 1, {}
    for load, points in readings.levels(run).items():
        judged = _judge(points, goal, readings)
        if judged.met is None:
            curve.unknowns.append(judged.reason)
            continue
        # A closed loop that does not divide evenly proves only its least loaded tenant's part.
        tenant_load = load / tenants if points[0].get("concurrency") is None else load // tenants
        load_points[load] = LoadPoint(tenant_load, judged, _values(points, goal, readings))
    counted = count_loads({load: point.judged.met for load, point in load_points.items()})
    curve.outweighed = [load_points[load].load for load in counted.outweighed]
    curve.uncounted = [load_points[load].load for load in counted.uncounted]
    for load in sorted(load_points.keys() - set(counted.outweighed)):
        curve.load_points.append(load_points[load])
        if curve.has_limit:
            break
    if not curve.load_points and not curve.unknowns:
        curve.unknowns.append(CurveReason.NOT_VERIFIED.of())
    return curve


def _judge(points: Sequence[PointFacts], goal: Goal, readings: Readings) -> Attainment:
    """Judge one load. If only the median ITL is known, accept it when it is far below the limit."""
    judged = attainment(points, goal, readings)
    medians = [point.get("itl_p50_ms") for point in points]
    has_tail = any(p.latencies or p.get("itl_p99_ms") or p.get("worst_itl_p99_ms") for p in points)
    if judged.met is not None or has_tail or None in medians:
        return judged
    if max(medians) * _ROOM_FOR_THE_TAIL > goal.slo_itl_ms:
        return judged
    # Judge the ITL at its median, so that a flag which excludes it still applies.
    median_itl_goal = goal.model_copy(update={"slo_percentile": 50, "slo_ttft_ms": 0})
    if not attainment(points, median_itl_goal, readings).met:
        return judged
    rest = attainment(points, goal.model_copy(update={"slo_itl_ms": 0}), readings)
    return rest._replace(caveat=PassCaveat.SLO_FROM_MEDIAN_ITL.of() if rest.met else None)


def _values(
    points: Sequence[PointFacts], goal: Goal, readings: Readings
) -> dict[str, float | None]:
    """Return the metrics of one load that sizing uses. An unknown or excluded metric is None."""
    means = ("power_mean_w", "tau_minutes", "tau_ttft_ms", "window_s")
    values = {name: _mean(points, name) for name in means}
    for name in ("ttft_p50_ms", "itl_p50_ms"):
        is_known = all(point.get(name) is not None for point in points)
        is_known = is_known and not readings.flags(points, name) - {"errors"}
        values[name] = combine_points(name, points) if is_known else None
    lacks_coverage = any(
        (point.get("energy_coverage_pct") or 100) < MIN_COVERAGE_PCT for point in points
    )
    if lacks_coverage or readings.flags(points, "joules_per_token"):
        values["power_mean_w"] = None
    values |= {
        "requests": fewest_requests(points),
        "requests_per_s": _request_rate(points, readings),
    }
    tenants = [
        (p, tenant) for p in points for tenant in p.latencies.values() if len(tenant.ttft_ms)
    ]
    # An excluded latency must not place the limit, though it may still show a growing queue.
    if not tenants or readings.flags(points, "ttft_p50_ms") - {"errors"}:
        stated = _mean(points, "worst_ttft_p99_ms")
        is_unsteady = (stated or 0) > min(map(_longest_provable_ms, points))
        is_shown = goal.slo_percentile == 99 and not readings.flags(points, "ttft_p99_ms")
        return values | {
            "slo_ratio": math.inf if is_unsteady else None,
            "ttft_tail_ms": stated if is_shown else None,
        }
    return values | {
        "slo_ratio": max(_slo_ratio(point, tenant, goal) for point, tenant in tenants),
        "ttft_tail_ms": max(_tail(tenant.ttft_ms, goal) for _, tenant in tenants),
    }


def _request_rate(points: Sequence[PointFacts], readings: Readings) -> float | None:
    """Return the requests that the whole device finished each second, at its slowest point."""
    figure = "tokens_per_s_summed"
    columns = [[p.get(name) for name in (figure, "requests", "output_tokens")] for p in points]
    if readings.flags(points, figure) or not all(map(all, columns)):
        return None
    return float(min(rate * requests / tokens for rate, requests, tokens in columns))


def _longest_provable_ms(point: PointFacts) -> float:
    """Return the longest TTFT that this point can tell apart from a growing queue."""
    if point.get("concurrency") is None and point.get("window_s"):
        return float(1000 * point.get("window_s") / POINT_LENGTHS_PER_WAIT)
    return math.inf


def _slo_ratio(point: PointFacts, tenant: Latencies, goal: Goal) -> float:
    """Return a tenant's latency over its limit, at the SLO's percentile. Above 1 is a miss."""
    longest_ms = min(goal.slo_ttft_ms or math.inf, _longest_provable_ms(point))
    failed = np.isinf(tenant.ttft_ms)
    ttft, itl = (np.where(failed, 0, each) for each in tenant)
    ratios = np.fmax(ttft / longest_ms, itl / (goal.slo_itl_ms or math.inf))
    return _tail(np.where(failed, math.inf, ratios), goal)


def _tail(values: NDArray[np.float64], goal: Goal) -> float:
    """Return the smallest value that the SLO's percentage of the requests do not exceed."""
    needed = math.ceil(len(values) * goal.slo_percentile / 100 - 1e-9)
    return float(np.sort(np.nan_to_num(values, nan=math.inf, posinf=math.inf))[needed - 1])


def _mean(points: Sequence[PointFacts], column: str) -> float | None:
    values = [point.get(column) for point in points]
    return None if None in values else fmean(values)
