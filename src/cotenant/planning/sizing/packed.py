"""Packs unlike services under each sharing mode and across all, and says what is left to run."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from cotenant.common.text import listed
from cotenant.config.catalogue import Catalogue
from cotenant.config.identity import FLEET_DAG_ID
from cotenant.planning.sizing.choices import cheapest, mark_choices
from cotenant.planning.sizing.configurations import MeasurementSource, run_words
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.layout import (
    CardType,
    Instance,
    Label,
    Mix,
    NeededRun,
    Packing,
    Replica,
)
from cotenant.planning.sizing.layout_rows import layout_figures
from cotenant.planning.sizing.mixes import MixResult, judge_mix, run_params
from cotenant.planning.sizing.packing import pack
from cotenant.planning.sizing.prices import Prices
from cotenant.planning.sizing.profiles import find_replicas
from cotenant.planning.sizing.rows import (
    FitVerdict,
    Fleet,
    FleetAmounts,
    FleetFigures,
    FleetSettings,
    GroupRow,
)
from cotenant.planning.sweep import Outcome
from cotenant.study.verdict.wording import Reason, ReasonCode
from cotenant.warehouse.formulas import cost_per_million_tokens

# After a miss, a replica is relied on for this part of the load at which it missed.
_KEPT_AFTER_MISS = 0.75
# More demands than this are too many to spell out in a suggested command.
_MOST_SPELLED_OUT = 5


class PackReason(ReasonCode):
    """Why a packed fleet fits, is risky or has no count of devices."""

    VERIFIED = "each of its mixes has run at the planned load, and met every SLO"
    PREDICTED = "it is predicted from each service alone, and {count} of its mixes must still run"
    FROM_TABLE = "every replica's latency in the table is within its service's SLO"
    NEIGHBOURS_UNKNOWN = (
        "it is predicted from each service alone, but under {modes} neighbours take each other's "
        "compute, which only a run of the mix can show"
    )
    UNKNOWN = "{service}: {why}"
    IMPOSSIBLE = "{service} cannot be served: {why}"
    MIX_MISSED = "{service} missed its SLO at a share of {share:.3g} under {card} ({why})"


class FleetPlan(NamedTuple):
    """The packed fleets for a demand, and the runs that must come next to verify the cheapest."""

    outcomes: list[Outcome]
    needed_runs: list[NeededRun]
    stage: Literal["profile", "verify"] | None
    # The label of the cheapest fleet. If there is none, `failure` says why.
    label: Label | None
    failure: str | None = None
    # The misses of stored mixes, after each of which the services were packed again.
    misses: Sequence[str] = ()


@dataclass
class _Way:
    """One packing of all the services, on some of the card types."""

    cards: Sequence[CardType]
    packing: Packing | None = None
    # What the stored runs show of each of the packing's mixes that is not a spare.
    results: list[tuple[Mix, MixResult | None]] = field(default_factory=list)
    # The misses of earlier packings, which this one avoids.
    misses: list[Reason] = field(default_factory=list)
    refuting_run_ids: list[str] = field(default_factory=list)
    # The services that have no replica on these cards, if there is no packing.
    unserved: list[int] = field(default_factory=list)

    @property
    def unverified(self) -> list[Mix]:
        return [mix for mix, result in self.results if result is None]


def plan_fleet(
    catalogue: Catalogue,
    demands: Sequence[Demand],
    cards: Sequence[CardType],
    sources: Sequence[MeasurementSource],
    prices: Prices,
    spares: int = 0,
    duration_s: int | None = None,
    given_up: Collection[NeededRun] = (),
) -> FleetPlan:
    """Pack the demands from the stored runs, and list the runs that the cheapest fleet lacks.

    Profiles come first. Once there are enough, the runs are the mixes that have not been verified,
    each of which lasts at least `duration_s`. Profiles that were `given_up` are not waited for.
    """
    packer = StoredRunsPacker(catalogue, demands, cards, sources, prices, spares, given_up)
    fleets = packer.fleets()
    mark_choices(fleets)
    best = cheapest([fleet for fleet in fleets if fleet.figures["gpus"]])
    plan = FleetPlan(
        outcomes=[Outcome(*fleet) for fleet in fleets],
        needed_runs=[],
        stage=None,
        label="predicted" if best else None,
        misses=list(dict.fromkeys(packer.misses)),
    )
    if needed := packer.candidates.needed_runs:
        return plan._replace(needed_runs=needed, stage="profile")
    if not best:
        reasons = dict.fromkeys(fleet.figures["reason"] for fleet in fleets)
        return plan._replace(failure="; ".join(reasons))
    mixes = (Mix.model_validate(each) for fleet in best for each in fleet.figures["mixes"] or ())
    unverified = [mix for mix in mixes if mix.instances and mix.label != "verified"]
    runs = [
        NeededRun(f"mix{number}", mix.card.mode, run_params(mix, demands, duration_s))
        for number, mix in enumerate(unverified, start=1)
    ]
    return (
        plan._replace(needed_runs=runs, stage="verify") if runs else plan._replace(label="verified")
    )


def fleets_from_table(
    demands: Sequence[Demand],
    cards: Sequence[CardType],
    replicas: Sequence[Replica],
    prices: Prices,
    spares: int,
) -> list[Fleet]:
    """Pack the demands from a table of profiles, on each type of card and across all of them."""

    def way_on(chosen: Sequence[CardType]) -> _Way:
        return _packed(demands, chosen, replicas, spares, splits_evenly=False)

    ways = _distinct_ways([way_on(each) for each in _card_choices(_priced(cards, prices))])
    return [
        _fleet(way, demands, "fits", PackReason.FROM_TABLE.of())
        if way.packing
        else _fleet(way, demands, "misses_slo", _not_in_table(way, demands))
        for way in ways
    ]


def _not_in_table(way: _Way, demands: Sequence[Demand]) -> Reason:
    services = _some([demands[index].label for index in way.unserved])
    return PackReason.IMPOSSIBLE.of(service=services, why="no row of this card is within the SLO")


class StoredRunsPacker:
    """Packs a demand from the profiles in stored runs, and avoids the mixes that have missed."""

    def __init__(
        self,
        catalogue: Catalogue,
        demands: Sequence[Demand],
        cards: Sequence[CardType],
        sources: Sequence[MeasurementSource],
        prices: Prices,
        spares: int,
        given_up: Collection[NeededRun] = (),
    ) -> None:
        self._demands, self._spares = demands, spares
        self._judge = partial(judge_mix, catalogue, demands=demands, sources=sources)
        self._cards = _priced(cards, prices)
        self.candidates = find_replicas(catalogue, demands, self._cards, sources, given_up)
        self.misses: list[str] = []

    def fleets(self, command: str = "cotenant") -> list[Fleet]:
        """Return a fleet for each card type, and one across them if that is cheaper.

        `command` is the program name in suggested command lines.
        """
        ways = _distinct_ways([self._way_on(each) for each in _card_choices(self._cards)])
        fleets = [_fleet(way, self._demands, *self._verdict(way)) for way in ways]
        verified = [way.packing.cost for way in ways if way.packing and not way.unverified]
        for way, fleet in zip(ways, fleets, strict=True):
            may_be_best = way.unverified and _rank(way)[0] < min(verified, default=math.inf)
            if may_be_best or fleet.figures["verdict"] == "not_measured":
                fleet.figures["gap_runs"] = [f"{command} {fleet_run(self._demands, way.cards)}"]
        return fleets

    def _way_on(self, cards: Sequence[CardType]) -> _Way:
        """Pack on these cards, and pack again for as long as a stored run refutes a mix.

        Each pass takes load from the replica that missed, so the same mix never comes back.
        """
        replicas = list(self.candidates.replicas)
        misses: list[Reason] = []
        run_ids: list[str] = []
        while True:
            way = _packed(self._demands, cards, replicas, self._spares, splits_evenly=True)
            way.misses, way.refuting_run_ids = misses, run_ids
            way.results = [(mix, self._judge(mix)) for mix, _ in way.results]
            refuted = [(mix, result) for mix, result in way.results if result and result.misses]
            if not refuted:
                self.misses += map(str, misses)
                return way
            for mix, result in refuted:
                run_ids += result.run_ids
                for place, why in result.misses.items():
                    missed = mix.instances[place]
                    demand = self._demands[missed.replica.service]
                    replicas = _after_miss(replicas, missed, demand)
                    misses.append(
                        PackReason.MIX_MISSED.of(
                            service=demand.label, share=missed.share, card=mix.card.name, why=why
                        )
                    )

    def _verdict(self, way: _Way) -> tuple[FitVerdict, Reason]:
        if not way.packing:
            return self._why_unserved(way)
        if not way.unverified:
            return "fits", PackReason.VERIFIED.of()
        contended = [m for m in way.unverified if len(m.instances) > 1 and not m.card.caps_compute]
        if contended:
            modes = listed(dict.fromkeys(mix.card.name for mix in contended))
            return "risky", PackReason.NEIGHBOURS_UNKNOWN.of(modes=modes)
        return "fits", PackReason.PREDICTED.of(count=len(way.unverified))

    def _why_unserved(self, way: _Way) -> tuple[FitVerdict, Reason]:
        """Say why a service has no replica. One that cannot meet its SLO is named first."""
        refusals, had_replicas = self.candidates.refusals, self.candidates.replicas
        names = [card.name for card in way.cards]
        for index in way.unserved:
            label = self._demands[index].label
            if any(each.service == index and each.card in names for each in had_replicas):
                why = "it missed its SLO in every mix that was run"
                return "misses_slo", PackReason.IMPOSSIBLE.of(service=label, why=why)
            if all((index, name) in refusals for name in names):
                why = "; ".join(dict.fromkeys(str(refusals[index, name]) for name in names))
                return "misses_slo", PackReason.IMPOSSIBLE.of(service=label, why=why)
        unknowns, first = self.candidates.unknowns, way.unserved[0]
        why = next(unknowns[first, name] for name in names if (first, name) in unknowns)
        alike = [i for i in way.unserved if any(unknowns.get((i, n)) == why for n in names)]
        services = _some([self._demands[index].label for index in alike])
        return "not_measured", PackReason.UNKNOWN.of(service=services, why=why)


def fleet_run(demands: Sequence[Demand], cards: Sequence[CardType] = ()) -> str:
    """Return the arguments of the `cotenant` command that would profile, pack and verify."""
    services: object = "YOUR_FILE_OF_SERVICES"
    if len(demands) <= _MOST_SPELLED_OUT:
        services = [each.model_dump(mode="json", exclude_defaults=True) for each in demands]
    sites = list(dict.fromkeys(card.params.get("site") for card in cards))
    params = {
        "site": sites[0] if len(sites) == 1 else sites or None,
        "modes": list(dict.fromkeys(card.mode for card in cards)) or None,
        "services": services,
    }
    return run_words(params, FLEET_DAG_ID)


def _priced(cards: Sequence[CardType], prices: Prices) -> list[CardType]:
    return [
        card.model_copy(update={"price_per_hour": prices.of(card.device, card.price_per_hour)})
        for card in cards
    ]


def _card_choices(cards: Sequence[CardType]) -> Iterator[list[CardType]]:
    """Yield each card type with the unshared type of its device, and then all that can be compared.

    Unlike devices are compared only by cost, so they are combined only if all have a price.
    """
    for card in cards:
        unshared = [each for each in cards if each.shares == "whole" and each.device == card.device]
        yield [card] if card.shares == "whole" else [card, *unshared[:1]]
    is_priced = all(card.price_per_hour for card in cards)
    rivals: dict[str, list[CardType]] = {}
    for card in cards:
        rivals.setdefault(card.device_kind if is_priced else card.device, []).append(card)
    for alike in rivals.values():
        if sum(each.shares != "whole" for each in alike) > 1 or len({c.device for c in alike}) > 1:
            yield alike


def _packed(
    demands: Sequence[Demand],
    cards: Sequence[CardType],
    replicas: Sequence[Replica],
    spares: int,
    splits_evenly: bool,
) -> _Way:
    names = {card.name for card in cards}
    usable = [each for each in replicas if each.card in names]
    if unserved := sorted(set(range(len(demands))) - {each.service for each in usable}):
        return _Way(cards, unserved=unserved)
    packing = pack(demands, cards, usable, splits_evenly=splits_evenly, spares=spares)
    return _Way(cards, packing, [(mix, None) for mix in packing.mixes if mix.instances])


def _after_miss(replicas: Sequence[Replica], missed: Instance, demand: Demand) -> list[Replica]:
    """Return the replicas that can still be relied on, after an instance has missed its SLO.

    The service must take a larger share of that card type, since less load may not shorten its
    latency. Only where there is none does it keep its share, with less load on each replica.
    """
    others, lowered = [], []
    for each in replicas:
        if (each.service, each.card) != (missed.replica.service, missed.replica.card):
            others.append(each)
            continue
        most = _KEPT_AFTER_MISS * missed.load * max(1, each.share / missed.share)
        most = most if demand.rate else math.floor(most)
        if most:
            lowered.append(each.model_copy(update={"safe_load": min(each.safe_load, most)}))
    larger = [each for each in lowered if each.share > missed.share]
    return others + (larger or lowered)


def _distinct_ways(ways: Sequence[_Way]) -> list[_Way]:
    """Drop each way that uses the same card types as an earlier one, unless it is better."""
    kept: dict[frozenset[str], _Way] = {}
    for way in ways:
        names = frozenset(card.name for card in _cards_in_use(way))
        if names not in kept or _rank(way) < _rank(kept[names]):
            kept[names] = way
    return list(kept.values())


def _rank(way: _Way) -> tuple[float, bool]:
    return round(way.packing.cost, 9) if way.packing else math.inf, bool(way.unverified)


def _cards_in_use(way: _Way) -> list[CardType]:
    """Return the card types that a way's packing uses, or all that it could if it has none."""
    used = {mix.card.name for mix, _ in way.results}
    return [card for card in way.cards if card.name in used or not used]


