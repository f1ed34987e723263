"""Splits a GPU's measured energy into idle, its tenants' parts, and what cannot be told.

The model says what is idle. What was measured above that is divided, slice by slice, by the time
in which each process's kernels ran.

Cuts the samples of a point's window into the slices in which its energy is split.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cotenant.benchmark.metrics.energy import MIN_COVERAGE_PCT, Energy, PowerSample, window_energy
from cotenant.power.train.features import Columns, Floats, as_matrix
from cotenant.power.train.model import IdleProfile, PowerModel

# The GPU's use and its processes' are read at different moments, and so differ by chance.
_USE_SLACK_PCT = 10
_NEAR_CLOCKS = 1.1
_SAME_TIME = 0.999
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Slice:
    """The means of a short stretch of a point's window. What was not read is left out."""

    energy: Energy | None
    device: Mapping[str, float]
    tenant_use_pct: Mapping[str, float]
    # Of the processes that are no tenant's.
    other_use_pct: float = 0
    # Why a tenant's use was not read, if that is known.
    missing: str | None = None


@dataclass(frozen=True)
class Split:
    """The parts add up to the whole. A part that is not known is left out, and never 0."""

    unattributed_j: float
    # Why that is not 0.
    reason: str | None
    idle_j: float | None = None
    tenant_j: Mapping[str, float] = field(default_factory=dict)
    predicted_w: float | None = None
    caveat: str | None = None


def split(
    whole: Energy, slices: Sequence[Slice], tenants: Sequence[str], model: PowerModel
) -> Split:
    slices = [each for each in slices if each.energy and each.energy.power_mean_w > 0]
    if whole.power_mean_w <= 0:
        return Split(whole.energy_j, "the GPU's meter read 0 W")
    if whole.energy_coverage_pct < MIN_COVERAGE_PCT or not slices:
        return Split(whole.energy_j, f"samples cover under {MIN_COVERAGE_PCT}% of the window")
    names = {*model.feature_names, *(model.idle.clocks if model.idle else [])}
    columns = {n: np.array([each.device.get(n, np.nan) for each in slices]) for n in names}
    measured = [each.energy for each in slices if each.energy]
    seconds = np.array([_seconds(each) for each in measured])
    predicted = model.predict(columns)
    predicted_w = _mean(predicted, seconds, _seconds(whole))

    def unsplit(reason: str) -> Split:
        return Split(whole.energy_j, reason, predicted_w=predicted_w)

    if model.idle is None:
        return unsplit("the model has no measurement of the idle GPU")
    idle = model.idle.power_w(columns)
    if (idle_w := _mean(idle, seconds, _seconds(whole))) is None:
        return unsplit("the GPU's clocks, on which its idle power depends, were seldom read")
    if idle_w > whole.power_mean_w:
        return unsplit(
            f"the model's idle power, {idle_w:.1f} W, is above the measured "
            f"{whole.power_mean_w:.1f} W"
        )
    idle_j = whole.energy_j * (idle_w / whole.power_mean_w)
    dynamic_j = whole.energy_j - idle_j
    watts = np.array([each.power_mean_w for each in measured])
    above_idle_j = np.maximum(watts - np.where(np.isnan(idle), idle_w, idle), 0) * seconds
    is_whole = seconds.sum() >= _SAME_TIME * _seconds(whole)
    # Slices and whole differ a little by rounding. Only a gap may leave a remainder.
    if (seen_j := above_idle_j.sum()) and (is_whole or seen_j > dynamic_j):
        above_idle_j *= dynamic_j / seen_j

    facts = zip(slices, np.isnan(predicted), model.is_outside(columns), strict=True)
    reasons = [_why_not(each, tenants, is_unread, outside) for each, is_unread, outside in facts]
    if unseen := _never_seen(slices, reasons, tenants):
        reasons = [reason or f"NVML showed no use by {unseen}" for reason in reasons]
    tenant_j, lost_j = _divide(zip(slices, above_idle_j.tolist(), reasons, strict=True), tenants)
    lost_j["the samples have a gap"] += dynamic_j - above_idle_j.sum()
    largest_first = sorted(lost_j, key=lambda reason: -lost_j[reason])
    causes = [reason for reason in largest_first if lost_j[reason] > _ROUNDING * whole.energy_j]
    caveat = _far_from_idle(model.idle, columns)
    if not tenant_j:
        return Split(dynamic_j, "; ".join(causes or lost_j), idle_j, {}, predicted_w, caveat)
    rest_j = max(0.0, dynamic_j - sum(tenant_j.values())) if causes else 0.0
    return Split(rest_j, "; ".join(causes) or None, idle_j, dict(tenant_j), predicted_w, caveat)


def _never_seen(
    slices: Sequence[Slice], reasons: Sequence[str | None], tenants: Sequence[str]
) -> str | None:
    """A process that NVML leaves out reads as 0, and its neighbours would get its energy."""
    told = [each.tenant_use_pct for each, why in zip(slices, reasons, strict=True) if not why]
    return next((name for name in tenants if not any(use[name] for use in told)), None)


