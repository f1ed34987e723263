"""The load at which a new deployment will meet the SLO, given how much deployments differ.

At the mean capacity about half of all deployments miss, however many rounds were measured. So the
plan uses a prediction bound for the next deployment, and not an interval of the mean.

What a way's deployments show together, with 95% intervals over them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from cotenant.planning.sizing.latency_curve import LatencyCurve
from cotenant.study.verdict.statistics import log_mean

_STEP_DOWN = 0.999


class Range(NamedTuple):
    """An end is None where the measurements do not bound it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def over(cls, values: Sequence[float | None]) -> "Range":
        known = [value for value in values if value]
        if len(known) < len(values) or not known:
            return cls()
        if (spread := log_mean(known)) is None:
            return cls(known[0])
        value = geometric_mean(known)
        return cls(value, value / spread.reach, value * spread.reach)

    def times(self, factor: float | None) -> "Range":
        return Range(*(each and each * factor for each in self)) if factor else Range()

    def named(self, name: str) -> dict[str, float | None]:
        return dict(zip((name, f"{name}_low", f"{name}_high"), self, strict=True))


def total(ranges: Sequence[Range]) -> Range:
    """End by end, which is wider than the sum's own interval."""
    ends = ([each[end] for each in ranges] for end in range(3))
    return Range(*(None if None in own else sum(filter(None, own)) for own in ends))


@dataclass(frozen=True)
class Rounds:
    # Each has a rung.
    ladders: Sequence[LatencyCurve]
    is_closed: bool

    @property
    def lowest_load(self) -> float:
        """That every round has measured."""
        return max(ladder.rungs[0].load for ladder in self.ladders)

    @property
    def has_limit(self) -> bool:
        return any(ladder.has_limit for ladder in self.ladders)

    @property
    def failed(self) -> list[LatencyCurve]:
        """Those in which no load held."""
        return [ladder for ladder in self.ladders if not ladder.capacity]

    def capacity(self) -> Range:
        """The load that one replica can take. Needs a load that held in every round."""
        own = [ladder.capacity for ladder in self.ladders]
        if not self.has_limit:
            found = Range(min(own), min(own) if len(own) > 1 else None)
        elif len(own) == 1:
            found = Range(own[0])
        else:
            found = self._widened(Range.over(own))
        if not self.is_closed:
            return found
        return Range(*(each and (math.floor(each + 1e-9) or None) for each in found))

    def _widened(self, found: Range) -> Range:
        """Rounds share the error of a line between two loads, so their spread cannot show it."""
        proven = geometric_mean(ladder.proven for ladder in self.ladders)
        ends = [ladder.rungs[-1].load for ladder in self.ladders]
        is_unresolved = found.high is None or any(each.is_coarse for each in self.ladders)
        high = max(ends) if is_unresolved else min(found.high or 0, max(ends))
        value = self._within_limits(found.value or proven)
        return Range(value, min(found.low or proven, proven, value), high)

    def _within_limits(self, load: float) -> float:
        """One round's steep rise can put the mean latency past the limit at the mean capacity."""
        least = min(ladder.capacity for ladder in self.ladders)
        while load > least and (self.at(load, "strain").value or 0) > 1:
            load = max(least, load * _STEP_DOWN)
        return load

    def at(self, load: float, name: str) -> Range:
        return Range.over([ladder.at(load, name) for ladder in self.ladders])


CONFIDENCE_PCT = 95
# The plan takes the highest load within two bounds, so each gets half of the chance of a miss.
_QUANTILE = 1 - (1 - CONFIDENCE_PCT / 100) / 2
# One round cannot show how deployments differ, so the plan allows for one that is this much slower.
MARGIN_PCT = 50
_SLOWER = 1 + MARGIN_PCT / 100
# The loads that are tried between two measured ones.
_STEPS = 32
_ROUNDING = 1e-9