def _fleet(way: _Way, demands: Sequence[Demand], verdict: FitVerdict, reason: Reason) -> Fleet:
    """Turn a packing into a row of the result, with a group for each service."""
    cards = _cards_in_use(way)
    sharing = [card for card in cards if card.shares != "whole"] or cards
    tenants = {len(mix.instances) for mix, _ in way.results}
    settings: FleetSettings = {
        "arm": " + ".join(card.name for card in cards),
        "mode": " + ".join(dict.fromkeys(card.mode for card in sharing)),
        "tenants": tenants.pop() if len(tenants) == 1 else None,
        "device": " + ".join(dict.fromkeys(card.device for card in cards)),
        "device_kind": cards[0].device_kind,
        "basis": cards[0].basis,
    }
    replicas = [each.replica for mix, _ in way.results for each in mix.instances]
    passes = [result for _, result in way.results if result]
    run_ids = [each for found in (*replicas, *passes) for each in found.run_ids]
    figures: FleetFigures = {
        "verdict": verdict,
        **_amounts(way, demands),
        "tau_minutes": None,
        "reason": str(reason),
        "caveats": list(dict.fromkeys(_caveats(way, demands))),
        "gap_runs": [],
        "run_ids": list(dict.fromkeys(run_ids + way.refuting_run_ids)),
        "credit": None,
        "gpus_likely": None,
        "confidence_pct": None,
        "margin_pct": None,
        "error_pct": max(filter(None, (each.error_pct for each in replicas)), default=None),
        "optimality_gap_pct": round(way.packing.gap_pct, 2) if way.packing else None,
        "best_of_mode": False,
        "recommended": False,
        **layout_figures(_labelled_mixes(way), demands),
    }
    placed: dict[int, list[_Placed]] = {index: [] for index in range(len(demands))}
    for mix, result in way.results:
        for place, each in enumerate(mix.instances):
            latencies = result.latencies_ms[place] if result else {}
            placed[each.replica.service].append(_Placed(each, mix.cards, latencies))
    groups = [_group(demands[i], own, settings["arm"], verdict) for i, own in placed.items()]
    return Fleet(settings, figures, groups)


