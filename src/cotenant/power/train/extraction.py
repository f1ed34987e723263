"""Turn a recording into training rows. Each row uses only readings from within one step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cotenant.common.errors import CotenantError
from cotenant.power.params import TrainingParams
from cotenant.power.train.features import (
    IDLE,
    MAX_FEATURES,
    MAX_ROWS,
    OWN_FEATURES,
    REST,
    STRESS,
    Floats,
    Samples,
)
from cotenant.power.train.recording import Feature, Meter, Recording, Series, Step

# A feature is dropped if less than this fraction of the rows has it. Otherwise all the rows without
# it would be lost.
_LEAST_COVERAGE = 0.8
# Readings that are due at even intervals come a little early or late.
_JITTER = 0.9
_MOST_IDLE_USE_PCT = 10


@dataclass(frozen=True)
class Extracted:
    """One meter's training rows, with notes on what was left out."""

    samples: Samples
    # For each row, its step's number, and when it ends.
    steps: NDArray[np.int64]
    times_s: Floats
    notes: list[str]


def extract(recording: Recording, meter: Meter, params: TrainingParams) -> Extracted:
    """Pair a meter's power with the features over the same intervals, as training rows.

    Raise CotenantError if that gives no complete row.
    """
    features = [f for f in recording.features if f.third_party or f.name in OWN_FEATURES]
    row_s = max(
        params.row_s, sum(s.end_s - s.start_s for s in recording.steps) / MAX_ROWS / _JITTER
    )
    by_step = [_step_rows(step, meter, features, row_s, params) for step in recording.steps]
    if not sum(map(len, by_step)):
        raise CotenantError(
            "no step has readings of it that show any power; the steps must be several times as "
            "long as the meter's interval"
        )
    step_indexes = np.repeat(np.arange(len(by_step)), list(map(len, by_step)))
    times_s, power_w, *columns = np.concatenate(by_step).T
    notes = list(_empty_steps(recording.steps, by_step))
    kept = []
    for feature, column in zip(features, columns, strict=True):
        if (coverage := np.isfinite(column).mean()) >= _LEAST_COVERAGE:
            kept.append((feature, column))
        else:
            whose = "" if feature.scope == "all" else " of the background"
            notes.append(f"{feature.name}{whose} is left out: {coverage:.0%} of the rows have it.")
    totals = {feature.name: column for feature, column in kept if feature.scope == "all"}
    if not 0 < len(totals) <= MAX_FEATURES:
        raise CotenantError(f"{len(totals)} features were read with it, not 1 to {MAX_FEATURES}")
    kinds = np.array([step.kind for step in recording.steps])[step_indexes]
    is_busy = (kinds == IDLE) & (totals.get("utilization_pct", 0) > _MOST_IDLE_USE_PCT)
    if is_busy.any():
        kinds[is_busy] = REST
        notes.append(f"The GPU was busy in {is_busy.sum()} idle rows, which do not count as idle.")
    samples = Samples(
        power_w,
        totals,
        np.array([_workload_of(step) for step in recording.steps])[step_indexes],
        kinds,
        {f.name: column for f, column in kept if f.scope == "background" and f.name in totals},
        tuple(f.name for f, _ in kept if f.third_party),
    )
    is_complete = np.isfinite(np.sum([column for _, column in kept], axis=0))
    if not is_complete.any():
        raise CotenantError("no row has all the features")
    if not is_complete.all():
        notes.append(
            f"{(~is_complete).sum()} of {len(samples)} rows lack a feature and are left out."
        )
    numbers = np.array([step.number for step in recording.steps])[step_indexes]
    return Extracted(samples.only(is_complete), numbers[is_complete], times_s[is_complete], notes)


def _workload_of(step: Step) -> str:
    """Return the name of a step's workload: its load and level, or `idle` or `rest`."""
    if step.kind != STRESS:
        return step.kind
    return step.load if step.level is None else f"{step.load} {step.level:g}"


