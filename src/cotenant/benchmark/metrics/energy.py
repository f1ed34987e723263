"""Computes the energy that a physical GPU used in a window, from its telemetry."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

# If samples cover less of a window than this, they are not taken as representative of it.
MIN_COVERAGE_PCT = 80
# Power between two readings further apart than this is unknown. A counter has no such gaps.
_MAX_POWER_GAP_S = 2.5
# A counter step that crosses a window's edge is split in proportion to time, which is accurate only
# if the step is short.
_MAX_EDGE_STEP_S = 2.5

Method = Literal["counter", "power_samples"]


class PowerSample(NamedTuple):
    """One reading of a GPU's cumulative energy counter and of its power. Either may be missing."""

    time_s: float
    energy_j: float | None
    power_w: float | None


class Energy(NamedTuple):
    """A window's energy. `energy_j` counts only the part of the window that samples cover."""

    energy_j: float
    energy_method: Method
    energy_coverage_pct: float
    power_mean_w: float


def window_energy(samples: Sequence[PowerSample], start_s: float, end_s: float) -> Energy | None:
    """Return the energy used between two Unix times, or None if no sample covers any of it.

    The GPU's energy counter is used if it covers enough of the window. Otherwise the counter or the
    integrated power is used, whichever covers more.
    """
    ordered = sorted(samples, key=lambda sample: sample.time_s)
    counter = _integrate(_counter_steps(ordered, start_s, end_s), start_s, end_s, "counter")
    if counter and counter.energy_coverage_pct >= MIN_COVERAGE_PCT:
        return counter
    power = _integrate(_power_steps(ordered), start_s, end_s, "power_samples")
    found = [each for each in (counter, power) if each]
    return max(found, key=lambda each: each.energy_coverage_pct, default=None)


def joules_per_token(energy: Energy, tokens_per_s: float | None) -> float | None:
    """Return the energy per output token, or None without throughput or enough coverage."""
    if not tokens_per_s or energy.energy_coverage_pct < MIN_COVERAGE_PCT:
        return None
    return energy.power_mean_w / tokens_per_s


class _Step(NamedTuple):
    """The mean power between two consecutive readings."""

    start_s: float
    end_s: float
    mean_w: float


def _counter_steps(samples: Sequence[PowerSample], start_s: float, end_s: float) -> list[_Step]:
    readings = [(each.time_s, each.energy_j) for each in samples if each.energy_j is not None]
    # A counter that never moves is broken: a GPU draws power even when idle.
    if len({joules for _, joules in readings}) < 2:
        return []
    return [
        _Step(then_s, now_s, (now_j - then_j) / (now_s - then_s))
        for (then_s, then_j), (now_s, now_j) in pairwise(readings)
        # The counter resets when the driver is reloaded.
        if now_s > then_s
        and now_j >= then_j
        and (now_s - then_s <= _MAX_EDGE_STEP_S or start_s <= then_s < now_s <= end_s)
    ]


def _power_steps(samples: Sequence[PowerSample]) -> list[_Step]:
    readings = [(each.time_s, each.power_w) for each in samples if each.power_w is not None]
    return [
        _Step(then_s, now_s, (then_w + now_w) / 2)
        for (then_s, then_w), (now_s, now_w) in pairwise(readings)
        if now_s - then_s <= _MAX_POWER_GAP_S
    ]


def _integrate(
    steps: Sequence[_Step], start_s: float, end_s: float, method: Method
) -> Energy | None:
    """Integrate power over the window, given the mean watts of each interval between readings.

    Return None if no interval overlaps the window.
    """
    inside_s = [max(0.0, min(step.end_s, end_s) - max(step.start_s, start_s)) for step in steps]
    if not (covered_s := sum(inside_s)):
        return None
    joules = sum(step.mean_w * seconds for step, seconds in zip(steps, inside_s, strict=True))
    coverage_pct = min(100.0, round(100 * covered_s / (end_s - start_s), 3))
    return Energy(joules, method, coverage_pct, joules / covered_s)
