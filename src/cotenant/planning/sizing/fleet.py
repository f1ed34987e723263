"""Sizes a fleet for a whole demand under each sharing configuration, and chooses among them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import column_key
from cotenant.planning.sizing.capacity import Range, total
from cotenant.planning.sizing.configurations import (
    Group,
    MeasurementSource,
    SharingConfig,
    disambiguate_names,
    find_configs,
    gap_run,
    group_demands,
)
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.device_counts import Part, size_part
from cotenant.planning.sizing.rows import (
    FitVerdict,
    FleetAmounts,
    FleetFigures,
    FleetSettings,
    GroupRow,
)
from cotenant.planning.sweep import Outcome
from cotenant.warehouse.formulas import cost_per_million_tokens

MAX_GROUPS = 200
DEFAULT_MIN_TAU_MINUTES = 60
_VERDICTS: Sequence[FitVerdict] = get_args(FitVerdict)


class Prices:
    """The hourly price of each kind of device, from the option `--price-per-hour`."""

    def __init__(self, given: Sequence[str] = ()) -> None:
        """Parse prices. Each is a number, or NAME=NUMBER with words of a device's name."""
        self._named: dict[str, float] = {}
        for each in given:
            name, _, amount = each.rpartition("=")
            if (name := column_key(name)) in self._named:
                raise InputError(f"--price-per-hour: {name or 'a plain price'} is given twice")
            self._named[name] = _amount(amount)

    def check(self, devices: Collection[str]) -> None:
        """Raise InputError if a price matches several device types, or a name matches none."""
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

    def of(self, config: SharingConfig) -> float | None:
        """Return the hourly price of a configuration's device, or None if it has none.

        If the user gave no prices at all, the price stored with the measured run is used.
        """
        if not self._named:
            return config.example.settings.get("price_per_hour") or None
        name = self._name_for(config.device)
        return None if name is None else self._named[name]

    def _name_for(self, device: str) -> str | None:
        """Return the longest NAME of the NAME=PRICE options that occurs in a device's name.

        Only whole words match, so that A10 does not match an A100.
        """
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


class _Fleet(NamedTuple):
    """The devices for a whole demand, under one configuration or a mix of several."""

    settings: FleetSettings
    figures: FleetFigures
    groups: list[GroupRow]


def size_fleet(
    demands: Sequence[Demand],
    sources: Sequence[MeasurementSource],
    prices: Prices,
    min_tau_minutes: float = DEFAULT_MIN_TAU_MINUTES,
    command: str = "cotenant",
) -> list[Outcome]:
    """Size a fleet for the demands under each configuration, and mark the ones to choose.

    `sources` are the measurements, the newest first. A fleet is risky if TTFT misses are predicted
    less than `min_tau_minutes` apart. `command` is the program name in suggested command lines.
    """
    by_config = size_parts(demands, sources, min_tau_minutes, command)
    prices.check({parts[0].config.device for parts in by_config})
    fleets = [_fleet(parts, prices, command) for parts in (*by_config, *_mixtures(by_config))]
    _mark_choices(fleets)
    return [Outcome(*fleet) for fleet in fleets]


def size_parts(
    demands: Sequence[Demand],
    sources: Sequence[MeasurementSource],
    min_tau_minutes: float = DEFAULT_MIN_TAU_MINUTES,
    command: str = "cotenant",
) -> list[list[Part]]:
    """Count the devices for each group of like models, under each measured configuration.

    The result has a list for each configuration, with an item for each group.
    """
    configs = find_configs(sources)
    groups = group_demands(demands, configs)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"past the limit of {MAX_GROUPS} combinations of model, lengths and SLO")
    configs = _relevant(configs, groups, command)
    disambiguate_names(configs)
    return [[size_part(group, config, min_tau_minutes) for group in groups] for config in configs]


