"""How one deployment's latency rose with the load on each tenant, against one SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.benchmark.metrics.energy import MIN_COVERAGE_PCT
from cotenant.config.goal import Goal
from cotenant.study.verdict.facts import Latencies, Point, Run
from cotenant.study.verdict.readings import Readings, combined
from cotenant.study.verdict.slo import Attainment, attainment, count_loads

# A server that is overloaded by a tenth builds up a wait of a tenth of the point's length. So a
# longer wait may be a queue that was still growing, whatever the SLO allows.
POINT_LENGTHS_PER_WAIT = 10
# Where only the median ITL is known, it must leave this much room for the tail.
_ROOM_FOR_THE_TAIL = 2
# Between loads that lie further apart, latency may do anything.
WIDEST_STEP = 2.5
_SAME_LOAD = 1e-6


class LoadPoint(NamedTuple):
    load: float
    judged: Attainment
    # `strain` is the worst tenant's latency at the SLO's percentile, as a part of the limit.
    values: dict[str, float | None]

    @property
    def holds(self) -> bool:
        return bool(self.judged.met) and (self.values["strain"] or 0) <= 1


@dataclass
class LatencyCurve:
    # Those that prove something, up to the first that does not hold: a pass above it may be luck.
    rungs: list[LoadPoint] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    # Each tenant's loads that missed below all the passes, and those that passed above the limit.
    outweighed: list[float] = field(default_factory=list)
    uncounted: list[float] = field(default_factory=list)

    @property
    def has_limit(self) -> bool:
        return not self.rungs[-1].holds

    @property
    def proven(self) -> float:
        """The highest load that held; 0 if none did."""
        return max((rung.load for rung in self.rungs if rung.holds), default=0)

    @property
    def is_coarse(self) -> bool:
        return self.has_limit and self.rungs[-1].load > WIDEST_STEP * self.proven

    @property
    def capacity(self) -> float:
        """Where a straight line to the miss reaches the limit, if one can be drawn."""
        if not self.has_limit or self.is_coarse:
            return self.proven
        held, broke = self.rungs[-2:]
        before, after = held.values["strain"], broke.values["strain"]
        if before is None or after is None or after <= 1:
            return held.load
        return held.load + (broke.load - held.load) * (1 - before) / (after - before)

    def at(self, load: float, name: str) -> float | None:
        """On the straight line between its neighbours; None outside the measured loads."""
        below = [rung for rung in self.rungs if rung.load <= load * (1 + _SAME_LOAD)]
        if not (below and (above := self.at_or_above(load))):
            return None
        low, high = below[-1].values[name], above.values[name]
        is_coarse = above.load > WIDEST_STEP * below[-1].load
        if low is None or high is None or math.isinf(high) or is_coarse:
            return None
        span = above.load - below[-1].load
        return low + (high - low) * (load - below[-1].load) / span if span > 0 else high

    def at_or_above(self, load: float) -> LoadPoint | None:
        return next((rung for rung in self.rungs if rung.load >= load * (1 - _SAME_LOAD)), None)


def ladder_of(run: Run, goal: Goal, readings: Readings) -> LatencyCurve:
    """Judge a run at each load. Which loads count is decided as in the report."""
    ladder, tenants, rungs = LatencyCurve(), run.tenants or 1, {}
    for load, points in readings.levels(run).items():
        judged = _judge(points, goal, readings)
        if judged.met is None:
            ladder.doubts.append(judged.reason)
            continue
        # A closed loop that does not divide evenly proves only its least loaded tenant's part.
        own = load / tenants if points[0].get("concurrency") is None else load // tenants
        rungs[load] = LoadPoint(own, judged, _values(points, goal, readings))
    counted = count_loads({load: rung.judged.met for load, rung in rungs.items()})
    ladder.outweighed = [rungs[load].load for load in counted.outweighed]
    ladder.uncounted = [rungs[load].load for load in counted.uncounted]
    for load in sorted(rungs.keys() - set(counted.outweighed)):
        ladder.rungs.append(rungs[load])
        if ladder.has_limit:
            break
    if not ladder.rungs and not ladder.doubts:
        ladder.doubts.append("its mode was not proven")
    return ladder


def _judge(points: Sequence[Point], goal: Goal, readings: Readings) -> Attainment:
    judged = attainment(points, goal, readings)
    medians = [point.get("itl_p50_ms") for point in points]
    has_tail = any(p.latencies or p.get("itl_p99_ms") or p.get("worst_itl_p99_ms") for p in points)
    if judged.met is not None or has_tail or None in medians:
        return judged
    if max(medians) * _ROOM_FOR_THE_TAIL > goal.slo_itl_ms:
        return judged
    caveat = "only the median ITL is known; it is under half the limit, which is taken as enough"
    # At the median, the ITL is settled, and any flag that bars it is still seen.
    of_itl = goal.model_copy(update={"slo_percentile": 50, "slo_ttft_ms": 0})
    if not attainment(points, of_itl, readings).met:
        return judged
    rest = attainment(points, goal.model_copy(update={"slo_itl_ms": 0}), readings)
    return rest._replace(caveat=caveat if rest.met else None)


def _values(points: Sequence[Point], goal: Goal, readings: Readings) -> dict[str, float | None]:
    means = ("power_mean_w", "tau_minutes", "tau_ttft_ms", "window_s")
    values = {name: _mean(points, name) for name in means}
    for name in ("ttft_p50_ms", "itl_p50_ms"):
        is_known = all(point.get(name) is not None for point in points)
        is_known = is_known and not readings.flags(points, name) - {"errors"}
        values[name] = combined(name, points) if is_known else None
    is_patchy = any(
        (point.get("energy_coverage_pct") or 100) < MIN_COVERAGE_PCT for point in points
    )
    if is_patchy or readings.flags(points, "joules_per_token"):
        values["power_mean_w"] = None
    values |= {
        "requests": _fewest_requests(points),
        "requests_per_s": _request_rate(points, readings),
    }
    tenants = [(p, own) for p in points for own in p.latencies.values() if len(own.ttft_ms)]
    # An excluded latency must not place the limit, though it may still show a growing queue.
    if not tenants or readings.flags(points, "ttft_p50_ms") - {"errors"}:
        stated = _mean(points, "worst_ttft_p99_ms")
        is_unsteady = (stated or 0) > min(map(_longest_provable_ms, points))
        is_shown = goal.slo_percentile == 99 and not readings.flags(points, "ttft_p99_ms")
        return values | {
            "strain": math.inf if is_unsteady else None,
            "ttft_tail_ms": stated if is_shown else None,
        }
    return values | {
        "strain": max(_strain(point, own, goal) for point, own in tenants),
        "ttft_tail_ms": max(_tail(own.ttft_ms, goal) for _, own in tenants),
    }


def _fewest_requests(points: Sequence[Point]) -> float | None:
    """Return the requests of the tenant that had the fewest, over all trials; None of a summary."""
    counts = [len(own.ttft_ms) for point in points for own in point.latencies.values()]
    return min(counts) * len({point.get("trial") for point in points}) if counts else None


def _request_rate(points: Sequence[Point], readings: Readings) -> float | None:
    """Return the requests that the whole device finished each second, at its slowest point."""
    figure = "tokens_per_s_summed"
    columns = [[p.get(name) for name in (figure, "requests", "output_tokens")] for p in points]
    if readings.flags(points, figure) or not all(map(all, columns)):
        return None
    return float(min(rate * requests / tokens for rate, requests, tokens in columns))


def _longest_provable_ms(point: Point) -> float:
    if point.get("concurrency") is None and point.get("window_s"):
        return float(1000 * point.get("window_s") / POINT_LENGTHS_PER_WAIT)
    return math.inf


def _strain(point: Point, own: Latencies, goal: Goal) -> float:
    longest_ms = min(goal.slo_ttft_ms or math.inf, _longest_provable_ms(point))
    failed = np.isinf(own.ttft_ms)
    ttft, itl = (np.where(failed, 0, each) for each in own)
    strains = np.fmax(ttft / longest_ms, itl / (goal.slo_itl_ms or math.inf))
    return _tail(np.where(failed, math.inf, strains), goal)


def _tail(values: NDArray[np.float64], goal: Goal) -> float:
    """The least value within which the SLO's part of the requests lie."""
    needed = math.ceil(len(values) * goal.slo_percentile / 100 - 1e-9)
    return float(np.sort(np.nan_to_num(values, nan=math.inf, posinf=math.inf))[needed - 1])


def _mean(points: Sequence[Point], column: str) -> float | None:
    values = [point.get(column) for point in points]
    return None if None in values else fmean(values)
