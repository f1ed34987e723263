"""One row for each way of sharing: its devices, cost, energy and headroom for a whole demand.

Which way of sharing to take.

What a device costs for an hour.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, get_args

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import column_key
from cotenant.planning.sizing.configurations import (
    Group,
    SharingConfig,
    Source,
    find_ways,
    group_demands,
    name_apart,
)
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.device_counts import Part, Verdict, gap_run, size_part
from cotenant.planning.sizing.safe_load import Range, total
from cotenant.planning.sweep import Outcome, Row
from cotenant.warehouse.formulas import cost_per_million_tokens


def with_choices(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Counts of different devices are not compared; their costs are."""
    fitting = [each for each in outcomes if each.figures["verdict"] == "fits"]
    is_priced = all(each.figures["cost_per_hour"] for each in fitting)
    amount = "cost_per_hour" if is_priced else "gpus"
    best = _best_by(fitting, amount, "mode", "device")
    recommended = [
        each
        for each in _best_by(fitting, amount, "device_kind" if is_priced else "device")
        if not _is_undercut(each, outcomes)
    ]
    return [
        each._replace(
            figures={
                **each.figures,
                "best_of_mode": any(each is other for other in best),
                "recommended": any(each is other for other in recommended),
            }
        )
        for each in outcomes
    ]


def _best_by(fitting: Sequence[Outcome], amount: str, *keys: str) -> list[Outcome]:
    rivals = defaultdict(list)
    for each in fitting:
        rivals[tuple(each.settings[key] for key in keys)].append(each)
    return [_cheapest(own, amount) for own in rivals.values()]


def _cheapest(rivals: Sequence[Outcome], amount: str) -> Outcome:
    """Return the way whose safe count costs least; in a tie, the one with the most headroom."""
    return min(rivals, key=lambda each: (each.figures[amount], -each.figures["headroom_pct"]))


def _is_undercut(best: Outcome, outcomes: Sequence[Outcome]) -> bool:
    """By a way whose own need is not known, but is known to be less."""
    return any(
        (each.figures["gpus_at_most"] or math.inf) < best.figures["gpus"]
        for each in outcomes
        if each.settings["device"] == best.settings["device"]
    )


class Prices:
    def __init__(self, given: Sequence[str] = ()) -> None:
        """Each is a number, or NAME=NUMBER with words of a device's name."""
        self._named: dict[str, float] = {}
        for each in given:
            name, _, amount = each.rpartition("=")
            if (name := column_key(name)) in self._named:
                raise InputError(f"--price-per-hour: {name or 'a plain price'} is given twice")
            self._named[name] = _amount(amount)

    def check(self, devices: Collection[str]) -> None:
        listed = "; ".join(sorted(devices))
        for name in self._named:
            priced = [device for device in devices if self._name_for(device) == name]
            if len(priced) > 1:
                raise InputError(
                    f"--price-per-hour: give each device its own, as NAME=PRICE, or choose a "
                    f"--study or --site. The devices are: {listed}"
                )
            if name and not priced:
                raise InputError(f"--price-per-hour: no device is {name!r:.80}. They are: {listed}")

    def of(self, way: SharingConfig) -> float | None:
        """With none given at all, the one with which it was measured."""
        if not self._named:
            return way.example.settings.get("price_per_hour") or None
        name = self._name_for(way.device)
        return None if name is None else self._named[name]

    def _name_for(self, device: str) -> str | None:
        """By whole words, since an A10 is no A100."""
        names = (
            name for name in self._named if f"_{name}_" in f"_{column_key(device)}_" or not name
        )
        return max(names, key=len, default=None)


def _amount(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 < amount <= 1e7:
        raise InputError(
            f"--price-per-hour: expected a number above 0, such as 2.5; got {text!r:.80}"
        )
    return amount


MAX_GROUPS = 200
DEFAULT_MIN_TAU_MINUTES = 60
_VERDICTS: Sequence[Verdict] = get_args(Verdict)


def size_fleet(
    demands: Sequence[Demand],
    sources: Sequence[Source],
    prices: Prices,
    min_tau_minutes: float = DEFAULT_MIN_TAU_MINUTES,
    command: str = "cotenant",
) -> list[Outcome]:
    """`sources` has the newest first. `command` begins each run that would fill a gap."""
    ways = find_ways(sources)
    groups = group_demands(demands, ways)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"past the limit of {MAX_GROUPS} combinations of model, lengths and SLO")
    ways = _relevant(ways, groups, command)
    name_apart(ways)
    prices.check({way.device for way in ways})
    fleets = [[size_part(group, way, min_tau_minutes) for group in groups] for way in ways]
    outcomes = [_outcome(parts, prices, command) for parts in (*fleets, *_mixtures(fleets))]
    return with_choices(outcomes)


def _relevant(
    ways: Sequence[SharingConfig], groups: Sequence[Group], command: str
) -> list[SharingConfig]:
    """Those that have served the models, in the kind of loop that is asked for if any has."""

    def serving(way: SharingConfig, group: Group) -> list[bool]:
        own = [each for each in way.measurements if each.work.model in (None, group.work.model)]
        return [each.work.is_closed == group.work.is_closed for each in own]

    for group in groups:
        if not any(serving(way, group) for way in ways):
            known = sorted({str(each.work.model) for way in ways for each in way.measurements})
            raise InputError(
                f"nothing has been measured of {group.work.model or 'any model'} with equal "
                f"tenants{f', only of {_listed(known)}' if known else ''}. Begin with: "
                f"{command} {gap_run(group, None)}"
            )
    in_this_loop = [way for way in ways if any(any(serving(way, each)) for each in groups)]
    kinds = {_kind(way) for way in in_this_loop}
    return [
        way
        for way in ways
        if way in in_this_loop or (_kind(way) not in kinds and any(serving(way, g) for g in groups))
    ]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)[:300]


