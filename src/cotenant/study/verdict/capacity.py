"""Finds the most throughput that each arm delivers within an SLO, in each of its rounds.

Only measured loads count here. Sizing also interpolates between them, in `latency_curve`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median_low

from cotenant.config.params import Goal
from cotenant.study.verdict.arms import Arm
from cotenant.study.verdict.audit import NOT_PROVEN
from cotenant.study.verdict.facts import FIGURES, THROUGHPUTS, PointFacts, RunFacts
from cotenant.study.verdict.readings import Reading, Readings
from cotenant.study.verdict.slo import (
    Attainment,
    CountedLoads,
    SloReason,
    attainment,
    count_loads,
)
from cotenant.study.verdict.wording import Reason, ReasonCode, at_loads, causes


class NoCapacity(ReasonCode):
    """Why a load or a round gives no throughput that can be ranked."""

    MISSED = "{at}, {why}"
    FEWER_TENANTS_MISSED = "{tenants} tenants already missed it"
    NO_THROUGHPUT = "it has no {label}"
    THROUGHPUT_EXCLUDED = "its throughput is excluded because {causes}"
    NOT_VERIFIED = "it is excluded because {causes}"
    NO_SHARED_LOAD = "it has no point at a load that the others share"
    NO_POINTS = "they stored no point"
    NOTHING_USABLE = "nothing usable was measured {at}"
    ROUNDS_CONTRADICT = "each load that met the SLO in one round missed it in another"
    ALSO_MISSED = "{why}; it missed the SLO {at}"
    BUT_MEDIANS_PASS = "{why}, but its medians are within the limits {at}"


class CapacityCaveat(ReasonCode):
    """What weakens an arm's capacity, as a clause that can follow "For this arm,".

    A name in lower case is the caveat's stored code.
    """

    LOST_ROUNDS = "{lost} of {rounds} rounds gave no result ({why})"
    MISSED_AT_LOWER_LOAD = "the SLO was missed {missed} ({why}), but met {met}, which count"
    MET_ABOVE_A_MISS = (
        "the SLO was met {met}, but missed {missed}; a pass above a miss may be luck, and does "
        "not count"
    )
    UNKNOWN_AT_HIGHER_LOAD = "{what} {at}: {why}"
    LIMIT_NOT_REACHED = "the SLO was met at the highest load tried, so the capacity may be higher"


@dataclass
class Capacity:
    """What an arm's rounds show of its throughput within an SLO."""

    # By round and load, the throughput and verdict of each load that met the SLO and counts.
    passed: dict[int, dict[float, tuple[Reading, Attainment]]] = field(default_factory=dict)
    # By round, the throughput at the load that is ranked.
    best: dict[int, Reading] = field(default_factory=dict)
    # By round, why it missed the SLO outright.
    misses: dict[int, Reason] = field(default_factory=dict)
    # The reason for each round that shows neither a capacity nor a miss.
    unknowns: list[Reason] = field(default_factory=list)
    caveats: list[Reason] = field(default_factory=list)
    # By round, which of its loads met the SLO and which missed it.
    counted: dict[int, CountedLoads] = field(default_factory=dict)

    @property
    def ranked_load(self) -> float | None:
        """The load at which the arm is ranked, as the median over its rounds.

        In a closed loop it is the passing load with the most throughput, which may be below the
        highest passing load that the view `capacities` gives.
        """
        return (
            median_low(reading.points[0].load for reading in self.best.values())
            if self.best
            else None
        )

    @property
    def has_no_miss(self) -> bool:
        return all(each.limit == math.inf for each in self.counted.values())

    def is_unknown_at(self, load: float) -> bool:
        """Tell whether this load is above a round's passes and below its first miss."""
        return any(
            max(self.passed[number]) < load * (1 - 1e-3) and load < self.counted[number].limit
            for number in self.best
        )

    def missed_in_any_round(self, load: float) -> bool:
        return any(load >= each.limit or load in each.outweighed for each in self.counted.values())

    def add_caveat(self, caveat: Reason) -> None:
        """Add a caveat, unless one with the same words is already there."""
        if str(caveat) not in map(str, self.caveats):
            self.caveats.append(caveat)

    def has_caveat(self, code: ReasonCode) -> bool:
        return any(caveat.code is code for caveat in self.caveats)

    def mean(self, column: str, readings: Readings) -> float | None:
        """Return the mean of another metric at the ranked load, leaving out excluded points."""
        values = [
            [point.get(column) for point in reading.points if not readings.flags([point], column)]
            for reading in self.best.values()
        ]
        if not any(values) or any(None in round_values for round_values in values):
            return None
        return fmean(fmean(round_values) for round_values in values if round_values)


