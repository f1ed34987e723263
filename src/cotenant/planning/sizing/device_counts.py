"""The devices that one group of models needs under one way of sharing.

Why a run that passed may still be a poor thing to rely on.

The run that would measure what a plan lacks.
"""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from cotenant.config.identity import STUDY_DAG_ID
from cotenant.config.params import MAX_DURATION_S, MAX_RATE, MIN_RATE
from cotenant.planning.sizing.configurations import Group, Measurement, SharingConfig, why_set_aside
from cotenant.planning.sizing.latency_curve import POINT_LENGTHS_PER_WAIT, ladder_of
from cotenant.planning.sizing.safe_load import Range, Rounds, SafeLoad, safe_load
from cotenant.study.verdict.isolation import isolation_of

_ROUNDS = 5
_SHORTEST_S = 60
_MOST_IN_FLIGHT = 4096


def gap_run(
    group: Group, way: SharingConfig | None, loads: Sequence[float] = (), start: float = 0
) -> str:
    """At these loads on each tenant, or else in search of the limit from `start` on.

    The words after `cotenant`; for a way that someone else measured, a description.
    """
    start = start or min(group.highest_load, 8 if group.work.is_closed else 1)
    if way and way.example.origin != "measured":
        load = group.work.load_in_words(min(loads, default=group.highest_load))
        return f"a run of {way.name}, with {way.tenants} on a device and {load} for each"
    tenants = way.tenants if way else 1
    params: dict[str, Any] = {"rounds": _ROUNDS}
    if way:
        own = {"mode": way.example.mode} | dict(way.deployment)
        if group.work.is_closed:
            own.pop("concurrency", None)
        params = {"site": own.pop("site", None), "arms": [own]} | params
    params |= group.work._asdict() | {"burstiness": None}
    params |= _load(group, tenants, loads, start)
    return run_words(params | group.goal.model_dump(exclude_defaults=True))


def run_words(params: Mapping[str, Any]) -> str:
    words = ["run", STUDY_DAG_ID]
    for name, value in params.items():
        if value is not None:
            plain = int(value) if isinstance(value, float) and value.is_integer() else value
            is_word = isinstance(plain, str) and plain.replace("-", "").replace("_", "").isalnum()
            words += ["--set", f"{name}={plain if is_word else json.dumps(plain)}"]
    return shlex.join(words)


