"""The most that an arm delivers within an SLO, in each of its deployments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median_low

from cotenant.analysis.decision.arms import Arm
from cotenant.analysis.decision.facts import Run
from cotenant.analysis.decision.figures import THROUGHPUTS
from cotenant.analysis.decision.readings import Reading, Readings
from cotenant.analysis.decision.slo import Attainment, attainment
from cotenant.spec.goal import Goal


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
    caveats: set[str] = field(default_factory=set)
    # For each round with a pass: the highest load that passed, and the lowest that missed.
    brackets: list[tuple[float, float]] = field(default_factory=list)

    @property
    def load(self) -> float | None:
        return median_low(each.points[0].load for each in self.best.values()) if self.best else None

    @property
    def has_no_miss(self) -> bool:
        return all(missed == math.inf for _, missed in self.brackets)

    def is_unknown_at(self, load: float) -> bool:
        """Whether it might have done as well at this higher load."""
        return any(passed < load * (1 - 1e-3) and load < missed for passed, missed in self.brackets)

    def mean(self, column: str) -> float | None:
        """Of another figure at those levels."""
        values = [[point.get(column) for point in each.points] for each in self.best.values()]
        if not values or any(None in own for own in values):
            return None
        return fmean(map(fmean, values))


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
            _add_round(found[arm], run, figure, goal, readings, ceiling)
        _choose_levels(own := found[arm], arm.is_open_loop)
        if own.best and (lost := arm.deployments - len(own.best) - len(own.misses)):
            why = next(iter(own.doubts), "they stored no point")
            own.caveats.add(f"{lost} of its {arm.deployments} rounds gave no figure ({why})")
    return found


def _choose_levels(capacity: Capacity, is_open_loop: bool) -> None:
    """One load for all rounds: the best of each round would add up their luck.

    But an open loop's throughput rises with its rate, and each round may search other rates.
    """
    rounds = list(capacity.passed.values())
    common = (
        [] if is_open_loop or not rounds else [x for x in rounds[0] if all(x in r for r in rounds)]
    )
    chosen = max(common, key=lambda load: sum(own[load][0].value for own in rounds), default=None)
    for number, own in capacity.passed.items():
        capacity.best[number], judged = own[chosen or max(own)]
        capacity.caveats.update(filter(None, [judged.caveat]))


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
    capacity: Capacity, run: Run, figure: str, goal: Goal, readings: Readings, ceiling: float
) -> None:
    passed: dict[float, tuple[Reading, Attainment]] = {}
    missed, doubt = math.inf, "its mode was not proven"
    levels = {load: own for load, own in readings.levels(run).items() if load <= ceiling}
    for load, points in levels.items():
        judged = attainment(points, goal, readings) if goal.has_slo else Attainment(True, "")
        reading = readings.read(points, figure)
        if judged.met is False:
            if load == min(levels):
                capacity.misses[run.round] = f"at load {load:g}, {judged.reason}"
                return
            missed = load
            break  # A pass above a miss may be luck.
        if judged.met is None:
            doubt = judged.reason
        elif reading is None:
            doubt = f"it has no {figure}"
        elif reading.barred_by:
            doubt = f"its throughput is barred by {', '.join(sorted(reading.barred_by))}"
        else:
            passed[load] = reading, judged
    if not passed:
        capacity.doubts.append(doubt)
        return
    capacity.passed[run.round], highest = passed, max(passed)
    capacity.brackets.append((highest, missed))
    if any(highest < load < missed for load in levels):
        capacity.caveats.add(f"its higher loads prove nothing, as {doubt}")
    elif goal.has_slo and missed == math.inf:
        capacity.caveats.add("it met the SLO at the highest load tried, and may take more")