def _relevant(
    configs: Sequence[SharingConfig], groups: Sequence[Group], command: str
) -> list[SharingConfig]:
    """Return the configurations that were measured with any of the demanded models.

    One that was measured only in an open loop when a closed one is wanted, or the reverse, is
    dropped if another of the same mode, device and tenants was measured as wanted. It raises
    InputError if some model has no measurement at all.
    """

    def serving(config: SharingConfig, group: Group) -> list[bool]:
        of_model = [
            each for each in config.measurements if each.work.model in (None, group.work.model)
        ]
        return [each.work.is_closed == group.work.is_closed for each in of_model]

    for group in groups:
        if not any(serving(config, group) for config in configs):
            known = sorted(
                {str(each.work.model) for config in configs for each in config.measurements}
            )
            raise InputError(
                f"nothing has been measured of {group.work.model or 'any model'} with equal "
                f"tenants{f', only of {_listed(known)}' if known else ''}. Begin with: "
                f"{command} {gap_run(group, None)}"
            )
    in_this_loop = [
        config for config in configs if any(any(serving(config, each)) for each in groups)
    ]
    kinds = {_kind(config) for config in in_this_loop}
    return [
        config
        for config in configs
        if config in in_this_loop
        or (_kind(config) not in kinds and any(serving(config, g) for g in groups))
    ]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)[:300]


def _kind(config: SharingConfig) -> tuple[str, str, int]:
    return config.example.mode, config.device, config.tenants


def _mixtures(fleets: Sequence[Sequence[Part]]) -> Iterator[list[Part]]:
    """Yield the fleets that save devices by mixing several configurations of one mode.

    Each group of models takes the configuration of that mode that needs the fewest devices, or else
    unshared devices. A mix is yielded only if it beats every single configuration of the mode.
    """
    modes = dict.fromkeys(_kind(p[0].config)[:2] for p in fleets if p[0].config.tenants > 1)
    for mode, device in modes:
        of_mode = [parts for parts in fleets if _kind(parts[0].config)[:2] == (mode, device)]
        alone = [parts for parts in fleets if _kind(parts[0].config)[1:] == (device, 1)]
        chosen = [
            min(choices, key=_devices_needed) for choices in zip(*of_mode, *alone, strict=True)
        ]
        is_mixed = len({part.config for part in chosen}) > 1
        is_of_mode = any(part.config.example.mode == mode for part in chosen)
        fewest = min(sum(map(_devices_needed, parts)) for parts in of_mode)
        if is_mixed and is_of_mode and sum(map(_devices_needed, chosen)) < fewest:
            yield chosen


def _devices_needed(part: Part) -> float:
    return (part.devices.value or math.inf) if part.verdict == "fits" else math.inf


def _fleet(parts: Sequence[Part], prices: Prices, command: str) -> _Fleet:
    """Add up the devices, cost and energy of all groups of models into one fleet's result.

    The fleet gets the worst verdict of any group.
    """
    configs = list(dict.fromkeys(part.config for part in parts))
    config, is_mixed = max(configs, key=lambda each: each.tenants), len(configs) > 1
    settings: FleetSettings = {
        "arm": " + ".join(each.name for each in configs),
        "mode": config.example.mode,
        "tenants": None if is_mixed else config.tenants,
        "device": config.device,
        "device_kind": config.example.device_kind,
        "basis": config.example.origin,
    }
    verdict = max((part.verdict for part in parts), key=_VERDICTS.index)
    measurements = [part.measurement for part in parts if part.measurement]
    gaps = (
        gap if part.config.example.origin != "measured" else f"{command} {gap}"
        for part in parts
        for gap in part.gap_runs
    )
    is_several = len(parts) > 1
    # The fleet has a confidence or a margin only if every group has a safe load.
    safe = [part.safe for part in parts if part.safe] if all(p.safe for p in parts) else []
    figures: FleetFigures = {
        "verdict": verdict,
        **_amounts(parts, prices.of(config)),
        "tau_minutes": min(filter(None, (part.tau_minutes for part in parts)), default=None),
        "reason": "; ".join(
            f"{part.group.title}: " * is_several + str(part.reason)
            for part in parts
            if part.verdict == verdict
        ),
        "caveats": _distinct(caveat for part in parts for caveat in part.caveats),
        "gap_runs": _distinct(gaps),
        "run_ids": _distinct(
            str(run.run_id) for each in measurements if each.source.is_stored for run in each.runs
        ),
        "credit": " | ".join(_distinct(each.source.credit or "" for each in measurements)) or None,
        "gpus_likely": total([Range(part.likely_devices) for part in parts]).value,
        "confidence_pct": _least([each.confidence_pct for each in safe]) if safe else None,
        "margin_pct": min(filter(None, (each.margin_pct for each in safe)), default=None),
        "best_of_mode": False,
        "recommended": False,
    }
    return _Fleet(settings, figures, [_part_row(part) for part in parts])


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def _amounts(parts: Sequence[Part], price: float | None) -> FleetAmounts:
    devices = total([part.devices for part in parts])
    enough = total([Range(part.devices.value or part.devices_at_most) for part in parts]).value
    cost = devices.times(price)
    tightest = min(parts, key=lambda part: part.headroom_pct.value or 0)
    headroom = Range(*map(_least, zip(*(part.headroom_pct for part in parts), strict=True)))
    energy_kwh = total([part.power_w for part in parts]).times(24 / 1000)
    tokens_per_s = _tokens_per_s([part.group for part in parts])
    return {
        "gpus": devices.value,
        "gpus_low": devices.low,
        "gpus_high": devices.high,
        "gpus_at_most": None if devices.value else enough,
        "replicas": total([Range(part.replicas) for part in parts]).value,
        "cost_per_hour": cost.value,
        "cost_per_hour_low": cost.low,
        "cost_per_hour_high": cost.high,
        "cost_per_million_tokens": cost_per_million_tokens(cost.value, tokens_per_s),
        "energy_kwh_per_day": energy_kwh.value,
        "energy_kwh_per_day_low": energy_kwh.low,
        "energy_kwh_per_day_high": energy_kwh.high,
        "headroom_pct": headroom.value,
        "headroom_pct_low": headroom.low,
        "headroom_pct_high": headroom.high,
        "headroom_is_lower_bound": None if headroom.value is None else not tightest.has_limit,
    }


