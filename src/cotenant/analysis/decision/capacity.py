"""The most that an arm delivers within an SLO, in each of its deployments."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from cotenant.analysis.decision.arms import Arm
from cotenant.analysis.decision.facts import Run
from cotenant.analysis.decision.figures import THROUGHPUTS
from cotenant.analysis.decision.readings import Reading, Readings
from cotenant.analysis.decision.slo import Attainment, attainment
from cotenant.spec.goal import Goal


@dataclass
class Capacity:
    # By round, the best level that met the SLO.
    best: dict[int, Reading] = field(default_factory=dict)
    # Why, for each round in which none did.
    misses: list[str] = field(default_factory=list)
    # Why, for each round that does not tell.
    doubts: list[str] = field(default_factory=list)
    caveats: set[str] = field(default_factory=set)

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
    ceiling = None if goal.has_slo else _highest_common_load(arms, readings)
    for arm in arms:
        for run in arm.runs:
            _add_round(found[arm], run, figure, goal, readings, ceiling)
    return found


def _all_measured(arms: Sequence[Arm]) -> bool:
    return all(arm.example.origin == "measured" for arm in arms)


def _highest_common_load(arms: Sequence[Arm], readings: Readings) -> float | None:
    """With no SLO, more load gives more tokens, so an arm that was pushed further would win."""
    loads = [{load for run in arm.runs for load in readings.levels(run)} for arm in arms]
    return max(set.intersection(*filter(None, loads)), default=None) if any(loads) else None


def _add_round(
    capacity: Capacity, run: Run, figure: str, goal: Goal, readings: Readings, ceiling: float | None
) -> None:
    passed: list[tuple[Reading, Attainment]] = []
    miss, doubt = None, "its mode was not proven"
    levels = readings.levels(run)
    for load, points in levels.items():
        if ceiling is not None and load > ceiling:
            break
        judged = attainment(points, goal, readings) if goal.has_slo else Attainment(True, "")
        reading = readings.read(points, figure)
        if judged.met is False:
            # A pass above a miss may be luck.
            miss = f"at load {load:g}, {judged.reason}" if load == min(levels) else None
            doubt += f"; it missed the SLO at load {load:g}"
            break
        if judged.met is None:
            doubt = judged.reason
        elif reading is None:
            doubt = f"it has no {figure}"
        elif reading.barred_by:
            doubt = f"its throughput is barred by {', '.join(sorted(reading.barred_by))}"
        else:
            passed.append((reading, judged))
    if passed:
        best, judged = max(passed, key=lambda each: each[0].value)
        capacity.best[run.round] = best
        capacity.caveats.update(filter(None, [judged.caveat]))
        if goal.has_slo and best.points[0].load == max(levels):
            capacity.caveats.add("it met the SLO at the highest load tried, and may take more")
    elif miss:
        capacity.misses.append(miss)
    else:
        capacity.doubts.append(doubt)
