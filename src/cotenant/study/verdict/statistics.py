"""Student's t on logarithms, since noise and effects are both proportional; and Holm's method."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtr, stdtrit

ALPHA = 0.05
# Less than this is rounding, not noise.
_LEAST_SPREAD = 1e-12
# An open loop that keeps up can repeat exactly, and a later change must still be found.
_LEAST_NOISE = 1e-3


class LogMean(NamedTuple):
    """The logarithm of a ratio, as estimated."""

    mean: float
    standard_error: float
    degrees_of_freedom: int

    @property
    def reach(self) -> float:
        """The factor by which its 95% interval extends to either side."""
        width = float(stdtrit(self.degrees_of_freedom, 1 - ALPHA / 2)) * self.standard_error
        return math.exp(min(width, 700))

    def p_above(self, bound: float = 0) -> float:
        """One-sided: small if the truth is above the bound."""
        return float(stdtr(self.degrees_of_freedom, (bound - self.mean) / self.standard_error))

    def p_below(self, bound: float = 0) -> float:
        return float(stdtr(self.degrees_of_freedom, (self.mean - bound) / self.standard_error))

    def p_different(self) -> float:
        return min(1.0, 2 * min(self.p_above(), self.p_below()))

    def p_equivalent(self, margin_pct: float) -> float:
        """Two one-sided tests: small if the truth is within the margin, either way."""
        bound = math.log1p(margin_pct / 100)
        return max(self.p_above(-bound), self.p_below(bound))


def log_mean(values: Sequence[float]) -> LogMean | None:
    """None unless the values show their noise: two or more, all above 0 and not all the same."""
    if len(values) < 2 or min(values) <= 0:
        return None
    logs = [math.log(value) for value in values]
    if (spread := stdev(logs)) < _LEAST_SPREAD:
        return None
    return LogMean(fmean(logs), spread / math.sqrt(len(logs)), len(logs) - 1)


def log_change(earlier: Sequence[float], later: Sequence[float]) -> LogMean | None:
    """Between two groups with the same noise, of which the later may have one member."""
    groups = [[math.log(value) for value in group] for group in (earlier, later)]
    if len(earlier) < 2:
        return None
    means, freedom = [fmean(group) for group in groups], len(earlier) + len(later) - 2
    squares = sum((x - mean) ** 2 for group, mean in zip(groups, means, strict=True) for x in group)
    spread = max(math.sqrt(squares / freedom), _LEAST_NOISE)
    error = spread * math.sqrt(1 / len(earlier) + 1 / len(later))
    return LogMean(means[1] - means[0], error, freedom)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted, so that all the tests together err with no more than the chosen chance."""
    adjusted, floor = [1.0] * len(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = adjusted[index] = min(1.0, max(floor, (len(p_values) - place) * p_values[index]))
    return adjusted
