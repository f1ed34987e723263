"""Finds the load at which a new deployment will meet the SLO, given how much deployments differ.

At the mean capacity about half of all deployments miss, however many rounds were measured. So the
plan uses a prediction bound for the next deployment, and not an interval of the mean.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from cotenant.planning.sizing.latency_curve import LatencyCurve
from cotenant.study.verdict.statistics import confidence_interval, prediction_bound

# The factor by which a mean capacity is lowered until its mean latency is within the SLO.
_STEP_DOWN = 0.999
_CONFIDENCE_PCT = 95
# The plan takes the highest load within two bounds, so each gets half of the chance of a miss.
_QUANTILE = 1 - (1 - _CONFIDENCE_PCT / 100) / 2
# One round cannot show how deployments differ, so the plan allows for one that is this much slower.
_MARGIN_PCT = 50
_SLOWER = 1 + _MARGIN_PCT / 100
# The number of steps in which loads are tried between two measured ones.
_STEPS = 32
_ROUNDING = 1e-9


class Range(NamedTuple):
    """A value with a lower and an upper bound. What the measurements do not give is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def over(cls, values: Sequence[float | None]) -> "Range":
        """Return the geometric mean of the rounds' values, with its 95% interval.

        The range is empty if any value is unknown or 0.
        """
        known = [value for value in values if value]
        if len(known) < len(values) or not known:
            return cls()
        mean = geometric_mean(known)
        interval = confidence_interval(mean, known)
        return cls(mean, *interval) if interval else cls(known[0])

    def times(self, factor: float | None) -> "Range":
        """Return the range multiplied by a factor, or an empty range if that is unknown or 0."""
        return Range(*(each and each * factor for each in self)) if factor else Range()

    def named(self, name: str) -> dict[str, float | None]:
        """Return the range as the columns `name`, `name_low` and `name_high`."""
        return dict(zip((name, f"{name}_low", f"{name}_high"), self, strict=True))


def total(ranges: Sequence[Range]) -> Range:
    """Add up ranges bound by bound, which gives a wider range than the sum's own interval."""
    ends = ([each[end] for each in ranges] for end in range(3))
    return Range(*(None if None in values else sum(filter(None, values)) for values in ends))


@dataclass(frozen=True)
class RoundCurves:
    """The latency curves of all the rounds of one configuration in one study."""

    # Each curve has at least one load.
    curves: Sequence[LatencyCurve]
    is_closed: bool

    @property
    def lowest_load(self) -> float:
        """The lowest load that lies within the measurements of every round."""
        return max(curve.load_points[0].load for curve in self.curves)

    @property
    def has_limit(self) -> bool:
        """Whether any round found a load that failed."""
        return any(curve.has_limit for curve in self.curves)

    @property
    def failed(self) -> list[LatencyCurve]:
        """The curves in which no load held."""
        return [curve for curve in self.curves if not curve.interpolated_limit]

    def capacity(self) -> Range:
        """Return the load that one replica can take. Every round must have a load that held."""
        limits = [curve.interpolated_limit for curve in self.curves]
        if not self.has_limit:
            capacity = Range(min(limits), min(limits) if len(limits) > 1 else None)
        elif len(limits) == 1:
            capacity = Range(limits[0])
        else:
            capacity = self._widened(Range.over(limits))
        if not self.is_closed:
            return capacity
        return Range(*(each and (math.floor(each + 1e-9) or None) for each in capacity))

    def _widened(self, capacity: Range) -> Range:
        """Stretch a capacity's range down to the measured passes, and end it by the first miss.

        All rounds share the error of interpolating between two loads, so their spread cannot show
        it.
        """
        proven = geometric_mean(curve.highest_pass for curve in self.curves)
        ends = [curve.load_points[-1].load for curve in self.curves]
        is_unresolved = capacity.high is None or any(each.is_coarse for each in self.curves)
        high = max(ends) if is_unresolved else min(capacity.high or 0, max(ends))
        value = self._within_limits(capacity.value or proven)
        return Range(value, min(capacity.low or proven, proven, value), high)

    def _within_limits(self, load: float) -> float:
        """Lower a mean capacity until the mean latency there is within the SLO.

        One round's steep rise can put the mean latency past the limit at the mean capacity.
        """
        least = min(curve.interpolated_limit for curve in self.curves)
        while load > least and (self.at(load, "slo_ratio").value or 0) > 1:
            load = max(least, load * _STEP_DOWN)
        return load

    def at(self, load: float, name: str) -> Range:
        """Return a metric interpolated at this load, over all rounds."""
        return Range.over([curve.at(load, name) for curve in self.curves])