def _labelled_mixes(way: _Way) -> list[Mix]:
    """Return a way's mixes, each with the runs that have verified it, and then its spares."""
    spares = [mix for mix in way.packing.mixes if not mix.instances] if way.packing else []
    return [
        mix.model_copy(update={"label": "verified", "run_ids": result.run_ids}) if result else mix
        for mix, result in way.results
    ] + spares


def _amounts(way: _Way, demands: Sequence[Demand]) -> FleetAmounts:
    amounts: Any = dict.fromkeys(FleetAmounts.__annotations__)
    if not way.packing:
        return FleetAmounts(**amounts)
    mixes = way.packing.mixes
    cost = None
    if all(mix.card.price_per_hour for mix in mixes):
        cost = sum(mix.cards * (mix.card.price_per_hour or 0) for mix in mixes)
    servers = [
        each
        for mix in mixes
        for each in mix.instances
        if demands[each.replica.service].kind != "batch"
    ]
    room = min((each.replica.safe_load / each.load for each in servers), default=None)
    return FleetAmounts(
        **amounts
        | {
            "gpus": way.packing.cards,
            "replicas": sum(mix.cards * len(mix.instances) for mix in mixes),
            "cost_per_hour": cost,
            "cost_per_million_tokens": cost_per_million_tokens(cost, _tokens_per_s(mixes, demands)),
            "headroom_pct": None if room is None else round(max(0, 100 * (room - 1)), 2),
            # Packing again may make room for more on the same cards.
            "headroom_is_lower_bound": None if room is None else True,
        }
    )