def _least(values: Sequence[float | None]) -> float | None:
    """Return the smallest value, or None if any is unknown."""
    return None if None in values else min(value or 0 for value in values)


def _tokens_per_s(groups: Sequence[Group]) -> float | None:
    """Return the output tokens per second that the demand asks for, or None if unknown.

    It is unknown for a closed loop, whose tokens depend on how fast it is served.
    """
    if any(group.work.is_closed or not group.work.output_tokens for group in groups):
        return None
    return sum(group.total_load * (group.work.output_tokens or 0) for group in groups)


def _part_row(part: Part) -> GroupRow:
    group = part.group
    return {
        "model": group.work.model,
        "input_tokens": group.work.input_tokens,
        "output_tokens": group.work.output_tokens,
        "burstiness": group.work.burstiness,
        "slo_ttft_ms": group.goal.slo_ttft_ms,
        "slo_itl_ms": group.goal.slo_itl_ms,
        "slo_percentile": group.goal.slo_percentile,
        "models": int(group.counts.sum()),
        "total_load": group.total_load,
        "arm": part.config.name,
        "verdict": part.verdict,
        "gpus": part.devices.value,
        "replicas": part.replicas,
        **part.predicted,
    }


def _mark_choices(fleets: Sequence[_Fleet]) -> None:
    """Mark the best fleet of each mode, and the recommended ones.

    Fleets of different devices are compared only by cost, never by their counts.
    """
    fitting = [fleet for fleet in fleets if fleet.figures["verdict"] == "fits"]
    is_priced = all(fleet.figures["cost_per_hour"] for fleet in fitting)
    for fleet in _cheapest_by(fitting, is_priced, "mode", "device"):
        fleet.figures["best_of_mode"] = True
    for fleet in _cheapest_by(fitting, is_priced, "device_kind" if is_priced else "device"):
        fleet.figures["recommended"] = not _is_undercut(fleet, fleets)


def _cheapest_by(fitting: Sequence[_Fleet], is_priced: bool, *keys: str) -> list[_Fleet]:
    """Return the cheapest fleet for each combination of the settings `keys`, such as the mode.

    Without prices it is the one with the fewest devices. More headroom breaks a tie.
    """

    def expense(fleet: _Fleet) -> tuple[float, float]:
        amount = fleet.figures["cost_per_hour"] if is_priced else fleet.figures["gpus"]
        return amount or math.inf, -(fleet.figures["headroom_pct"] or 0)

    rivals = defaultdict(list)
    for fleet in fitting:
        rivals[tuple(fleet.settings.get(key) for key in keys)].append(fleet)
    return [min(alike, key=expense) for alike in rivals.values()]


def _is_undercut(best: _Fleet, fleets: Sequence[_Fleet]) -> bool:
    """Tell whether another fleet is known to need fewer devices of the same type than `best`.

    Only fleets that have an upper bound in place of an exact count are checked.
    """
    return any(
        (fleet.figures["gpus_at_most"] or math.inf) < (best.figures["gpus"] or 0)
        for fleet in fleets
        if fleet.settings["device"] == best.settings["device"]
    )
