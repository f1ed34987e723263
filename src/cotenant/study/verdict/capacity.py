"""The most that an arm delivers within an SLO, in each of its deployments.

Whether a deployment met an SLO at each load. The SLO need not be the one that it ran with.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median_low

from cotenant.config.goal import Goal
from cotenant.study.verdict.arms import Arm
from cotenant.study.verdict.audit import NOT_PROVEN
from cotenant.study.verdict.facts import FIGURES, THROUGHPUTS, Point, Run
from cotenant.study.verdict.readings import Reading, Readings
from cotenant.study.verdict.slo import (
    Attainment,
    CountedLoads,
    attainment,
    count_loads,
)
from cotenant.study.verdict.wording import at_loads, causes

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