def _tokens_per_s(mixes: Sequence[Mix], demands: Sequence[Demand]) -> float | None:
    """Return the output tokens per second, or None unless every service is chat at a rate."""
    tokens = [
        mix.cards * each.load * each.replica.settings.get("output_tokens", 0)
        if demands[each.replica.service].rate and not each.replica.settings.get("dataset")
        else 0
        for mix in mixes
        for each in mix.instances
    ]
    return sum(tokens) if all(tokens) else None


def _caveats(way: _Way, demands: Sequence[Demand]) -> Iterator[str]:
    yield from (f"it was packed again because {miss}" for miss in way.misses)
    guessed = (
        demands[each.replica.service].label
        for mix in way.unverified
        for each in mix.instances
        if not each.replica.is_measured
    )
    if names := list(dict.fromkeys(guessed)):
        yield f"the speed at the planned share is predicted from other shares for {_some(names)}"
    few = (name for _, result in way.results if result for name in result.too_few_requests)
    if names := list(dict.fromkeys(few)):
        yield f"even the longest run had too few requests for the percentile of {_some(names)}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_SPELLED_OUT
    return listed([*names[:_MOST_SPELLED_OUT], *[f"{more} more"] * (more > 0)])


class _Placed(NamedTuple):
    """An instance of a service, how many cards have it, and its latencies when it was verified."""

    instance: Instance
    cards: int
    latencies_ms: Mapping[str, float]


