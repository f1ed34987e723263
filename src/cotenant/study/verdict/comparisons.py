"""Each arm's ratio to a baseline, its interval, and a verdict that holds across the whole study."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Any

from cotenant.config.goal import Goal
from cotenant.study.verdict.arms import Arm, baselines_of, differences
from cotenant.study.verdict.audit import DIFFERING_ENERGY, energy_method
from cotenant.study.verdict.facts import FIGURES, THROUGHPUTS
from cotenant.study.verdict.readings import Reading, Readings, Series, overall
from cotenant.study.verdict.statistics import ALPHA, LogMean, holm, log_mean
from cotenant.study.verdict.wording import causes


@dataclass(frozen=True, eq=False)
class Pairing:
    """Two arms' readings from the same rounds, so that drift between rounds cancels."""

    own: Sequence[Reading]
    base: Sequence[Reading]
    # The rounds in which either was barred.
    left_out: int

    @classmethod
    def of(cls, own: Series, base: Series) -> "Pairing | None":
        pairs = [(own[number], base[number]) for number in own if number in base]
        used = [pair for pair in pairs if not (pair[0].barred_by or pair[1].barred_by)] or pairs
        sides = [pair[0] for pair in used], [pair[1] for pair in used]
        return cls(*sides, len(pairs) - len(used)) if used else None

    @cached_property
    def barred_by(self) -> list[str]:
        flags = {flag for each in (*self.own, *self.base) for flag in each.barred_by}
        return sorted(flags | {DIFFERING_ENERGY} if self._mixes_methods else flags)

    @cached_property
    def _mixes_methods(self) -> bool:
        """The audit looks within one scenario, and a baseline may be in another."""
        energies = [each for each in (*self.own, *self.base) if each.figure == "joules_per_token"]
        return len({energy_method(p) for each in energies for p in each.points} - {None}) > 1

    @cached_property
    def _ratios(self) -> list[float]:
        """Empty if any value is 0, or if they come from different methods."""
        if self._mixes_methods:
            return []
        pairs = [(own.value, base.value) for own, base in zip(self.own, self.base, strict=True)]
        return [own / base for own, base in pairs] if min(map(min, pairs)) > 0 else []

    @cached_property
    def ratio(self) -> float | None:
        if self._ratios:
            return geometric_mean(self._ratios)
        own, base = (fmean(each.value for each in side) for side in (self.own, self.base))
        return own / base if base and not self._mixes_methods else None

    @cached_property
    def spread(self) -> LogMean | None:
        return log_mean(self._ratios)

    @property
    def why_no_interval(self) -> str:
        if len(self.own) == 1:
            return "one round gives no interval"
        if self._ratios:
            return "every round gave exactly the same ratio, which says nothing of the noise"
        return "a value is 0 in some round"


def comparison_rows(
    arms: Sequence[Arm], baselines: Sequence[str], readings: Readings, margin_pct: float
) -> list[dict[str, Any]]:
    found = [
        each
        for arm in arms
        for base in baselines_of(arm, arms, baselines)
        if base.name != arm.name and arm.is_open_loop == base.is_open_loop
        for each in _pairings(arm, base, readings)
    ]
    # Each test once: between arms of equally many tenants, both bases are the same test.
    tests = {
        pairing: pairing.spread for _, pairing in found if pairing.spread and not pairing.barred_by
    }
    different = holm([each.p_different() for each in tests.values()])
    equivalent = holm([each.p_equivalent(margin_pct) for each in tests.values()])
    adjusted = dict(zip(tests, zip(different, equivalent, strict=True), strict=True))
    return [
        labels
        | _numbers(pairing)
        | _verdict(pairing, adjusted.get(pairing))
        | {"margin_pct": margin_pct}
        for labels, pairing in found
    ]


def _pairings(arm: Arm, base: Arm, readings: Readings) -> Iterator[tuple[dict[str, Any], Pairing]]:
    own, theirs = readings.of(arm), readings.of(base)
    unlike = differences(arm.runs, base.runs)
    scales = {"per_device": 1.0}
    if arm.tenants and base.tenants:
        scales["per_tenant"] = base.tenants / arm.tenants
    base_loads = dict.fromkeys(load for load, _ in theirs)
    for (load, figure), series in own.items():
        if figure == "goodput_tokens_per_s" and slo_limits(arm) != slo_limits(base):
            continue
        made: dict[float, Pairing | None] = {}
        for basis, scale in scales.items():
            base_load = next(
                (x for x in base_loads if math.isclose(x, load * scale, rel_tol=1e-3)), None
            )
            if base_load is None or (base_load, figure) not in theirs:
                continue
            has_window = (load, THROUGHPUTS[0]) in own and (base_load, THROUGHPUTS[0]) in theirs
            if has_window and figure in THROUGHPUTS[1:]:
                continue
            if pairing := made.setdefault(base_load, Pairing.of(series, theirs[base_load, figure])):
                points = [p for each in (*pairing.own, *pairing.base) for p in each.points]
                labels = {"baseline": base.name, "basis": basis, "figure": figure, "load": load}
                labels |= {"baseline_load": base_load, "setup_differences": unlike}
                yield arm.labels | labels | {"flags": sorted(readings.flags(points))}, pairing


def slo_limits(arm: Arm) -> tuple[float, float]:
    """Return the limits with which it ran, which its goodput is counted by."""
    goal = Goal.among(arm.example.settings)
    return goal.slo_ttft_ms, goal.slo_itl_ms


def _numbers(pairing: Pairing) -> dict[str, Any]:
    ratio, spread = pairing.ratio, pairing.spread
    return {
        "value": overall(pairing.own),
        "baseline_value": overall(pairing.base),
        "ratio": ratio,
        "ratio_low": ratio / spread.reach if ratio and spread else None,
        "ratio_high": ratio * spread.reach if ratio and spread else None,
        "rounds": len(pairing.own),
    }


def _verdict(pairing: Pairing, adjusted: tuple[float, float] | None) -> dict[str, Any]:
    note = None
    if pairing.barred_by:
        verdict, note = "not_ranked", f"excluded because {causes(pairing.barred_by)}"
    elif not (adjusted and pairing.spread):
        verdict, note = "no_interval", pairing.why_no_interval
    elif adjusted[1] <= ALPHA:
        verdict = "equivalent"
    elif adjusted[0] <= ALPHA:
        more_is_better = FIGURES[pairing.own[0].figure].more_is_better
        verdict = "better" if (pairing.spread.mean > 0) == more_is_better else "worse"
    else:
        verdict = "too_close_to_call"
    if pairing.left_out:
        rounds = f"{pairing.left_out} of {pairing.left_out + len(pairing.own)} rounds"
        note = "; ".join(filter(None, [note, f"{rounds} are excluded"]))
    return {"verdict": verdict, "note": note, "p_adjusted": adjusted[0] if adjusted else None}
