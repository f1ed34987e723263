"""A figure of an arm at one load: in each deployment, and over all of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np

from cotenant.study.verdict.arms import Arm
from cotenant.study.verdict.audit import NOT_PROVEN, REQUESTS_FOR_A_P99, Audit
from cotenant.study.verdict.facts import FIGURES, PERCENTILES, Point, Run
from cotenant.study.verdict.statistics import log_mean
from cotenant.study.verdict.wording import causes


@dataclass(frozen=True)
class Reading:
    """Trials and GPUs of one deployment are not independent, so together they give one value."""

    figure: str
    points: Sequence[Point]
    # The flags that keep it from being ranked.
    barred_by: frozenset[str]

    @cached_property
    def value(self) -> float:
        return combined(self.figure, self.points)


# By round.
Series = Mapping[int, Reading]


class Readings:
    """Of the points whose mode was proven, or that were imported."""

    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self._known: dict[Arm, dict[tuple[float, str], Series]] = {}

    def levels(self, run: Run) -> dict[float, list[Point]]:
        """In rising order of load."""
        levels = defaultdict(list)
        for point in run.points:
            if NOT_PROVEN not in self.flags([point]):
                levels[point.load].append(point)
        return dict(sorted(levels.items()))

    def flags(self, points: Iterable[Point], barring: str | None = None) -> set[str]:
        found = (flag for point in points for flag in self.audit[point.point_id])
        return {each.flag for each in found if barring is None or barring in each.bars}

    def why_excluded(self, points: Iterable[Point], figure: str) -> str | None:
        """Say why a metric of these points is excluded, as a clause to follow "because"."""
        flags = self.flags(points, figure)
        return causes(flags) if flags else None

    def read(self, points: Sequence[Point], figure: str) -> Reading | None:
        """From the points that no flag bars, or if there is none, from the others."""
        known = [point for point in points if point.get(figure) is not None]
        sound = [point for point in known if not self.flags([point], figure) - {"few_requests"}]
        if not (used := sound or known):
            return None
        barred_by = self.flags(used, figure)
        pooled = sum(point.get("requests") or 0 for point in used if point.latencies)
        if pooled >= REQUESTS_FOR_A_P99:
            barred_by.discard("few_requests")
        return Reading(figure, used, frozenset(barred_by))

    def of(self, arm: Arm) -> Mapping[tuple[float, str], Series]:
        """By load and figure."""
        if arm not in self._known:
            found: dict[tuple[float, str], dict[int, Reading]] = defaultdict(dict)
            for run in arm.runs:
                for load, points in self.levels(run).items():
                    for figure in FIGURES:
                        if reading := self.read(points, figure):
                            found[load, figure][run.round] = reading
            self._known[arm] = dict(sorted(found.items(), key=lambda item: item[0][0]))
        return self._known[arm]


def combined(figure: str, points: Sequence[Point]) -> float:
    """A mean, but never of percentiles: those are pooled, or else the worst is taken."""
    if figure not in PERCENTILES:
        return fmean(point.get(figure) for point in points)
    if len(points) == 1 or not all(point.latencies for point in points):
        return float(max(point.get(figure) for point in points))
    records, rank = PERCENTILES[figure]
    pooled = np.concatenate([getattr(own, records) for p in points for own in p.latencies.values()])
    return float(np.percentile(pooled[np.isfinite(pooled)], rank))


def overall(readings: Sequence[Reading]) -> float:
    figure, points = readings[0].figure, [point for each in readings for point in each.points]
    if figure not in PERCENTILES:
        return fmean(each.value for each in readings)
    if all(point.latencies for point in points):
        return combined(figure, points)
    return median(each.value for each in readings)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None
    rounds: int
    barred_by: list[str]


def estimate(series: Series) -> Estimate:
    used = [each for each in series.values() if not each.barred_by] or list(series.values())
    value, spread = overall(used), log_mean([each.value for each in used])
    return Estimate(
        value=value,
        low=value / spread.reach if spread else None,
        high=value * spread.reach if spread else None,
        rounds=len(used),
        barred_by=sorted({flag for each in used for flag in each.barred_by}),
    )


def estimate_rows(arms: Sequence[Arm], readings: Readings) -> list[dict[str, Any]]:
    return [
        arm.labels | {"load": load, "figure": figure} | vars(estimate(series))
        for arm in arms
        for (load, figure), series in readings.of(arm).items()
    ]