def _group(demand: Demand, placed: Sequence[_Placed], arm: str, verdict: FitVerdict) -> GroupRow:
    settings = placed[0].instance.replica.settings if placed else {}
    row: GroupRow = {
        "service": demand.label,
        "model": demand.model or settings.get("model"),
        "input_tokens": settings.get("input_tokens", demand.input_tokens),
        "output_tokens": settings.get("output_tokens", demand.output_tokens),
        "burstiness": demand.work.burstiness,
        "slo_ttft_ms": demand.slo_ttft_ms,
        "slo_itl_ms": demand.slo_itl_ms,
        "slo_latency_ms": demand.slo_latency_ms,
        "slo_percentile": demand.slo_percentile,
        "models": demand.count,
        "total_load": 0 if demand.kind == "batch" else demand.count * demand.load,
        "arm": arm,
        "verdict": verdict,
        "gpus": round(sum(each.cards * each.instance.share for each in placed), 6) or None,
        "replicas": sum(each.cards for each in placed) or None,
    }
    if not placed or demand.kind == "batch":
        return row
    busiest = max((each.instance for each in placed), key=lambda e: e.load / e.replica.safe_load)

    def verified(name: str) -> float | None:
        found = [each.latencies_ms.get(name) for each in placed]
        return None if None in found else max(filter(None, found), default=None)

    return row | {
        "capacity_per_replica": busiest.replica.likely_load,
        "safe_load_per_replica": busiest.replica.safe_load,
        "load_per_replica": busiest.load,
        "verified_ttft_ms": verified("ttft"),
        "verified_itl_ms": verified("itl"),
        "verified_latency_ms": verified("latency"),
    }
