"""The raw readings of a power run, which are all that training needs, and the checks on them."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.common.validation import Model
from cotenant.power.params import EnergySource

# A feature counts either all activity, or only that of the processes that also ran while the device
# was idle.
Scope = Literal["all", "background"]

# A pause between readings is a gap if it exceeds both this many seconds and this many of the
# meter's usual intervals.
_GAP_S, _GAP_INTERVALS = 2.5, 3
_MOST_STEPS_WITH_GAPS = 0.2
# A working meter's highest and lowest steps differ by more than this fraction of the highest.
_LEAST_RESPONSE = 0.01
_CLOCK_TOLERANCE = 0.05


class Machine(Model):
    """The machine on which a recording was made.

    A model applies to machines of the same `node_type`: the device's name and its power limit.
    """

    machine_id: str
    node_type: str
    device_kind: Literal["gpu", "cpu"]
    device_name: str
    power_limit_w: float | None = None
    details: dict[str, str | float | None]


@dataclass(frozen=True)
class Step:
    """A period under one load. Times are Unix seconds, by the same clock as the series."""

    number: int
    kind: Literal["idle", "stress", "rest"]
    # The load's name, such as `compute` or `serving`. It is empty unless the step is a stress.
    load: str
    # The duty cycle in percent, the count of workers, or the requests in flight.
    level: float | None
    locked_core_mhz: int | None
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Series:
    """Readings over time, with the missing ones left out. A counter's values are cumulative."""

    name: str
    is_counter: bool
    times_s: NDArray[np.float64]
    values: NDArray[np.float64]


@dataclass(frozen=True)
class Meter(Series):
    """An energy counter in joules, or else a gauge in watts, named for its component (`dram`)."""

    source: EnergySource


@dataclass(frozen=True)
class Feature(Series):
    """A series from which power is predicted, such as a utilization or a clock.

    It has a name from `features` unless a third party supplies it. A counter is named for its rate.
    """

    scope: Scope = "all"
    third_party: bool = False


@dataclass(frozen=True)
class Recording:
    """Everything that a power run read: its machine, steps, meters and features."""

    machine: Machine
    steps: list[Step]
    meters: list[Meter]
    features: list[Feature]


class CheckedRecording(NamedTuple):
    """A recording without its unusable meters, and a reason for each problem found in it."""

    # Without the meters that are refused.
    recording: Recording
    flags: dict[str, str]


def check_recording(recording: Recording) -> CheckedRecording:
    """Drop the meters that must not be trained on, and flag gaps and missed clock locks."""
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
            flags[name] = f"it has gaps, or stands still, in {_name_steps(gaps)}"
    if off_clock := [step for step in steps if _missed_its_clock(recording, step)]:
        flags["clock"] = f"it was not at its locked value in {_name_steps(off_clock)}"
    return CheckedRecording(replace(recording, meters=meters), flags)


def _why_refused(meter: Meter, steps: list[Step], gaps: list[Step]) -> str | None:
    """Return why a meter must not be trained on, or None if it is usable."""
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
    """Return the times of a meter's new readings. A counter that has not risen has none."""
    if not meter.is_counter:
        return meter.times_s
    return meter.times_s[np.diff(meter.values, prepend=-np.inf) > 0]


def _has_gap(meter: Meter, step: Step) -> bool:
    """Tell whether a meter gave too few new readings in a step, or paused for too long."""
    times_s = _fresh_times_s(meter)
    inside = times_s[(step.start_s <= times_s) & (times_s <= step.end_s)]
    if len(inside) < 2:
        return True
    longest_s = np.diff([step.start_s, *inside, step.end_s]).max()
    return bool(longest_s > max(_GAP_S, _GAP_INTERVALS * float(np.median(np.diff(times_s)))))


def _mean_w(meter: Meter, step: Step) -> float:
    """Return a meter's mean power during a step."""
    inside = (step.start_s <= meter.times_s) & (meter.times_s <= step.end_s)
    times_s, values = meter.times_s[inside], meter.values[inside]
    if not meter.is_counter:
        return float(values.mean())
    # A counter falls when it is reset.
    joules, seconds = np.diff(values), np.diff(times_s)
    return float(joules[joules >= 0].sum() / seconds[joules >= 0].sum())


def _missed_its_clock(recording: Recording, step: Step) -> bool:
    """Tell whether a stress step ran at another clock than the locked one.

    Only a busy GPU must run at its lock. A CPU's lock is a ceiling, which idle cores stay below.
    """
    if step.kind != "stress" or not step.locked_core_mhz:
        return False
    for clock in recording.features:
        inside = clock.values[(step.start_s <= clock.times_s) & (clock.times_s <= step.end_s)]
        if clock.name in ("sm_clock_mhz", "cpu_clock_mhz") and len(inside):
            excess = float(np.median(inside)) / step.locked_core_mhz - 1
            return (abs(excess) if clock.name == "sm_clock_mhz" else excess) > _CLOCK_TOLERANCE
    return False


def _name_steps(steps: list[Step]) -> str:
    """Return a phrase such as `steps 3, 4` that names at most ten steps."""
    numbers = [str(step.number) for step in steps]
    return f"step{'s' * (len(steps) > 1)} {', '.join(numbers[:10] + ['...'] * (len(steps) > 10))}"