def _empty_steps(steps: Sequence[Step], by_step: Sequence[Floats]) -> Iterator[str]:
    """Yield a note if some stress steps gave no rows."""
    counts = [len(rows) for step, rows in zip(steps, by_step, strict=True) if step.kind == STRESS]
    if empty := counts.count(0):
        yield f"{empty} of {len(counts)} stress steps have too few readings of power to give a row."


def _step_rows(
    step: Step, meter: Meter, features: Sequence[Feature], row_s: float, params: TrainingParams
) -> Floats:
    """Return one step's rows, each with its end time, its power and its features."""
    settled_s = step.start_s + min(params.settle_s, (step.end_s - step.start_s) / 2)
    times_s, values = _between(meter, settled_s, step.end_s)
    if meter.is_counter:
        # An energy counter that stands still was read again before it was updated.
        has_moved = np.diff(values, prepend=_last_before(meter, settled_s)) != 0
        edges = _spaced(times_s[has_moved], row_s)
    else:
        edges = _spaced(np.unique([settled_s, *times_s]), row_s)
    if len(edges) < 2:
        return np.empty((0, 2 + len(features)))
    power_w = _per_interval(meter.is_counter, times_s, values, edges)
    columns = [
        _per_interval(f.is_counter, *_between(f, settled_s, step.end_s), edges) for f in features
    ]
    rows = np.column_stack([edges[1:], power_w, *columns])[power_w > 0]
    return _smoothed(rows, params.smooth_rows) if params.extractor == "smooth" else rows


def _between(series: Series, start_s: float, end_s: float) -> tuple[Floats, Floats]:
    """Return a series' finite readings within an interval, sorted and with one for each time."""
    is_in = (series.times_s >= start_s) & (series.times_s <= end_s) & np.isfinite(series.values)
    times_s, first = np.unique(series.times_s[is_in], return_index=True)
    return times_s, series.values[is_in][first]


def _last_before(series: Series, time_s: float) -> float:
    """Return a series' last value before a time, or NaN if there is none."""
    is_earlier = series.times_s < time_s
    if not is_earlier.any():
        return np.nan
    return float(series.values[is_earlier][series.times_s[is_earlier].argmax()])


def _spaced(times_s: Floats, row_s: float) -> Floats:
    """Pick times about `row_s` or more apart, or the first and last if they span less."""
    edges = list(times_s[:1])
    for time_s in times_s[1:]:
        if time_s - edges[-1] >= _JITTER * row_s:
            edges.append(time_s)
    return np.array(edges if len(edges) > 1 else np.unique([*edges, *times_s[-1:]]))


def _per_interval(is_counter: bool, times_s: Floats, values: Floats, edges: Floats) -> Floats:
    """Return a counter's rate or a gauge's mean between each two edges, or NaN if unknown."""
    read = _rate if is_counter else _mean
    return np.array([read(times_s, values, start_s, end_s) for start_s, end_s in pairwise(edges)])


def _rate(times_s: Floats, values: Floats, start_s: float, end_s: float) -> float:
    """Return a counter's rate between the readings around an interval, or the nearest two."""
    if len(times_s) < 2:
        return np.nan
    first = np.clip(np.searchsorted(times_s, start_s, "right") - 1, 0, len(times_s) - 2)
    last = np.clip(np.searchsorted(times_s, end_s), first + 1, len(times_s) - 1)
    # The count across a reset is unknown.
    if (np.diff(values[first : last + 1]) < 0).any():
        return np.nan
    return float((values[last] - values[first]) / (times_s[last] - times_s[first]))


def _mean(times_s: Floats, values: Floats, start_s: float, end_s: float) -> float:
    """Return the mean of the readings in an interval, or else a value interpolated at its end."""
    first, last = np.searchsorted(times_s, [start_s, end_s], "right")
    if first < last:
        return float(values[first:last].mean())
    return float(np.interp(end_s, times_s, values)) if len(values) else np.nan


def _smoothed(rows: Floats, most: int) -> Floats:
    """Return trailing means over at most `most` rows, and over at most half of the rows."""
    window = min(most, len(rows) // 2)
    if window < 2:
        return rows
    means = sliding_window_view(rows[:, 1:], window, axis=0).mean(axis=2)
    return np.column_stack([rows[window - 1 :, 0], means])