def common_throughput(arms: Sequence[Arm]) -> str:
    """Return the most reliable kind of throughput among the kinds that the most arms have."""

    def arms_with(kind: str) -> int:
        has = (any(p.get(kind) is not None for r in arm.runs for p in r.points) for arm in arms)
        return sum(has)

    return THROUGHPUTS[0] if _all_measured(arms) else max(THROUGHPUTS, key=arms_with)


def capacities(arms: Sequence[Arm], goal: Goal, readings: Readings) -> dict[Arm, Capacity]:
    """Return the capacity of each arm of one scenario."""
    figure, by_arm = common_throughput(arms), {arm: Capacity() for arm in arms}
    ceiling = math.inf if goal.has_slo else _highest_common_load(arms, figure, readings)
    for arm in arms:
        for run in arm.runs:
            _add_round(by_arm[arm], arm, run, figure, goal, readings, ceiling)
        if (capacity := by_arm[arm]).misses:
            # It has no capacity, so the only useful caveat is a pass that contradicts a miss.
            capacity.caveats = [
                caveat
                for caveat in capacity.caveats
                if caveat.code is CapacityCaveat.MET_ABOVE_A_MISS
            ]
        _choose_levels(capacity, arm.is_open_loop)
        if capacity.best and not capacity.misses and (lost := arm.deployments - len(capacity.best)):
            why = next(iter(capacity.unknowns), NoCapacity.NO_POINTS.of())
            capacity.add_caveat(
                CapacityCaveat.LOST_ROUNDS.of(lost=lost, rounds=arm.deployments, why=why)
            )
    return by_arm


def _choose_levels(capacity: Capacity, is_open_loop: bool) -> None:
    """Choose the load at which each round is ranked, and fill in `capacity.best`.

    A closed loop gets one load for all rounds, since each round's best would add up their luck. An
    open loop gets each round's highest pass, since its throughput rises with its rate and each
    round may search other rates.
    """
    loads = {number: max(passes) for number, passes in capacity.passed.items()}
    if loads and not (is_open_loop or capacity.misses):
        if (chosen := _best_load(capacity)) is None:
            capacity.unknowns.insert(0, NoCapacity.ROUNDS_CONTRADICT.of())
            capacity.caveats.clear()
            return
        loads = {number: chosen for number, passes in capacity.passed.items() if chosen in passes}
        if len(loads) < len(capacity.passed):
            capacity.unknowns.append(NoCapacity.NOTHING_USABLE.of(at=at_loads([chosen], False)))
        if not capacity.has_no_miss:
            capacity.caveats = [
                caveat
                for caveat in capacity.caveats
                if caveat.code is not CapacityCaveat.LIMIT_NOT_REACHED
            ]
    for number, load in loads.items():
        capacity.best[number], judged = capacity.passed[number][load]
        if judged.caveat and not capacity.misses:
            capacity.add_caveat(judged.caveat)


