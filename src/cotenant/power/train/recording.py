"""What a power run has collected, as it was read. Training needs nothing else.

Finds the meters of a recording that must not be trained on, and what else is amiss with it.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.common.validation import Model
from cotenant.power.params import EnergySource

# Whose use a feature counts: everyone's, or that of what also ran while the device was idle.
Scope = Literal["all", "background"]


class Machine(Model):
    """A model holds for machines of one `node_type`: the device's name and its power limit."""

    machine_id: str
    node_type: str
    device_kind: Literal["gpu", "cpu"]
    device_name: str
    power_limit_w: float | None = None
    details: dict[str, str | float | None]


@dataclass(frozen=True)
class Step:
    """One stretch under one load. Times are Unix seconds, by the same clock as the series."""

    number: int
    kind: Literal["idle", "stress", "rest"]
    # Such as `compute` or `serving`; empty unless it is a stress.
    load: str
    # The duty cycle in percent, the count of workers, or the requests in flight.
    level: float | None
    locked_core_mhz: int | None
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Series:
    """A reading that is missing is left out. A counter gives its rate once it is differenced."""

    name: str
    is_counter: bool
    times_s: NDArray[np.float64]
    values: NDArray[np.float64]


@dataclass(frozen=True)
class Meter(Series):
    """Joules if it is a counter, otherwise watts. Its name is the component, such as `dram`."""

    source: EnergySource


@dataclass(frozen=True)
class Feature(Series):
    """Named as in `features`, unless a third party supplies it. A counter has its rate's name."""

    scope: Scope = "all"
    third_party: bool = False


@dataclass(frozen=True)
class Recording:
    machine: Machine
    steps: list[Step]
    meters: list[Meter]
    features: list[Feature]


# A wait for a reading is a gap if it is longer than both: so many seconds, and so many intervals.
_GAP_S, _GAP_INTERVALS = 2.5, 3
_MOST_STEPS_WITH_GAPS = 0.2
# Between the hungriest step and the lightest, as a part of the first.
_LEAST_RESPONSE = 0.01
_CLOCK_TOLERANCE = 0.05


class Checked(NamedTuple):
    # Without the meters that are refused.
    recording: Recording
    flags: dict[str, str]


def check_recording(recording: Recording) -> Checked:
    steps = [step for step in recording.steps if step.kind != "rest"]
    meters, flags = [], {}
    for meter in recording.meters:
        name = f"{meter.source} {meter.name}"
        gaps = [step for step in steps if _has_gap(meter, step)]
        if refusal := _why_refused(meter, steps, gaps):
            flags[name] = f"refused, since {refusal}"
            continue
        meters.append(meter)
        if gaps:
            flags[name] = f"it has gaps, or stands still, in {_listed(gaps)}"
    if loose := [step for step in steps if _missed_its_clock(recording, step)]:
        flags["clock"] = f"it was not at its locked value in {_listed(loose)}"
    return Checked(replace(recording, meters=meters), flags)


def _why_refused(meter: Meter, steps: list[Step], gaps: list[Step]) -> str | None:
    if not steps:
        return "no step was recorded"
    if meter.is_counter and len(np.unique(meter.values)) == 1:
        return "it is stuck"
    if len(gaps) > _MOST_STEPS_WITH_GAPS * len(steps):
        return f"it has gaps, or stands still, in {len(gaps)} of {len(steps)} steps"
    means_w = [_mean_w(meter, step) for step in steps if step not in gaps]
    is_stressed = any(step.kind == "stress" for step in steps)
    if is_stressed and max(means_w) - min(means_w) <= _LEAST_RESPONSE * max(means_w):
        return f"it reads {max(means_w):.0f} W whatever the load: it is stuck, or another device's"
    return None


def _fresh_times_s(meter: Meter) -> np.ndarray:
    """A counter that has not risen has not been read anew."""
    if not meter.is_counter:
        return meter.times_s
    return meter.times_s[np.diff(meter.values, prepend=-np.inf) > 0]


def _has_gap(meter: Meter, step: Step) -> bool:
    times_s = _fresh_times_s(meter)
    inside = times_s[(step.start_s <= times_s) & (times_s <= step.end_s)]
    if len(inside) < 2:
        return True
    longest_s = np.diff([step.start_s, *inside, step.end_s]).max()
    return bool(longest_s > max(_GAP_S, _GAP_INTERVALS * float(np.median(np.diff(times_s)))))


def _mean_w(meter: Meter, step: Step) -> float:
    inside = (step.start_s <= meter.times_s) & (meter.times_s <= step.end_s)
    times_s, values = meter.times_s[inside], meter.values[inside]
    if not meter.is_counter:
        return float(values.mean())
    # A counter falls when it is reset.
    joules, seconds = np.diff(values), np.diff(times_s)
    return float(joules[joules >= 0].sum() / seconds[joules >= 0].sum())


def _missed_its_clock(recording: Recording, step: Step) -> bool:
    """Only a busy GPU must run at its lock. A CPU's is a ceiling, which idle cores stay below."""
    if step.kind != "stress" or not step.locked_core_mhz:
        return False
    for clock in recording.features:
        inside = clock.values[(step.start_s <= clock.times_s) & (clock.times_s <= step.end_s)]
        if clock.name in ("sm_clock_mhz", "cpu_clock_mhz") and len(inside):
            excess = float(np.median(inside)) / step.locked_core_mhz - 1
            return (abs(excess) if clock.name == "sm_clock_mhz" else excess) > _CLOCK_TOLERANCE
    return False


def _listed(steps: list[Step]) -> str:
    numbers = [str(step.number) for step in steps]
    return f"step{'s' * (len(steps) > 1)} {', '.join(numbers[:10] + ['...'] * (len(steps) > 10))}"
