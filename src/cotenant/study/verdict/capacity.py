"""The most that an arm delivers within an SLO, in each of its deployments.

Whether a deployment met an SLO at each load. The SLO need not be the one that it ran with.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median_low
from typing import NamedTuple

import numpy as np

from cotenant.benchmark.metrics.service_level import within_limits
from cotenant.common.text import listed
from cotenant.config.goal import Goal
from cotenant.study.verdict.arms import Arm
from cotenant.study.verdict.audit import NOT_PROVEN
from cotenant.study.verdict.facts import FIGURES, THROUGHPUTS, Point, Run
from cotenant.study.verdict.readings import Reading, Readings
from cotenant.study.verdict.wording import at_loads, causes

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


# The codes of the caveats that keep an arm from being recommended, or from being behind.
LOST_ROUNDS = "lost_rounds"
MISSED_BELOW = "missed_at_lower_load"
MET_ABOVE = "met_above_a_miss"
_LIMIT_NOT_REACHED = "limit_not_reached"


@dataclass
class Capacity:
    # By round and load, the levels that met the SLO.
    passed: dict[int, dict[float, tuple[Reading, Attainment]]] = field(default_factory=dict)
    # By round, the one of them that counts.
    best: dict[int, Reading] = field(default_factory=dict)
    # By round, why none did.
    misses: dict[int, str] = field(default_factory=dict)
    # Why, for each round that does not tell.
    doubts: list[str] = field(default_factory=list)
    # Each is a code, and a clause that can follow "For this arm,".
    caveats: list[tuple[str, str]] = field(default_factory=list)
    # By round, which of its loads met the SLO and which missed it.
    counted: dict[int, CountedLoads] = field(default_factory=dict)

    @property
    def load(self) -> float | None:
        return median_low(each.points[0].load for each in self.best.values()) if self.best else None

    @property
    def has_no_miss(self) -> bool:
        return all(each.limit == math.inf for each in self.counted.values())

    def is_unknown_at(self, load: float) -> bool:
        """Whether it might have done as well at this higher load."""
        return any(
            max(self.passed[number]) < load * (1 - 1e-3) and load < self.counted[number].limit
            for number in self.best
        )

    def missed_in_any_round(self, load: float) -> bool:
        return any(load >= each.limit or load in each.outweighed for each in self.counted.values())

    def note(self, code: str, clause: str) -> None:
        if (code, clause) not in self.caveats:
            self.caveats.append((code, clause))

    def has_caveat(self, code: str) -> bool:
        return any(own == code for own, _ in self.caveats)

    def mean(self, column: str, readings: Readings) -> float | None:
        """Average another figure at those levels, without the points where it is excluded."""
        values = [
            [point.get(column) for point in each.points if not readings.flags([point], column)]
            for each in self.best.values()
        ]
        if not any(values) or any(None in own for own in values):
            return None
        return fmean(fmean(own) for own in values if own)


def common_throughput(arms: Sequence[Arm]) -> str:
    """The soundest kind among those that the most arms have."""

    def arms_with(kind: str) -> int:
        has = (any(p.get(kind) is not None for r in arm.runs for p in r.points) for arm in arms)
        return sum(has)

    return THROUGHPUTS[0] if _all_measured(arms) else max(THROUGHPUTS, key=arms_with)


def capacities(arms: Sequence[Arm], goal: Goal, readings: Readings) -> dict[Arm, Capacity]:
    """Of the arms of one scenario."""
    figure, found = common_throughput(arms), {arm: Capacity() for arm in arms}
    ceiling = math.inf if goal.has_slo else _highest_common_load(arms, figure, readings)
    for arm in arms:
        for run in arm.runs:
            _add_round(found[arm], arm, run, figure, goal, readings, ceiling)
        if (own := found[arm]).misses:
            # It has no capacity, so only what speaks against its misses is worth a caveat.
            own.caveats = [each for each in own.caveats if each[0] == MET_ABOVE]
        _choose_levels(own, arm.is_open_loop)
        if own.best and not own.misses and (lost := arm.deployments - len(own.best)):
            why = next(iter(own.doubts), "they stored no point")
            own.note(LOST_ROUNDS, f"{lost} of {arm.deployments} rounds gave no result ({why})")
    return found


def _choose_levels(capacity: Capacity, is_open_loop: bool) -> None:
    """Choose one load for all rounds, since the best of each round would add up their luck.

    But an open loop's throughput rises with its rate, and each round may search other rates.
    """
    loads = {number: max(own) for number, own in capacity.passed.items()}
    if loads and not (is_open_loop or capacity.misses):
        if (chosen := _best_load(capacity)) is None:
            capacity.doubts.insert(
                0, "each load that met the SLO in one round missed it in another"
            )
            capacity.caveats.clear()
            return
        loads = {number: chosen for number, own in capacity.passed.items() if chosen in own}
        if len(loads) < len(capacity.passed):
            capacity.doubts.append(f"nothing usable was measured {at_loads([chosen], False)}")
        if not capacity.has_no_miss:
            capacity.caveats = [each for each in capacity.caveats if each[0] != _LIMIT_NOT_REACHED]
    for number, load in loads.items():
        capacity.best[number], judged = capacity.passed[number][load]
        if judged.caveat_code and judged.caveat and not capacity.misses:
            capacity.note(judged.caveat_code, judged.caveat)


def _best_load(capacity: Capacity) -> float | None:
    """Return the load with the most throughput among those that no round missed and most passed.

    To ask for a pass in every round would let one excluded point push the arm to a lower load.
    """
    values = defaultdict(list)
    for own in capacity.passed.values():
        for load, (reading, _) in own.items():
            if not capacity.missed_in_any_round(load):
                values[load].append(reading.value)
    needed = min(len(capacity.passed) // 2 + 1, max(map(len, values.values()), default=0))
    loads = (load for load, own in values.items() if len(own) >= needed)
    return max(loads, key=lambda load: fmean(values[load]), default=None)


def _all_measured(arms: Sequence[Arm]) -> bool:
    return all(arm.example.origin == "measured" for arm in arms)


def _highest_common_load(arms: Sequence[Arm], figure: str, readings: Readings) -> float:
    """With no SLO, more load gives more tokens, so an arm that was pushed further would win."""
    sound = (
        {
            load
            for (load, name), series in readings.of(arm).items()
            if name == figure and not all(each.barred_by for each in series.values())
        }
        for arm in arms
    )
    loads = [own for own in sound if own]
    return max(set.intersection(*loads), default=math.inf) if loads else math.inf


def _add_round(
    capacity: Capacity,
    arm: Arm,
    run: Run,
    figure: str,
    goal: Goal,
    readings: Readings,
    ceiling: float,
) -> None:
    def at(*loads: float) -> str:
        return at_loads(loads, arm.is_open_loop)

    levels = {load: own for load, own in readings.levels(run).items() if load <= ceiling}
    judged = {load: _attainment(run, points, goal, readings) for load, points in levels.items()}
    counted = count_loads({load: each.met for load, each in judged.items()})
    capacity.counted[run.round] = counted
    if counted.uncounted:
        met = f"the SLO was met {at(*counted.uncounted)}, but missed {at(counted.limit)}"
        capacity.note(MET_ABOVE, f"{met}; a pass above a miss may be luck, and does not count")
    if judged and judged[lowest := min(judged)].met is False and not _may_pass_above(judged):
        capacity.misses[run.round] = f"{at(lowest)}, {judged[lowest].reason}"
        return
    passed, doubts = _usable_passes({x: levels[x] for x in counted.passed}, figure, readings)
    doubts |= {load: each.reason for load, each in judged.items() if each.met is None}
    if not passed:
        doubt = doubts[min(doubts)] if doubts else _why_no_level(run, readings)
        if counted.limit < math.inf:
            doubt += f"; it missed the SLO {at(counted.limit)}"
            hopeful = [x for x in judged if x > counted.limit and judged[x].median_is_within]
            doubt += f", but its medians are within the limits {at(*hopeful)}" if hopeful else ""
        capacity.doubts.append(doubt)
        return
    capacity.passed[run.round] = {load: (each, judged[load]) for load, each in passed.items()}
    if counted.outweighed:
        missed = f"{at(*counted.outweighed)} ({judged[counted.outweighed[0]].reason})"
        met = f"met {at(*counted.passed)}, which count"
        capacity.note(MISSED_BELOW, f"the SLO was missed {missed}, but {met}")
    if unknown := [load for load in doubts if max(passed) < load < counted.limit]:
        what = "nothing is known" if len(arm.runs) == 1 else "a round gave no result"
        capacity.note("unknown_at_higher_load", f"{what} {at(*unknown)}: {doubts[min(unknown)]}")
    elif goal.has_slo and counted.limit == math.inf:
        clause = "the SLO was met at the highest load tried, so the capacity may be higher"
        capacity.note(_LIMIT_NOT_REACHED, clause)


def _usable_passes(
    levels: Mapping[float, Sequence[Point]], figure: str, readings: Readings
) -> tuple[dict[float, Reading], dict[float, str]]:
    """Return the throughput at each load where it can be used, and why it cannot at the others."""
    usable, doubts = {}, {}
    for load, points in levels.items():
        if (reading := readings.read(points, figure)) is None:
            doubts[load] = f"it has no {FIGURES[figure].label}"
        elif reading.barred_by:
            doubts[load] = f"its throughput is excluded because {causes(reading.barred_by)}"
        else:
            usable[load] = reading
    return usable, doubts


def _why_no_level(run: Run, readings: Readings) -> str:
    if readings.levels(run):
        return "it has no point at a load that the others share"
    return f"it is excluded because {causes([NOT_PROVEN])}"


def _attainment(run: Run, points: Sequence[Point], goal: Goal, readings: Readings) -> Attainment:
    if not goal.has_slo:
        return Attainment(True, "")
    judged = attainment(points, goal, readings)
    planned = (run.settings.get("trials") or 1) * (run.settings.get("gpus") or 1)
    if judged.met and run.origin == "measured" and len(points) < planned:
        return Attainment(None, f"only {len(points)} of its {planned} points there were measured")
    return judged


def _may_pass_above(judged: Mapping[float, Attainment]) -> bool:
    """Return whether higher loads outweigh a miss at the lowest, or would by their medians."""
    met = {load: each.median_is_within or each.met for load, each in judged.items()}
    return bool(count_loads(met).passed)