def _load(group: Group, tenants: int, loads: Sequence[float], start: float) -> dict[str, Any]:
    if group.work.is_closed:
        levels = loads or [1, *(start * factor for factor in (1, 2, 4, 8))]
        in_flight = (min(math.ceil(each), _MOST_IN_FLIGHT // tenants) * tenants for each in levels)
        return {"concurrency": sorted(set(in_flight))}
    rates = {
        min(max(_rounded_down(each * tenants), MIN_RATE), MAX_RATE) for each in loads or [start]
    }
    # Enough requests for the percentile, and enough time for a queue to show.
    requests = 100 / max(100 - group.goal.slo_percentile, 0.1)
    wait_s = POINT_LENGTHS_PER_WAIT * group.goal.slo_ttft_ms / 1000
    duration_s = max(requests * tenants / max(rates), wait_s, 3 * tenants / min(rates), _SHORTEST_S)
    return {
        "rates": sorted(rates),
        "search": None if loads else "rate",
        "burstiness": None if group.work.burstiness == 1 else group.work.burstiness,
        "duration_s": min(math.ceil(duration_s), MAX_DURATION_S),
        "trials": 1,
    }


def _rounded_down(rate: float) -> float:
    """So that the load which is wanted lies within the measured ones."""
    return math.floor(rate * 1000 + 1e-6) / 1000


def risk_in_words(tau_minutes: float, run_s: float | None, min_tau_minutes: float) -> str:
    """Misses are taken to come at random, `tau_minutes` apart on average."""
    said = (
        f"it passed its run, but a TTFT miss is predicted every {tau_minutes:.4g} minutes "
        f"({24 * 60 / tau_minutes:.0f} a day), and the limit is one in {min_tau_minutes:g}"
    )
    if not run_s:
        return said
    clean_pct = 100 * math.exp(-run_s / 60 / tau_minutes)
    return (
        f"{said}. At that pace {clean_pct:.2g}% of runs of {run_s / 60:.4g} minutes see none, so "
        f"one clean run does not rule it out; that takes about {3 * min_tau_minutes:g} clean "
        "minutes"
    )


Verdict = Literal["fits", "risky", "not_measured", "misses_slo"]
_PREDICTED = ("ttft_p50_ms", "ttft_tail_ms", "itl_p50_ms")
_FINER_LOADS = 6
_TOO_SHORT = (
    f"a wait beyond 1/{POINT_LENGTHS_PER_WAIT} of a point's length may be a queue that was still "
    "growing"
)


@dataclass(frozen=True)
class Part:
    group: Group
    way: SharingConfig
    verdict: Verdict
    reason: str
    measurement: Measurement | None = None
    # The safe count, and the interval of the need, which ends at that count.
    devices: Range = field(default_factory=Range)
    # The count at the mean capacity, with which about half of all deployments would miss.
    likely_devices: int | None = None
    safe: SafeLoad | None = None
    # Where the need is not known: so many are enough.
    devices_at_most: int | None = None
    replicas: int | None = None
    headroom_pct: Range = field(default_factory=Range)
    # Whether the SLO was ever missed. If not, the headroom is a lower bound.
    has_limit: bool = False
    power_w: Range = field(default_factory=Range)
    tau_minutes: float | None = None
    # Where no load held: the one that missed.
    missed_at: float = math.inf
    predicted: dict[str, Any] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    gap_runs: list[str] = field(default_factory=list)


def size_part(group: Group, way: SharingConfig, min_tau_minutes: float) -> Part:
    """By the newest measurement that gives an answer. Studies are never pooled."""
    parts: list[Part] = []
    for measurement in way.measurements:
        if measurement.covers(group.work):
            part = _Sizer(group, way, measurement).part(min_tau_minutes)
            capacity = part.predicted.get("capacity_per_replica") or 0
            if newer := next((each for each in parts if each.missed_at <= capacity), None):
                return replace(newer, reason=f"{newer.reason}, which overrules an older study")
            if part.verdict != "not_measured":
                return part
            parts.append(part)
    if parts:
        return min(parts, key=lambda part: part.devices_at_most or math.inf)
    return Part(group, way, "not_measured", _other_work(group, way), gap_runs=[gap_run(group, way)])


def _other_work(group: Group, way: SharingConfig) -> str:
    wanted = group.work
    works = [each.work for each in way.measurements if each.work.model in (None, wanted.model)]
    if not works:
        return f"it was not measured with {wanted.model}"
    if any(each.burstiness == wanted.burstiness for each in works):
        lengths = f"{wanted.input_tokens or 'any'} tokens in and {wanted.output_tokens or 'any'}"
        return f"it was not measured with {lengths} out"
    if wanted.is_closed:
        return "it was measured at request rates, and not in a closed loop"
    if all(each.is_closed for each in works):
        said = "it was measured only in a closed loop, which hides the queueing that a rate brings"
        return said + _at_the_rate_served(group, way)
    if all(not each.burstiness for each in works):
        return "it was measured only with even arrivals, or with bursts of an unknown shape"
    return f"it was not measured at a burstiness of {wanted.burstiness:g}"


def _at_the_rate_served(group: Group, way: SharingConfig) -> str:
    """Say what the demand would take at the request rate that a closed loop served in the SLO."""
    for each in way.measurements:
        if not each.covers(group.work._replace(burstiness=None)):
            continue
        ladders = [ladder_of(run, group.goal, each.readings) for run in each.runs]
        rates = [
            max((rung.values["requests_per_s"] or 0 for rung in own.rungs if rung.holds), default=0)
            for own in ladders
        ]
        if rate := min(rates, default=0) / way.tenants:
            devices = math.ceil(group.replicas(rate) / way.tenants)
            unit = ("GPU" if way.example.device_kind == "gpu" else "device") + "s" * (devices > 1)
            return (
                f". At the {rate:.3g} requests/s that a replica served there within the SLO, this "
                f"demand takes {devices} {unit}, and random arrivals may need more"
            )
    return ""


class _Sizer:
    def __init__(self, group: Group, way: SharingConfig, measurement: Measurement) -> None:
        self.group, self.way, self.measurement = group, way, measurement
        ladders = [ladder_of(run, group.goal, measurement.readings) for run in measurement.runs]
        self.set_aside = [run for run in measurement.arm.runs if run.status != "succeeded"]
        self.doubts = [doubt for ladder in ladders for doubt in ladder.doubts]
        self.doubts += map(why_set_aside, self.set_aside)
        self.rounds = Rounds([each for each in ladders if each.rungs], group.work.is_closed)
        self.words = group.work.load_in_words

    def part(self, min_tau_minutes: float) -> Part:
        if not self.rounds.ladders:
            return self._unsized("not_measured", self.doubts[0])
        if self.rounds.failed:
            return self._without_a_pass()
        capacity = self.rounds.capacity()
        each = capacity.value or 1
        safe = safe_load(self.rounds, self.way.example.origin == "measured")
        if self.rounds.has_limit or self.group.replicas(each) == self.group.counts.sum():
            return self._with_risk(self._sized(capacity, each, safe), safe, min_tau_minutes)
        reason = (
            f"it met the SLO up to {self.words(each)} for each tenant, the highest load that "
            f"proves anything, and a model has {self.words(self.group.highest_load)}"
        )
        unsized = self._unsized("not_measured", reason, each)
        is_safe = not (self._risk(safe.load, min_tau_minutes)[1] or self._doubt(safe, safe.load))
        return replace(unsized, devices_at_most=self._devices(safe.load) if is_safe else None)

    def _unsized(self, verdict: Verdict, reason: str, start: float = 0) -> Part:
        gap = gap_run(self.group, self.way, start=start)
        return Part(self.group, self.way, verdict, reason, self.measurement, gap_runs=[gap])

    def _without_a_pass(self) -> Part:
        failed, rounds = self.rounds.failed, len(self.rounds.ladders)
        rung = failed[0].rungs[0]
        why = _TOO_SHORT if rung.judged.met else rung.judged.reason
        reason = f"at {self.words(rung.load)} for each tenant, the lowest load measured, {why}"
        reason += f" (in {len(failed)} of {rounds} rounds)" if rounds > 1 else ""
        lower = min(rung.load / 2, self.group.highest_load)
        if rung.judged.met or self.group.highest_load < rung.load * (1 - 1e-6):
            unsized = self._unsized("not_measured", reason, lower)
            return unsized if rung.judged.met else replace(unsized, missed_at=rung.load)
        unsized = self._unsized("misses_slo" if len(failed) == rounds else "risky", reason, lower)
        return replace(unsized, gap_runs=[gap_run(self.group, self.way, [lower, rung.load])])

    def _devices(self, capacity: float) -> int:
        return math.ceil(self.group.replicas(capacity) / self.way.tenants)

    def _sized(self, capacity: Range, likely: float, safe: SafeLoad) -> Part:
        group, rounds = self.group, self.rounds
        devices, busiest = self._devices(safe.load), group.busiest_replica(safe.load)
        places, has_interval = devices * self.way.tenants, len(rounds.ladders) > 1
        fewest = self._devices(capacity.high or likely) if has_interval else None
        is_bounded = has_interval and not safe.is_narrow
        mean_load = group.total_load / places
        headroom_ends = (safe.load, safe.load if is_bounded else None, capacity.high)
        loads = {"safe_load_per_replica": safe.load, "load_per_replica": busiest}
        part = Part(
            group,
            self.way,
            "fits",
            f"a replica takes {'' if rounds.has_limit else 'at least '}{self.words(likely)} within "
            f"the SLO{self._allowance(safe)}, and the busiest gets {self.words(busiest)}",
            self.measurement,
            devices=Range(devices, fewest, devices if is_bounded else None),
            likely_devices=self._devices(likely),
            safe=safe,
            replicas=group.replicas(safe.load),
            headroom_pct=Range(*(end and group.headroom_pct(end, places) for end in headroom_ends)),
            has_limit=rounds.has_limit,
            power_w=rounds.at(mean_load, "power_mean_w").times(devices),
            predicted=capacity.named("capacity_per_replica") | loads,
            caveats=list(dict.fromkeys(self._caveats(safe))),
        )
        if safe.margin_pct and devices > self._devices(likely):
            part.gap_runs.append(gap_run(group, self.way, start=likely))
        for name in _PREDICTED:
            part.predicted.update(rounds.at(busiest, name).named(name))
        if coarse := next((each for each in rounds.ladders if each.is_coarse), None):
            part.caveats.append(
                f"its limit lies somewhere between {self.words(coarse.proven)} and "
                f"{self.words(coarse.rungs[-1].load)}; the lower is used, so fewer devices may do"
            )
            loads = np.geomspace(coarse.proven, coarse.rungs[-1].load, _FINER_LOADS).tolist()
            part.gap_runs.append(gap_run(group, self.way, loads))
        if mean_load < rounds.lowest_load * (1 - 1e-6):
            self._add_light_load(part, mean_load)
        return part

    def _add_light_load(self, part: Part, load: float) -> None:
        """Less load keeps an SLO, but what else it does is not known."""
        part.caveats.append(
            f"its mean load, {self.words(load)} for each tenant, is below those measured: the SLO "
            "holds, but energy and latency are not extrapolated"
        )
        measured = [rung.load for rung in self.rounds.ladders[0].rungs]
        part.gap_runs.append(gap_run(self.group, self.way, [load, *measured]))

    def _allowance(self, safe: SafeLoad) -> str:
        if safe.is_narrow or not (safe.confidence_pct or safe.margin_pct):
            return ""
        if safe.confidence_pct:
            return f", or {self.words(safe.load)} with {safe.confidence_pct:g}% confidence"
        return f", or {self.words(safe.load)} with a margin of {safe.margin_pct:g}%"

    def _caveats(self, safe: SafeLoad) -> Iterator[str]:
        ladders, arm = self.rounds.ladders, self.measurement.arm
        if safe.margin_pct and not safe.is_narrow:
            lack = "one round cannot" if len(ladders) == 1 else "its excluded TTFTs cannot"
            yield (
                f"{lack} show how deployments differ, so the count has a margin: it allows for "
                f"servers that take {safe.margin_pct:g}% longer than those measured"
            )
        elif not (safe.margin_pct or safe.confidence_pct):
            yield "the imported figures are taken as they stand, with no margin"
        elif safe.confidence_pct and len(ladders) == 2:
            yield "two rounds say little of how deployments differ, so more may lower the count"
        yield from self._loads_set_aside()
        if self.group.goal.slo_percentile == 100:
            yield "no run can show that every later request will be within the limits"
        if lost := arm.deployments - len(ladders):
            why = next(iter(self.doubts), "they stored no point")
            yield f"{lost} of its {arm.deployments} rounds prove nothing ({why})"
        if any(each.has_limit and each.rungs[-1].judged.met for each in ladders):
            yield f"longer points may show more capacity: {_TOO_SHORT}"
        for ladder in ladders:
            held = [rung for rung in ladder.rungs if rung.holds]
            # Whether the requests were too few is decided over all rounds.
            if held[-1].judged.caveat_code != "slo_from_few_requests":
                yield from filter(None, [held[-1].judged.caveat])
        if (isolation := isolation_of(arm)).level == "exposed":
            yield f"in its fault trials, {isolation.reason}"
        yield from self.measurement.source.caveats

    def _loads_set_aside(self) -> Iterator[str]:
        for ladder in self.rounds.ladders:
            if ladder.outweighed:
                yield (
                    f"it missed the SLO at {self.words(max(ladder.outweighed))} for each tenant, "
                    "but met it at more loads above that"
                )
            if ladder.uncounted:
                yield (
                    f"its pass at {self.words(max(ladder.uncounted))} for each tenant is not "
                    "counted, since it missed at a lower load"
                )

    def _with_risk(self, part: Part, safe: SafeLoad, min_tau_minutes: float) -> Part:
        load = part.predicted["load_per_replica"]
        tau, risk = self._risk(load, min_tau_minutes)
        part = replace(part, tau_minutes=tau)
        if not risk and (risk := self._doubt(safe, load)):
            part = replace(part, gap_runs=[gap_run(self.group, self.way, start=safe.load)])
        return replace(part, verdict="risky", reason=risk, safe=None) if risk else part

    def _doubt(self, safe: SafeLoad, load: float) -> str | None:
        """Say why the passes do not show that a new deployment would meet the SLO at this load."""
        ladders, percentile = self.rounds.ladders, self.group.goal.slo_percentile
        if safe.is_narrow:
            wanted = f"a margin of {safe.margin_pct:g}% over one round" if safe.margin_pct else ""
            wanted = wanted or f"{safe.confidence_pct:g}% confidence from {len(ladders)} rounds"
            return f"it passed, but at every load its latency was too near the limit for {wanted}"
        outweighed = max((each for own in ladders for each in own.outweighed), default=0)
        if outweighed and load <= outweighed * (1 + 1e-6):
            return (
                f"it met the SLO at higher loads, but missed it at {self.words(outweighed)}, and "
                "no replica would get more than that"
            )
        counts = [
            max(rung.values["requests"] or math.inf for rung in own.rungs if rung.holds)
            for own in ladders
        ]
        needed = round(100 / (100 - percentile)) if percentile < 100 else 0
        if sum(counts) < needed:
            return (
                f"it passed, but a tenant had only {sum(counts):g} requests at one load, and a "
                f"p{percentile:g} needs {needed}"
            )
        # To ignore a failed run's miss would keep only the lucky rounds.
        for run in self.set_aside:
            rungs = ladder_of(run, self.group.goal, self.measurement.readings).rungs
            if rungs and not rungs[-1].judged.met and rungs[-1].load <= load * (1 + 1e-6):
                missed_at = self.words(rungs[-1].load)
                return f"one round missed the SLO at {missed_at} ({why_set_aside(run)})"
        return None

    def _risk(self, load: float, min_tau_minutes: float) -> tuple[float | None, str | None]:
        rungs = filter(None, (ladder.at_or_above(load) for ladder in self.rounds.ladders))
        stated = [(tau, rung) for rung in rungs if (tau := rung.values["tau_minutes"])]
        if not stated:
            return None, None
        tau, rung = min(stated, key=lambda each: each[0])
        limit_ms = rung.values["tau_ttft_ms"] or 0
        if min_tau_minutes and 0 < self.group.goal.slo_ttft_ms < limit_ms:
            return None, (
                f"it passed its run, but its time between misses, {tau:g} minutes, is predicted "
                f"for a TTFT of {limit_ms:g} ms. Yours is tighter, and is missed more often"
            )
        if tau >= min_tau_minutes:
            return tau, None
        return tau, risk_in_words(tau, rung.values["window_s"], min_tau_minutes)