class SafeLoad(NamedTuple):
    """The load that is safe for one replica, with its confidence or its margin.

    If it has neither, the load is a published result that is taken as it stands.
    """

    load: float
    confidence_pct: float | None = None
    margin_pct: float | None = None
    # The latency was too near the limit at every measured load, so no load is known to be safe.
    is_near_limit: bool = False


def safe_load(rounds: RoundCurves, is_measured: bool) -> SafeLoad:
    """Return the highest load that the rounds show to be safe. Needs a pass in every round."""
    curves = rounds.curves
    proven = min(curve.highest_pass for curve in curves)
    held = (point for curve in curves for point in curve.load_points if point.holds)
    if any(point.values["slo_ratio"] is None for point in held):
        if not is_measured:  # A summary has no latencies from which a margin could be taken.
            return SafeLoad(min(proven, rounds.capacity().low or proven))
        return SafeLoad(_usable(proven / _SLOWER, rounds), margin_pct=_MARGIN_PCT)
    return _with_margin(rounds) if len(curves) == 1 else _with_confidence(rounds, proven)


def _with_margin(rounds: RoundCurves) -> SafeLoad:
    """Plan for a slower deployment: its latencies are longer, and a rate loads it more."""
    [curve] = rounds.curves
    found = _highest(
        rounds, curve.interpolated_limit, lambda load: _SLOWER * _slo_ratio_at(curve, load) <= 1
    )
    load = (found or curve.highest_pass) / (1 if rounds.is_closed else _SLOWER)
    safe = _usable(min(load, curve.highest_pass), rounds)
    return SafeLoad(safe, margin_pct=_MARGIN_PCT, is_near_limit=not found)


def _with_confidence(rounds: RoundCurves, proven: float) -> SafeLoad:
    """Bound both the next deployment's capacity and its latency at that load."""
    highest = min(proven, rounds.capacity().low or proven)
    if rounds.has_limit and not rounds.is_closed:
        capacities = [curve.interpolated_limit for curve in rounds.curves]
        highest = min(highest, prediction_bound(capacities, _QUANTILE, upper=False))

    def is_safe(load: float) -> bool:
        ratios = [_slo_ratio_at(curve, load) for curve in rounds.curves]
        return prediction_bound(ratios, _QUANTILE, upper=True) <= 1 + _ROUNDING

    found = _highest(rounds, highest, is_safe)
    return SafeLoad(_usable(found or highest, rounds), _CONFIDENCE_PCT, is_near_limit=not found)


def _highest(rounds: RoundCurves, ceiling: float, is_safe: Callable[[float], bool]) -> float | None:
    """Return the highest safe load up to `ceiling`, or None if not even the lowest one is."""
    measured = {point.load for curve in rounds.curves for point in curve.load_points}
    ends = sorted({ceiling, *(load for load in measured if load < ceiling)})
    loads = {ceiling}
    for low, high in pairwise(ends):
        loads.update(np.linspace(low, high, _STEPS + 1).tolist())
    tried = sorted({_usable(load, rounds) for load in loads}, reverse=True)
    return next(filter(is_safe, tried), None)


def _slo_ratio_at(curve: LatencyCurve, load: float) -> float:
    """Return the latency over its limit, or the next measured load's where no line can be drawn."""
    if (ratio := curve.at(load, "slo_ratio")) is None:
        above = curve.at_or_above(load)
        ratio = above.values["slo_ratio"] if above and above.holds else None
    return 1 / _ROUNDING if ratio is None else max(ratio, _ROUNDING)


def _usable(load: float, rounds: RoundCurves) -> float:
    """Round a closed loop's load down to a whole number of requests, but not below 1."""
    return max(1, math.floor(load + _ROUNDING)) if rounds.is_closed else load
