"""Counts the devices that one group of models needs under one sharing configuration."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from cotenant.planning.sizing.capacity import (
    POINT_LENGTHS_PER_WAIT,
    Range,
    RoundCurves,
    SafeLoad,
    latency_curve_of,
    safe_load,
)
from cotenant.planning.sizing.configurations import (
    Group,
    Measurement,
    SharingConfig,
    gap_run,
    why_set_aside,
)
from cotenant.planning.sizing.rows import FitVerdict, Predictions
from cotenant.study.verdict.capacity import PassCaveat, requests_needed
from cotenant.study.verdict.isolation import isolation_of
from cotenant.study.verdict.wording import Reason, ReasonCode

# The latencies that are predicted for the busiest replica.
_PREDICTED = ("ttft_p50_ms", "ttft_tail_ms", "itl_p50_ms")
# The number of loads to suggest between a pass and a miss that are too far apart.
_FINER_LOADS = 6


class SizeReason(ReasonCode):
    """Why a group of models fits under a sharing configuration, or is risky or has no count."""

    FITS = "a replica takes {capacity} within the SLO{allowance}, and the busiest gets {busiest}"
    OVERRULES_OLDER = "{why}, which overrules an older study"

    # The demand's work has not been measured.
    OTHER_MODEL = "it was not measured with {model}"
    OTHER_LENGTHS = "it was not measured with {input_tokens} tokens in and {output_tokens} out"
    OTHER_BURSTINESS = "it was not measured at a burstiness of {burstiness:g}"
    ONLY_OPEN_LOOP = "it was measured at request rates, and not in a closed loop"
    ONLY_CLOSED_LOOP = (
        "it was measured only in a closed loop, which hides the queueing that a rate brings"
    )
    AT_THE_RATE_SERVED = (
        "{why}. At the {rate:.3g} requests/s that a replica served there within the SLO, this "
        "demand takes {devices} {unit}, and random arrivals may need more"
    )
    ONLY_EVEN_ARRIVALS = (
        "it was measured only with even arrivals, or with bursts of an unknown shape"
    )
    RUN_NOT_SUCCEEDED = "{run}"

    # The measured loads do not cover the demand.
    ABOVE_MEASURED_LOADS = (
        "it met the SLO up to {highest} for each tenant, the highest load that proves anything, "
        "and a model has {wanted}"
    )
    LOWEST_LOAD_FAILED = "at {load} for each tenant, the lowest load measured, {why}{in_rounds}"
    POINT_TOO_SHORT = (
        f"a wait beyond 1/{POINT_LENGTHS_PER_WAIT} of a point's length may be a queue that was "
        "still growing"
    )

    # The runs passed, but do not show that a new deployment would.
    NEAR_THE_LIMIT = "it passed, but at every load its latency was too near the limit for {wanted}"
    MISSED_AT_LOWER_LOAD = (
        "it met the SLO at higher loads, but missed it at {load}, and no replica would get more "
        "than that"
    )
    FEW_REQUESTS = (
        "it passed, but a tenant had only {requests:g} requests at one load, and a p{rank:g} "
        "needs {needed}"
    )
    FAILED_RUN_MISSED = "one round missed the SLO at {load} ({run})"
    TAU_OF_A_LOOSER_LIMIT = (
        "it passed its run, but its time between misses, {tau_minutes:g} minutes, is predicted "
        "for a TTFT of {limit_ms:g} ms. Yours is tighter, and is missed more often"
    )
    FREQUENT_MISSES = (
        "it passed its run, but a TTFT miss is predicted every {tau_minutes:.4g} minutes "
        "({per_day:.0f} a day), and the limit is one in {min_tau_minutes:g}"
    )
    CLEAN_RUN_BY_CHANCE = (
        "{why}. At that pace {clean_pct:.2g}% of runs of {run_minutes:.4g} minutes see none, so "
        "one clean run does not rule it out; that takes about {needed_minutes:g} clean minutes"
    )


@dataclass(frozen=True)
class Part:
    """The devices that one group of models needs under one sharing configuration.

    If they cannot be counted, it holds the reason and the runs that would tell.
    """

    group: Group
    config: SharingConfig
    verdict: FitVerdict
    reason: Reason
    measurement: Measurement | None = None
    # The safe count of devices, and the range of the true need, which ends at that count.
    devices: Range = field(default_factory=Range)
    # The count at the mean capacity, with which about half of all deployments would miss.
    likely_devices: int | None = None
    safe: SafeLoad | None = None
    # If the need itself is not known: a count that is known to be enough.
    devices_at_most: int | None = None
    replicas: int | None = None
    headroom_pct: Range = field(default_factory=Range)
    # Whether any measured load missed the SLO. If not, the headroom is a lower bound.
    has_limit: bool = False
    power_w: Range = field(default_factory=Range)
    # The predicted mean time between two TTFT misses, if the source states one.
    tau_minutes: float | None = None
    # The load per tenant that missed the SLO, if no load passed.
    missed_at: float = math.inf
    predicted: Predictions = field(default_factory=Predictions)
    caveats: list[str] = field(default_factory=list)
    gap_runs: list[str] = field(default_factory=list)


def size_part(group: Group, config: SharingConfig, min_tau_minutes: float) -> Part:
    """Count the devices that a group of models needs under one sharing configuration.

    The newest study that gives an answer is used, unless a still newer one missed the SLO within
    that capacity. Studies are never pooled.
    """
    parts: list[Part] = []
    for measurement in config.measurements:
        if measurement.covers(group.work):
            part = _Sizer(group, config, measurement).part(min_tau_minutes)
            capacity = part.predicted.get("capacity_per_replica") or 0
            if newer := next((each for each in parts if each.missed_at <= capacity), None):
                return replace(newer, reason=SizeReason.OVERRULES_OLDER.of(why=newer.reason))
            if part.verdict != "not_measured":
                return part
            parts.append(part)
    if parts:
        return min(parts, key=lambda part: part.devices_at_most or math.inf)
    return Part(
        group, config, "not_measured", _other_work(group, config), gap_runs=[gap_run(group, config)]
    )


def _other_work(group: Group, config: SharingConfig) -> Reason:
    """Say why no measurement applies: it has another model, token lengths or arrival pattern."""
    wanted = group.work
    works = [each.work for each in config.measurements if each.work.model in (None, wanted.model)]
    if not works:
        return SizeReason.OTHER_MODEL.of(model=wanted.model)
    if any(each.burstiness == wanted.burstiness for each in works):
        return SizeReason.OTHER_LENGTHS.of(
            input_tokens=wanted.input_tokens or "any", output_tokens=wanted.output_tokens or "any"
        )
    if wanted.is_closed:
        return SizeReason.ONLY_OPEN_LOOP.of()
    if all(each.is_closed for each in works):
        return _only_closed_loop(group, config)
    if all(not each.burstiness for each in works):
        return SizeReason.ONLY_EVEN_ARRIVALS.of()
    return SizeReason.OTHER_BURSTINESS.of(burstiness=wanted.burstiness)


def _only_closed_loop(group: Group, config: SharingConfig) -> Reason:
    """Say that a request rate is wanted, but only fixed concurrency was measured.

    Where it can, the reason adds the count of devices that the rate served there would imply.
    """
    for each in config.measurements:
        if not each.covers(group.work._replace(burstiness=None)):
            continue
        curves = [latency_curve_of(run, group.goal, each.readings) for run in each.runs]
        rates = [
            max(
                (point.values["requests_per_s"] or 0 for point in curve.load_points if point.holds),
                default=0,
            )
            for curve in curves
        ]
        if rate := min(rates, default=0) / config.tenants:
            devices = math.ceil(group.replicas(rate) / config.tenants)
            unit = ("GPU" if config.example.device_kind == "gpu" else "device") + "s" * (
                devices > 1
            )
            return SizeReason.AT_THE_RATE_SERVED.of(
                why=SizeReason.ONLY_CLOSED_LOOP.of(), rate=rate, devices=devices, unit=unit
            )
    return SizeReason.ONLY_CLOSED_LOOP.of()


class _Sizer:
    """Counts the devices that one group of models needs, from one study of one configuration."""

    def __init__(self, group: Group, config: SharingConfig, measurement: Measurement) -> None:
        self.group, self.config, self.measurement = group, config, measurement
        curves = [
            latency_curve_of(run, group.goal, measurement.readings) for run in measurement.runs
        ]
        self.set_aside = [run for run in measurement.arm.runs if run.status != "succeeded"]
        self.unknowns = [reason for curve in curves for reason in curve.unknowns]
        self.unknowns += [
            SizeReason.RUN_NOT_SUCCEEDED.of(run=why_set_aside(run)) for run in self.set_aside
        ]
        self.rounds = RoundCurves(
            [each for each in curves if each.load_points], group.work.is_closed
        )
        self.in_words = group.work.load_in_words

    def part(self, min_tau_minutes: float) -> Part:
        """Return the group's count of devices, or the reason why it has none."""
        if not self.rounds.curves:
            return self._unsized("not_measured", self.unknowns[0])
        if self.rounds.failed:
            return self._without_a_pass()
        capacity = self.rounds.capacity()
        likely = capacity.value or 1
        safe = safe_load(self.rounds, self.config.example.origin == "measured")
        if self.rounds.has_limit or self.group.replicas(likely) == self.group.counts.sum():
            return self._with_risk(self._sized(capacity, likely, safe), safe, min_tau_minutes)
        reason = SizeReason.ABOVE_MEASURED_LOADS.of(
            highest=self.in_words(likely), wanted=self.in_words(self.group.highest_load)
        )
        unsized = self._unsized("not_measured", reason, likely)
        is_safe = not (
            self._tau_risk(safe.load, min_tau_minutes)[1] or self._why_unsafe(safe, safe.load)
        )
        return replace(unsized, devices_at_most=self._devices(safe.load) if is_safe else None)

    def _unsized(self, verdict: FitVerdict, reason: Reason, start: float = 0) -> Part:
        """Return a result with no count of devices, and a suggested run that would give one.

        That run searches for the highest load within the SLO, beginning at `start`.
        """
        gap = gap_run(self.group, self.config, start=start)
        return Part(self.group, self.config, verdict, reason, self.measurement, gap_runs=[gap])

    def _without_a_pass(self) -> Part:
        """Return the result, with no count of devices, when some round met the SLO at no load."""
        failed, rounds = self.rounds.failed, len(self.rounds.curves)
        point = failed[0].load_points[0]
        reason = SizeReason.LOWEST_LOAD_FAILED.of(
            load=self.in_words(point.load),
            why=SizeReason.POINT_TOO_SHORT.of() if point.judged.met else point.judged.reason,
            in_rounds=f" (in {len(failed)} of {rounds} rounds)" if rounds > 1 else "",
        )
        lower = min(point.load / 2, self.group.highest_load)
        if point.judged.met or self.group.highest_load < point.load * (1 - 1e-6):
            unsized = self._unsized("not_measured", reason, lower)
            return unsized if point.judged.met else replace(unsized, missed_at=point.load)
        unsized = self._unsized("misses_slo" if len(failed) == rounds else "risky", reason, lower)
        return replace(unsized, gap_runs=[gap_run(self.group, self.config, [lower, point.load])])

    def _devices(self, capacity: float) -> int:
        return math.ceil(self.group.replicas(capacity) / self.config.tenants)

    def _sized(self, capacity: Range, likely: float, safe: SafeLoad) -> Part:
        """Return the devices, headroom, power and caveats of a group that can meet its SLO.

        The count rests on the `safe` load per replica. `likely` is a replica's mean capacity.
        """
        group, rounds = self.group, self.rounds
        devices, busiest = self._devices(safe.load), group.busiest_replica(safe.load)
        places, has_interval = devices * self.config.tenants, len(rounds.curves) > 1
        fewest = self._devices(capacity.high or likely) if has_interval else None
        is_bounded = has_interval and not safe.is_near_limit
        mean_load = group.total_load / places
        headroom_ends = (safe.load, safe.load if is_bounded else None, capacity.high)
        part = Part(
            group,
            self.config,
            "fits",
            SizeReason.FITS.of(
                capacity=("" if rounds.has_limit else "at least ") + self.in_words(likely),
                allowance=self._allowance(safe),
                busiest=self.in_words(busiest),
            ),
            self.measurement,
            devices=Range(devices, fewest, devices if is_bounded else None),
            likely_devices=self._devices(likely),
            safe=safe,
            replicas=group.replicas(safe.load),
            headroom_pct=Range(*(end and group.headroom_pct(end, places) for end in headroom_ends)),
            has_limit=rounds.has_limit,
            power_w=rounds.at(mean_load, "power_mean_w").times(devices),
            predicted=self._predictions(capacity, safe, busiest),
            caveats=list(dict.fromkeys(self._caveats(safe))),
        )
        if safe.margin_pct and devices > self._devices(likely):
            part.gap_runs.append(gap_run(group, self.config, start=likely))
        if coarse := next((each for each in rounds.curves if each.is_coarse), None):
            part.caveats.append(
                f"its limit lies somewhere between {self.in_words(coarse.highest_pass)} and "
                f"{self.in_words(coarse.load_points[-1].load)}; the lower is used, so fewer "
                "devices may do"
            )
            loads = np.geomspace(
                coarse.highest_pass, coarse.load_points[-1].load, _FINER_LOADS
            ).tolist()
            part.gap_runs.append(gap_run(group, self.config, loads))
        if mean_load < rounds.lowest_load * (1 - 1e-6):
            self._add_light_load(part, mean_load)
        return part

    def _predictions(self, capacity: Range, safe: SafeLoad, busiest: float) -> Predictions:
        columns = capacity.named("capacity_per_replica")
        columns |= {"safe_load_per_replica": safe.load, "load_per_replica": busiest}
        for name in _PREDICTED:
            columns |= self.rounds.at(busiest, name).named(name)
        return cast(Predictions, columns)

    def _add_light_load(self, part: Part, load: float) -> None:
        """Add a caveat and a suggested run for a planned load below all those measured.

        Such a load meets the SLO, but its latency and energy are not extrapolated.
        """
        part.caveats.append(
            f"its mean load, {self.in_words(load)} for each tenant, is below those measured: the "
            "SLO holds, but energy and latency are not extrapolated"
        )
        measured = [point.load for point in self.rounds.curves[0].load_points]
        part.gap_runs.append(gap_run(self.group, self.config, [load, *measured]))

    def _allowance(self, safe: SafeLoad) -> str:
        """Return a clause such as ", or 3 requests/s with 95% confidence" for the safe load.

        It is empty if the load has neither a confidence nor a margin, or is not known to be safe.
        """
        if safe.is_near_limit or not (safe.confidence_pct or safe.margin_pct):
            return ""
        if safe.confidence_pct:
            return f", or {self.in_words(safe.load)} with {safe.confidence_pct:g}% confidence"
        return f", or {self.in_words(safe.load)} with a margin of {safe.margin_pct:g}%"

    def _caveats(self, safe: SafeLoad) -> Iterator[str]:
        curves, arm = self.rounds.curves, self.measurement.arm
        if safe.margin_pct and not safe.is_near_limit:
            lack = "one round cannot" if len(curves) == 1 else "its excluded TTFTs cannot"
            yield (
                f"{lack} show how deployments differ, so the count has a margin: it allows for "
                f"servers that take {safe.margin_pct:g}% longer than those measured"
            )
        elif not (safe.margin_pct or safe.confidence_pct):
            yield "the imported figures are taken as they stand, with no margin"
        elif safe.confidence_pct and len(curves) == 2:
            yield "two rounds say little of how deployments differ, so more may lower the count"
        yield from self._loads_set_aside()
        if self.group.goal.slo_percentile == 100:
            yield "no run can show that every later request will be within the limits"
        if lost := arm.deployments - len(curves):
            why = next(iter(self.unknowns), "they stored no point")
            yield f"{lost} of its {arm.deployments} rounds prove nothing ({why})"
        if any(each.has_limit and each.load_points[-1].judged.met for each in curves):
            yield f"longer points may show more capacity: {SizeReason.POINT_TOO_SHORT.of()}"
        for curve in curves:
            held = [point for point in curve.load_points if point.holds]
            # Whether the requests were too few is decided over all rounds.
            caveat = held[-1].judged.caveat
            if caveat and caveat.code is not PassCaveat.SLO_FROM_FEW_REQUESTS:
                yield str(caveat)
        if (isolation := isolation_of(arm)).level == "exposed":
            yield f"in its fault trials, {isolation.reason}"
        yield from self.measurement.source.caveats

    def _loads_set_aside(self) -> Iterator[str]:
        """Yield a caveat for each load whose SLO verdict is overruled by other loads."""
        for curve in self.rounds.curves:
            if curve.outweighed:
                yield (
                    f"it missed the SLO at {self.in_words(max(curve.outweighed))} for each tenant, "
                    "but met it at more loads above that"
                )
            if curve.uncounted:
                yield (
                    f"its pass at {self.in_words(max(curve.uncounted))} for each tenant is not "
                    "counted, since it missed at a lower load"
                )

    def _with_risk(self, part: Part, safe: SafeLoad, min_tau_minutes: float) -> Part:
        """Mark a count of devices as risky if the runs are too weak to show that it meets the SLO.

        It is also risky if TTFT misses are predicted less than `min_tau_minutes` apart.
        """
        load = part.predicted["load_per_replica"]
        tau, risk = self._tau_risk(load, min_tau_minutes)
        part = replace(part, tau_minutes=tau)
        if not risk and (risk := self._why_unsafe(safe, load)):
            part = replace(part, gap_runs=[gap_run(self.group, self.config, start=safe.load)])
        return replace(part, verdict="risky", reason=risk, safe=None) if risk else part

    def _why_unsafe(self, safe: SafeLoad, load: float) -> Reason | None:
        """Say why the runs do not show that a new deployment meets the SLO at `load`, or None."""
        curves, percentile = self.rounds.curves, self.group.goal.slo_percentile
        if safe.is_near_limit:
            wanted = f"a margin of {safe.margin_pct:g}% over one round" if safe.margin_pct else ""
            wanted = wanted or f"{safe.confidence_pct:g}% confidence from {len(curves)} rounds"
            return SizeReason.NEAR_THE_LIMIT.of(wanted=wanted)
        outweighed = max((each for curve in curves for each in curve.outweighed), default=0)
        if outweighed and load <= outweighed * (1 + 1e-6):
            return SizeReason.MISSED_AT_LOWER_LOAD.of(load=self.in_words(outweighed))
        counts = [
            max(point.values["requests"] or math.inf for point in curve.load_points if point.holds)
            for curve in curves
        ]
        if sum(counts) < (needed := requests_needed(percentile)):
            return SizeReason.FEW_REQUESTS.of(requests=sum(counts), rank=percentile, needed=needed)
        # To ignore a failed run's miss would keep only the lucky rounds.
        for run in self.set_aside:
            load_points = latency_curve_of(
                run, self.group.goal, self.measurement.readings
            ).load_points
            if (
                load_points
                and not load_points[-1].judged.met
                and load_points[-1].load <= load * (1 + 1e-6)
            ):
                missed_at = self.in_words(load_points[-1].load)
                return SizeReason.FAILED_RUN_MISSED.of(load=missed_at, run=why_set_aside(run))
        return None

    def _tau_risk(self, load: float, min_tau_minutes: float) -> tuple[float | None, Reason | None]:
        """Return the minutes between TTFT misses that the source predicts, and any risk in that.

        The risk is a reason, given if misses at this load come less than `min_tau_minutes` apart or
        were predicted for a looser limit. Either value is None if it does not apply.
        """
        load_points = filter(None, (curve.at_or_above(load) for curve in self.rounds.curves))
        stated = [(tau, point) for point in load_points if (tau := point.values["tau_minutes"])]
        if not stated:
            return None, None
        tau, point = min(stated, key=lambda each: each[0])
        limit_ms = point.values["tau_ttft_ms"] or 0
        if min_tau_minutes and 0 < self.group.goal.slo_ttft_ms < limit_ms:
            return None, SizeReason.TAU_OF_A_LOOSER_LIMIT.of(tau_minutes=tau, limit_ms=limit_ms)
        if tau >= min_tau_minutes:
            return tau, None
        return tau, _frequent_misses(tau, point.values["window_s"], min_tau_minutes)


def _frequent_misses(tau_minutes: float, run_s: float | None, min_tau_minutes: float) -> Reason:
    """Say how often an SLO miss is predicted, and how likely a run was to see none by chance.

    The run lasted `run_s` seconds. Misses are assumed to come at random, `tau_minutes` apart on
    average.
    """
    frequent = SizeReason.FREQUENT_MISSES.of(
        tau_minutes=tau_minutes, per_day=24 * 60 / tau_minutes, min_tau_minutes=min_tau_minutes
    )
    if not run_s:
        return frequent
    return SizeReason.CLEAN_RUN_BY_CHANCE.of(
        why=frequent,
        clean_pct=100 * math.exp(-run_s / 60 / tau_minutes),
        run_minutes=run_s / 60,
        needed_minutes=3 * min_tau_minutes,
    )