class SafeLoad(NamedTuple):
    """A load for one replica. With neither a confidence nor a margin, it is taken as published."""

    load: float
    confidence_pct: float | None = None
    margin_pct: float | None = None
    # The latency was too near the limit at every measured load, so no load is known to be safe.
    is_narrow: bool = False


def safe_load(rounds: Rounds, is_measured: bool) -> SafeLoad:
    """Return the highest load that the rounds show to be safe. Needs a pass in every round."""
    ladders = rounds.ladders
    proven = min(ladder.proven for ladder in ladders)
    held = (rung for ladder in ladders for rung in ladder.rungs if rung.holds)
    if any(rung.values["strain"] is None for rung in held):
        if not is_measured:  # A summary has no latencies from which a margin could be taken.
            return SafeLoad(min(proven, rounds.capacity().low or proven))
        return SafeLoad(_usable(proven / _SLOWER, rounds), margin_pct=MARGIN_PCT)
    return _with_margin(rounds) if len(ladders) == 1 else _with_confidence(rounds, proven)


def _with_margin(rounds: Rounds) -> SafeLoad:
    """Plan for a slower deployment: its latencies are longer, and a rate loads it more."""
    [ladder] = rounds.ladders
    found = _highest(rounds, ladder.capacity, lambda load: _SLOWER * _strain(ladder, load) <= 1)
    load = (found or ladder.proven) / (1 if rounds.is_closed else _SLOWER)
    safe = _usable(min(load, ladder.proven), rounds)
    return SafeLoad(safe, margin_pct=MARGIN_PCT, is_narrow=not found)


def _with_confidence(rounds: Rounds, proven: float) -> SafeLoad:
    """Bound both the next deployment's capacity and its latency at that load."""
    highest = min(proven, rounds.capacity().low or proven)
    if rounds.has_limit and not rounds.is_closed:
        capacities = [ladder.capacity for ladder in rounds.ladders]
        highest = min(highest, geometric_mean(capacities) / _prediction_factor(capacities))

    def is_safe(load: float) -> bool:
        strains = [_strain(ladder, load) for ladder in rounds.ladders]
        return geometric_mean(strains) * _prediction_factor(strains) <= 1 + _ROUNDING

    found = _highest(rounds, highest, is_safe)
    return SafeLoad(_usable(found or highest, rounds), CONFIDENCE_PCT, is_narrow=not found)


def _prediction_factor(values: Sequence[float]) -> float:
    """Return the factor from the values' geometric mean to a one-sided bound for the next one."""
    if (spread := log_mean(values)) is None:
        return 1
    quantile = float(stdtrit(spread.degrees_of_freedom, _QUANTILE))
    return math.exp(min(quantile * spread.standard_error * math.sqrt(len(values) + 1), 20))


def _highest(rounds: Rounds, ceiling: float, is_safe: Callable[[float], bool]) -> float | None:
    """Return the highest safe load up to `ceiling`, or None if not even the lowest one is."""
    measured = {rung.load for ladder in rounds.ladders for rung in ladder.rungs}
    ends = sorted({ceiling, *(load for load in measured if load < ceiling)})
    loads = {ceiling}
    for low, high in pairwise(ends):
        loads.update(np.linspace(low, high, _STEPS + 1).tolist())
    tried = sorted({_usable(load, rounds) for load in loads}, reverse=True)
    return next(filter(is_safe, tried), None)


def _strain(ladder: LatencyCurve, load: float) -> float:
    """Return the latency as a part of its limit. Where no line can be drawn, the next load's."""
    if (strain := ladder.at(load, "strain")) is None:
        above = ladder.at_or_above(load)
        strain = above.values["strain"] if above and above.holds else None
    return 1 / _ROUNDING if strain is None else max(strain, _ROUNDING)


def _usable(load: float, rounds: Rounds) -> float:
    return max(1, math.floor(load + _ROUNDING)) if rounds.is_closed else load