def _kind(way: SharingConfig) -> tuple[str, str, int]:
    return way.example.mode, way.device, way.tenants


def _mixtures(fleets: Sequence[Sequence[Part]]) -> Iterator[list[Part]]:
    """Within a mode, each group may take the way that suits it, or else devices to itself."""
    modes = dict.fromkeys(_kind(p[0].way)[:2] for p in fleets if p[0].way.tenants > 1)
    for mode, device in modes:
        own = [parts for parts in fleets if _kind(parts[0].way)[:2] == (mode, device)]
        alone = [parts for parts in fleets if _kind(parts[0].way)[1:] == (device, 1)]
        chosen = [min(choices, key=_need) for choices in zip(*own, *alone, strict=True)]
        is_mixed = len({part.way for part in chosen}) > 1
        is_of_mode = any(part.way.example.mode == mode for part in chosen)
        fewest = min(sum(map(_need, parts)) for parts in own)
        if is_mixed and is_of_mode and sum(map(_need, chosen)) < fewest:
            yield chosen


def _need(part: Part) -> float:
    return (part.devices.value or math.inf) if part.verdict == "fits" else math.inf


def _outcome(parts: Sequence[Part], prices: Prices, command: str) -> Outcome:
    ways = list(dict.fromkeys(part.way for part in parts))
    way, is_mixed = max(ways, key=lambda each: each.tenants), len(ways) > 1
    settings = {
        "arm": " + ".join(each.name for each in ways),
        "mode": way.example.mode,
        "tenants": None if is_mixed else way.tenants,
        "device": way.device,
        "device_kind": way.example.device_kind,
        "basis": way.example.origin,
    }
    verdict = max((part.verdict for part in parts), key=_VERDICTS.index)
    measurements = [part.measurement for part in parts if part.measurement]
    gaps = (
        gap if part.way.example.origin != "measured" else f"{command} {gap}"
        for part in parts
        for gap in part.gap_runs
    )
    is_several = len(parts) > 1
    figures = {
        "verdict": verdict,
        **_amounts(parts, prices.of(way)),
        "tau_minutes": min(filter(None, (part.tau_minutes for part in parts)), default=None),
        "reason": "; ".join(
            f"{part.group.title}: " * is_several + part.reason
            for part in parts
            if part.verdict == verdict
        ),
        "caveats": _once(caveat for part in parts for caveat in part.caveats),
        "gap_runs": _once(gaps),
        "run_ids": _once(
            str(run.run_id) for each in measurements if each.source.is_stored for run in each.runs
        ),
        "credit": " | ".join(_once(each.source.credit or "" for each in measurements)) or None,
        "gpus_likely": total([Range(part.likely_devices) for part in parts]).value,
        **_allowances(parts),
    }
    return Outcome(settings, figures, [_part_row(part) for part in parts])


def _allowances(parts: Sequence[Part]) -> dict[str, float | None]:
    """Return what the count allows for. It has a confidence only if every group's count has."""
    safe = [part.safe for part in parts if part.safe]
    if len(safe) < len(parts):
        return {"confidence_pct": None, "margin_pct": None}
    return {
        "confidence_pct": _least([each.confidence_pct for each in safe]),
        "margin_pct": min(filter(None, (each.margin_pct for each in safe)), default=None),
    }


def _once(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def _amounts(parts: Sequence[Part], price: float | None) -> dict[str, Any]:
    devices = total([part.devices for part in parts])
    enough = total([Range(part.devices.value or part.devices_at_most) for part in parts]).value
    cost = devices.times(price)
    tightest = min(parts, key=lambda part: part.headroom_pct.value or 0)
    headroom = Range(*map(_least, zip(*(part.headroom_pct for part in parts), strict=True)))
    tokens_per_s = _tokens_per_s([part.group for part in parts])
    return {
        **devices.named("gpus"),
        "gpus_at_most": None if devices.value else enough,
        "replicas": total([Range(part.replicas) for part in parts]).value,
        **cost.named("cost_per_hour"),
        "cost_per_million_tokens": cost_per_million_tokens(cost.value, tokens_per_s),
        **total([part.power_w for part in parts]).times(24 / 1000).named("energy_kwh_per_day"),
        **headroom.named("headroom_pct"),
        "headroom_is_lower_bound": None if headroom.value is None else not tightest.has_limit,
    }


def _least(values: Sequence[float | None]) -> float | None:
    return None if None in values else min(value or 0 for value in values)


def _tokens_per_s(groups: Sequence[Group]) -> float | None:
    """A closed loop's depend on how fast it is served."""
    if any(group.work.is_closed or not group.work.output_tokens for group in groups):
        return None
    return sum(group.total_load * (group.work.output_tokens or 0) for group in groups)


def _part_row(part: Part) -> Row:
    group = part.group
    return {
        **group.work._asdict(),
        **group.goal.model_dump(include={"slo_ttft_ms", "slo_itl_ms", "slo_percentile"}),
        "models": int(group.counts.sum()),
        "total_load": group.total_load,
        "arm": part.way.name,
        "verdict": part.verdict,
        "gpus": part.devices.value,
        "replicas": part.replicas,
        **part.predicted,
    }