def _far_from_idle(idle: IdleProfile, columns: Columns) -> str | None:
    if not idle.clocks:
        return None
    levels = np.array([level.clocks_mhz for level in idle.levels])
    at = as_matrix(columns, idle.clocks)[:, None]
    is_far = ((at > _NEAR_CLOCKS * levels) | (levels > _NEAR_CLOCKS * at)).any(axis=2).all(axis=1)
    if 100 * (1 - is_far.mean()) >= MIN_COVERAGE_PCT:
        return None
    return "idle was measured only at other clocks, so tenants may bear the cost of these"


def _divide(
    slices: Iterable[tuple[Slice, float, str | None]], tenants: Sequence[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """The joules of each tenant, and those lost to each reason."""
    tenant_j, lost_j = defaultdict[str, float](float), defaultdict[str, float](float)
    for each, joules, reason in slices:
        if reason:
            lost_j[reason] += joules
            continue
        seen = each.other_use_pct + sum(each.tenant_use_pct[name] for name in tenants)
        use = max(seen, each.device.get("utilization_pct", 0) - _USE_SLACK_PCT)
        lost_j["the GPU was busier than its processes' use explains"] += joules * (1 - seen / use)
        lost_j["processes that are no tenant's used the GPU"] += joules * each.other_use_pct / use
        for name in tenants:
            tenant_j[name] += joules * each.tenant_use_pct[name] / use
    return tenant_j, lost_j


def _why_not(each: Slice, tenants: Sequence[str], is_unread: bool, is_outside: bool) -> str | None:
    if any(name not in each.tenant_use_pct for name in tenants):
        return each.missing or "a tenant's use was not sampled"
    if is_unread:
        return "a reading that the model needs is missing"
    if is_outside:
        return "the GPU's use or clocks were beyond what the model was trained on"
    if not any(each.tenant_use_pct[name] for name in tenants):
        return "no tenant's kernels were seen to run"
    return None


def _seconds(energy: Energy) -> float:
    return energy.energy_j / energy.power_mean_w


def _mean(watts: Floats, seconds: Floats, whole_s: float) -> float | None:
    """None unless it is known for most of the time."""
    known = np.isfinite(watts)
    if 100 * seconds[known].sum() < MIN_COVERAGE_PCT * _SAME_TIME * whole_s:
        return None
    return float(np.average(watts[known], weights=seconds[known]))


# What a benchmark samples of a GPU, and so all that a model may ask for.
DEVICE_FEATURES = ("utilization_pct", "memory_utilization_pct", "sm_clock_mhz", "memory_clock_mhz")
# Processes are read once a second, so this holds a reading in spite of jitter.
_SLICE_S = 2
_MARGIN_S = 3
_USE = "sm_utilization_pct"


class GpuSample(NamedTuple):
    time_s: float
    # Empty for the whole GPU.
    tenant: str
    # By the columns of `device_samples`.
    row: Mapping[str, Any]


def slices_of(samples: Iterable[GpuSample], start_s: float, end_s: float) -> Iterator[Slice]:
    ordered = sorted(samples, key=lambda each: each.time_s)
    times_s = [each.time_s for each in ordered]

    def between(from_s: float, to_s: float) -> list[GpuSample]:
        return ordered[bisect_left(times_s, from_s) : bisect_left(times_s, to_s)]

    count = max(1, int((end_s - start_s) / _SLICE_S))
    for from_s, to_s in pairwise(np.linspace(start_s, end_s, count + 1).tolist()):
        power = [
            PowerSample(each.time_s, each.row["energy_j"], each.row["power_w"])
            for each in between(from_s - _MARGIN_S, to_s + _MARGIN_S)
            if not each.tenant
        ]
        inside = between(from_s, to_s)
        whole = [each.row for each in inside if not each.tenant]
        details = [row["details"] for row in whole if row["details"]]
        others = [_others_use_pct(each["processes"]) for each in details if "processes" in each]
        yield Slice(
            window_energy(power, from_s, to_s),
            _means((name, row[name]) for row in whole for name in DEVICE_FEATURES),
            _means((each.tenant, each.row[_USE]) for each in inside if each.tenant),
            fmean(others or [0]),
            _why_missing(inside, details),
        )


def _others_use_pct(processes: Sequence[Mapping[str, Any]]) -> float:
    return float(sum(each["sm_pct"] or 0 for each in processes if not each["tenant"]))


def _why_missing(inside: Sequence[GpuSample], details: Sequence[Mapping[str, Any]]) -> str | None:
    if any(each.get("mig_instances") for each in details):
        return "under MIG, NVML gives no process's use"
    return next(filter(None, ((each.row["missing"] or {}).get(_USE) for each in inside)), None)


def _means(readings: Iterable[tuple[str, float | None]]) -> dict[str, float]:
    found = defaultdict(list)
    for name, value in readings:
        if value is not None:
            found[name].append(value)
    return {name: fmean(values) for name, values in found.items()}