def _best_load(capacity: Capacity) -> float | None:
    """Return the load with the most throughput among those that no round missed and most passed.

    To ask for a pass in every round would let one excluded point push the arm to a lower load.
    """
    values = defaultdict(list)
    for samples in capacity.passed.values():
        for load, (reading, _) in samples.items():
            if not capacity.missed_in_any_round(load):
                values[load].append(reading.value)
    needed = min(len(capacity.passed) // 2 + 1, max(map(len, values.values()), default=0))
    loads = (load for load, samples in values.items() if len(samples) >= needed)
    return max(loads, key=lambda load: fmean(values[load]), default=None)


def _all_measured(arms: Sequence[Arm]) -> bool:
    return all(arm.example.origin == "measured" for arm in arms)


def _highest_common_load(arms: Sequence[Arm], figure: str, readings: Readings) -> float:
    """Return the highest load at which all arms have a usable throughput, or infinity if none.

    With no SLO, more load gives more tokens, so an arm that was pushed further would win unfairly.
    """
    usable = (
        {
            load
            for (load, name), series in readings.of(arm).items()
            if name == figure and not all(reading.barred_by for reading in series.values())
        }
        for arm in arms
    )
    loads = [arm_loads for arm_loads in usable if arm_loads]
    return max(set.intersection(*loads), default=math.inf) if loads else math.inf


def _add_round(
    capacity: Capacity,
    arm: Arm,
    run: RunFacts,
    figure: str,
    goal: Goal,
    readings: Readings,
    ceiling: float,
) -> None:
    """Judge one run at each load up to `ceiling`, and add the result to `capacity`."""

    def at(*loads: float) -> str:
        return at_loads(loads, arm.is_open_loop)

    levels = {load: points for load, points in readings.levels(run).items() if load <= ceiling}
    judged = {load: _attainment(run, points, goal, readings) for load, points in levels.items()}
    counted = count_loads({load: each.met for load, each in judged.items()})
    capacity.counted[run.round] = counted
    if counted.uncounted:
        met, missed = at(*counted.uncounted), at(counted.limit)
        capacity.add_caveat(CapacityCaveat.MET_ABOVE_A_MISS.of(met=met, missed=missed))
    if judged and judged[lowest := min(judged)].met is False and not _may_pass_above(judged):
        capacity.misses[run.round] = NoCapacity.MISSED.of(at=at(lowest), why=judged[lowest].reason)
        return
    passed, unusable = _usable_passes({x: levels[x] for x in counted.passed}, figure, readings)
    unusable |= {load: each.reason for load, each in judged.items() if each.met is None}
    if not passed:
        why = unusable[min(unusable)] if unusable else _why_no_level(run, readings)
        if counted.limit < math.inf:
            why = NoCapacity.ALSO_MISSED.of(why=why, at=at(counted.limit))
            median_passes = [x for x in judged if x > counted.limit and judged[x].median_is_within]
            if median_passes:
                why = NoCapacity.BUT_MEDIANS_PASS.of(why=why, at=at(*median_passes))
        capacity.unknowns.append(why)
        return
    capacity.passed[run.round] = {load: (each, judged[load]) for load, each in passed.items()}
    if counted.outweighed:
        missed, met = at(*counted.outweighed), at(*counted.passed)
        why = judged[counted.outweighed[0]].reason
        capacity.add_caveat(CapacityCaveat.MISSED_AT_LOWER_LOAD.of(missed=missed, why=why, met=met))
    if unknown := [load for load in unusable if max(passed) < load < counted.limit]:
        what = "nothing is known" if len(arm.runs) == 1 else "a round gave no result"
        capacity.add_caveat(
            CapacityCaveat.UNKNOWN_AT_HIGHER_LOAD.of(
                what=what, at=at(*unknown), why=unusable[min(unknown)]
            )
        )
    elif goal.has_slo and counted.limit == math.inf:
        capacity.add_caveat(CapacityCaveat.LIMIT_NOT_REACHED.of())


def _usable_passes(
    levels: Mapping[float, Sequence[PointFacts]], figure: str, readings: Readings
) -> tuple[dict[float, Reading], dict[float, Reason]]:
    """Return the throughput at each load where it can be used, and why it cannot at the others."""
    usable, unusable = {}, {}
    for load, points in levels.items():
        if (reading := readings.read(points, figure)) is None:
            unusable[load] = NoCapacity.NO_THROUGHPUT.of(label=FIGURES[figure].label)
        elif reading.barred_by:
            unusable[load] = NoCapacity.THROUGHPUT_EXCLUDED.of(causes=causes(reading.barred_by))
        else:
            usable[load] = reading
    return usable, unusable


def _why_no_level(run: RunFacts, readings: Readings) -> Reason:
    if readings.levels(run):
        return NoCapacity.NO_SHARED_LOAD.of()
    return NoCapacity.NOT_VERIFIED.of(causes=causes([NOT_PROVEN]))


def _attainment(
    run: RunFacts, points: Sequence[PointFacts], goal: Goal, readings: Readings
) -> Attainment:
    """Judge one load of a run. A pass is not accepted if a planned trial or GPU is missing."""
    if not goal.has_slo:
        return Attainment(True, SloReason.NO_SLO.of())
    judged = attainment(points, goal, readings)
    planned = (run.settings.get("trials") or 1) * (run.settings.get("gpus") or 1)
    if judged.met and run.origin == "measured" and len(points) < planned:
        return Attainment(None, SloReason.POINTS_MISSING.of(measured=len(points), planned=planned))
    return judged


def _may_pass_above(judged: Mapping[float, Attainment]) -> bool:
    """Return whether higher loads outweigh a miss at the lowest, or would by their medians."""
    met = {load: each.median_is_within or each.met for load, each in judged.items()}
    return bool(count_loads(met).passed)
