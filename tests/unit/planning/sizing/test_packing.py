"""Packings are checked by rules of the tests' own, such as MIG's start positions."""

import math
import random
from collections import Counter, defaultdict
from functools import cache
from itertools import combinations_with_replacement, product

import pytest

from cotenant.benchmark.plan.mig_layouts import is_legal, layout_for, share_for, shares_for
from cotenant.common.errors import InputError
from cotenant.config.devices import known_cards
from cotenant.planning.cards import site_for_card
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.layout import CardType, Replica
from cotenant.planning.sizing.packing import slots
from cotenant.planning.sizing.packing.packer import list_cards, pack

MIG_CARDS = [name for name, card in known_cards().items() if "mig_profiles" in card]
# What `nvidia-smi mig -lgipp` lists, in the order of a card's profiles: the starts, and the size.
SEVEN_SLICES = [(range(7), 1), ((0, 2, 4, 6), 2), ((0, 2, 4), 2), ((0, 4), 4), ((0,), 4), ((0,), 8)]
PLACEMENTS = {
    "a30": [((0, 1, 2, 3), 1), ((0, 2), 2), ((0,), 4)],
    "rtx-pro-6000": [((0, 3, 6, 9), 3), ((0, 6), 6), ((0,), 12)],
}
LEVELS = ["none", "crashes", "slowdowns"]


@cache
def device(name):
    return site_for_card(name).device


@cache
def can_place(card, profiles, taken=frozenset()):
    if not profiles:
        return True
    at = device(card).mig_profiles.index(profiles[-1])
    starts, size = PLACEMENTS.get(card, SEVEN_SLICES)[at]
    spans = (frozenset(range(start, start + size)) for start in starts)
    return any(not span & taken and can_place(card, profiles[:-1], taken | span) for span in spans)


def card_type(shares, on="a100-80gb", **others):
    facts = {"name": f"{shares} {on}", "mode": shares, "caps_compute": True}
    if shares == "mig_profiles":
        facts |= {"memory_mib": device(on).memory_mib, "mig_profiles": device(on).mig_profiles}
    return CardType(shares=shares, device=on, device_kind="gpu", **facts | others)


def demand(rate=None, **others):
    return Demand(rate=rate, slo_latency_ms=100, **others)


def replica(service, card, size, safe_load):
    """Return a replica whose size is a share, or the index of a MIG profile."""
    profile = card.mig_profiles[size] if card.mig_profiles else None
    share = share_for(device(card.device), profile) if profile else size
    return Replica(
        service=service, card=card.name, share=share, mig_profile=profile, safe_load=safe_load
    )


def fits(card, replicas, demands):
    """Tell whether one card can hold these replicas."""
    needs = [demands[each.service] for each in replicas]
    if len(replicas) <= 1:
        return True
    if len(replicas) > card.max_tenants or card.shares == "whole":
        return False
    if any(LEVELS.index(each.isolation) > LEVELS.index(card.isolation) for each in needs):
        return False
    if card.shares == "mig_profiles":
        return can_place(card.device, tuple(each.mig_profile for each in replicas))
    if card.shares == "equal_parts":
        return len(replicas) * max(each.share for each in replicas) <= 1 + 1e-9
    return sum(each.share for each in replicas) <= 1 + 1e-9


def price(card, cards):
    return card.price_per_hour if all(each.price_per_hour for each in cards) else 1


def check(packing, demands, cards, splits_evenly, spares=0):
    copies, empty = defaultdict(list), Counter()
    for card, _, tenants in list_cards(packing.mixes):
        instances = [each.instance for each in tenants]
        shares = [each.share for each in instances]
        assert fits(card, [each.replica for each in instances], demands)
        assert sum(shares) <= 1 + 1e-9
        assert all(each.replica.card == card.name for each in instances)
        if card.shares == "mig_profiles":
            planned = [each.replica.mig_profile for each in instances]
            assert layout_for(device(card.device), shares) == planned
        else:
            assert all(each.share >= each.replica.share - 1e-9 for each in instances)
        assert card.shares != "equal_parts" or len(set(shares)) <= 1
        empty[card.device] += not tenants
        for instance, copy in tenants:
            assert 0 < instance.load <= instance.replica.safe_load
            copies[instance.replica.service, copy].append(instance)
    assert set(empty.values()) == {spares}
    assert set(copies) == {(at, n) for at, each in enumerate(demands) for n in range(each.count)}
    for (service, _), instances in copies.items():
        total = sum(each.load for each in instances)
        if rate := demands[service].rate:
            assert total == pytest.approx(rate)
            busy = [each.load / each.replica.safe_load for each in instances]
            assert max(busy) == pytest.approx(min(busy))
        else:
            assert total >= demands[service].concurrency
            assert all(each.load == int(each.load) for each in instances)
        if splits_evenly:
            first = instances[0]
            assert all((e.replica, e.load) == (first.replica, first.load) for e in instances)
    paid = sum(mix.cards * price(mix.card, cards) for mix in packing.mixes)
    assert 0 < packing.lower_bound <= packing.cost == pytest.approx(paid)


def brute_force(demands, cards, replicas, splits_evenly, spares):
    """Return the least cost, by trying every set of replicas on every set of cards."""
    types = {card.name: card for card in cards}

    def covers(service, need):
        takes = {
            at: each.safe_load if need.rate else math.floor(each.safe_load)
            for at, each in enumerate(replicas)
            if each.service == service
        }
        for count in range(1, math.ceil(need.load / min(takes.values())) + 1):
            for chosen in combinations_with_replacement(takes, count):
                loads = [takes[at] for at in chosen]
                is_least = sum(loads) >= need.load > sum(loads) - min(loads)
                if is_least and not (splits_evenly and len(set(chosen)) > 1):
                    yield chosen

    @cache
    def least_cost(items):
        if not items:
            return 0
        card, costs = types[replicas[items[0]].card], []
        others = [at for at in items[1:] if replicas[at].card == card.name]
        for mask in product((False, True), repeat=len(others)):
            together = [items[0], *(at for at, is_in in zip(others, mask, strict=True) if is_in)]
            if fits(card, [replicas[at] for at in together], demands):
                left = Counter(items) - Counter(together)
                costs.append(price(card, cards) + least_cost(tuple(sorted(left.elements()))))
        return min(costs)

    def cost(chosen):
        items = tuple(sorted(at for cover in chosen for at in cover))
        used = {(card := types[replicas[at].card]).device: price(card, cards) for at in items}
        return least_cost(items) + spares * sum(used.values())

    ways = [list(covers(at, each)) for at, each in enumerate(demands) for _ in range(each.count)]
    return min(map(cost, product(*ways)))


def random_case(draw, services, most_count, most_load):
    prices = {"a100-80gb": draw.choice([None, 2, 2.7]), "a30": draw.choice([1, 1.3])}
    kinds = list(product(("whole", "any", "equal_parts", "mig_profiles"), prices))
    cards = [
        card_type(
            shares,
            on,
            price_per_hour=prices[on],
            max_tenants=draw.choice([2, 3, 32, 32]),
            isolation=draw.choice(LEVELS),
        )
        for shares, on in draw.sample(kinds, draw.randint(1, 3))
    ]
    sizes = {"whole": [1], "any": [0.1, 0.25, 1 / 3, 0.4, 0.5, 0.6, 0.75, 1]}
    sizes["equal_parts"] = [1 / 2, 1 / 3, 1 / 4]
    demands, replicas = [], []
    for service in range(services):
        load = {draw.choice(["rate", "rate", "concurrency"]): draw.randint(1, most_load)}
        isolation = draw.choice(["none"] * 6 + LEVELS)
        demands.append(demand(**load, count=draw.randint(1, most_count), isolation=isolation))
        for card in draw.choices(cards, k=draw.randint(1, 3)):
            size = draw.choice(sizes.get(card.shares) or range(len(card.mig_profiles)))
            replicas.append(replica(service, card, size, draw.choice([3, 3.5, 4, 6, 9])))
    return demands, cards, replicas


@pytest.mark.parametrize("name", MIG_CARDS)
def test_every_layout_that_can_be_placed_is_legal_and_has_shares_that_give_it(name):
    card = device(name)
    for count in range(1, 9):
        for layout in combinations_with_replacement(card.mig_profiles, count):
            assert is_legal(card, layout) == can_place(name, layout), layout
            if can_place(name, layout):
                shares = shares_for(card, layout)
                assert sum(shares) <= 1 + 1e-9
                assert layout_for(card, shares) == list(layout), shares


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 800), marks=pytest.mark.long)])
def test_tiny_cases_cost_what_brute_force_finds(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        case = random_case(draw, *draw.choice([(2, 2, 6), (3, 1, 7), (5, 1, 4)]))
        how = {"splits_evenly": draw.random() < 0.5, "spares": draw.choice([0, 0, 1])}
        least, packing = brute_force(*case, **how), pack(*case, **how)
        check(packing, *case[:2], **how)
        assert (packing.cost, packing.lower_bound) == pytest.approx((least, least)), seed
        hurried = pack(*case, **how, time_limit_s=0)
        check(hurried, *case[:2], **how)
        assert hurried.lower_bound <= least + 1e-9, seed


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 80), marks=pytest.mark.long)])
def test_larger_cases_are_sound_whenever_the_search_ends(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        case = random_case(draw, 12, 6, 40)
        how = {"splits_evenly": seed % 2 == 0, "spares": draw.choice([0, 2])}
        packings = [pack(*case, **how, time_limit_s=limit) for limit in (0, 0.005, 0.3)]
        for packing in packings:
            check(packing, *case[:2], **how)
            assert packing.cost <= packings[0].cost + 1e-9
        assert max(e.lower_bound for e in packings) <= min(e.cost for e in packings) + 1e-9, seed


def test_a_million_copies_make_few_mixes():
    card = card_type("any")
    demands = [demand(1, count=1_000_000), demand(1, count=1_000_000), demand(1, count=3)]
    replicas = [replica(at, card, share, 1) for at, share in enumerate([0.6, 0.4, 0.3])]
    packing = pack(demands, [card], replicas, splits_evenly=True)
    assert (packing.cards, packing.gap_pct) == (1_000_001, 0)
    assert len(packing.mixes) <= 4


def test_like_numbers_of_two_services_make_one_mix():
    card = card_type("any")
    replicas = [replica(at, card, 0.5, 1) for at in (0, 1)]
    [mix] = pack([demand(1, count=4)] * 2, [card], replicas, splits_evenly=True).mixes
    assert (mix.cards, [each.replica.service for each in mix.instances]) == (4, [0, 1])


def test_copies_with_too_many_covers_to_list_keep_a_true_bound():
    card = card_type("mig_profiles")
    replicas = [replica(0, card, at, load) for at, load in [(0, 10), (2, 19), (3, 27), (5, 60)]]
    demands = [demand(1005, count=7)]
    packing = pack(demands, [card], replicas, splits_evenly=False)
    check(packing, demands, [card], False)
    assert packing.lower_bound == 101  # Each copy needs at least 100.5 of the 7 slices of a card.
    assert packing.cards == 101


def test_shares_that_are_rounded_to_percents_keep_a_true_bound(monkeypatch):
    card = card_type("any")
    shares = [0.334, 0.333, 0.333]
    case = [demand(1)] * 3, [card], [replica(at, card, each, 1) for at, each in enumerate(shares)]
    assert pack(*case, splits_evenly=True).cards == 1
    monkeypatch.setattr(slots, "_MAX_ARCS", 1)
    packing = pack(*case, splits_evenly=True)
    assert (packing.cards, packing.lower_bound, packing.gap_pct) == (2, 1, 100)


@pytest.mark.parametrize("splits_evenly", [True, False])
@pytest.mark.parametrize(("rate", "safe_load", "cards"), [(2.1, 0.7, 3), (100, 33.3333333, 4)])
def test_rounding_neither_adds_a_replica_nor_drops_one(rate, safe_load, cards, splits_evenly):
    card = card_type("whole")
    replicas = [replica(0, card, 1, safe_load)]
    assert pack([demand(rate)], [card], replicas, splits_evenly=splits_evenly).cards == cards


def test_the_share_that_is_left_is_spread_but_not_to_a_stated_one():
    card = card_type("any")
    demands = [demand(1, share=0.125), demand(1), demand(1)]
    replicas = [replica(at, card, share, 1) for at, share in enumerate([0.125, 0.2, 0.3])]
    [mix] = pack(demands, [card], replicas, splits_evenly=True).mixes
    assert [each.share for each in mix.instances] == [0.125, 0.38, 0.49]


def test_equal_parts_give_a_larger_part_only_to_a_service_that_states_none():
    card = card_type("equal_parts")
    replicas = [replica(0, card, 1 / 2, 1), replica(1, card, 1 / 4, 1)]
    [mix] = pack([demand(1), demand(1)], [card], replicas, splits_evenly=True).mixes
    assert [each.share for each in mix.instances] == [0.5, 0.5]
    mixes = pack([demand(1), demand(1, share=0.25)], [card], replicas, splits_evenly=True).mixes
    assert [[each.share for each in mix.instances] for mix in mixes] == [[0.5], [0.25]]


def test_migs_single_strategy_has_one_profile_on_a_card():
    for strategy, cards in [("mixed", 1), ("single", 2)]:
        card = card_type("mig_profiles", params={"strategy": strategy})
        replicas = [replica(0, card, 0, 1), replica(1, card, 3, 1)]
        assert pack([demand(1)] * 2, [card], replicas, splits_evenly=True).cards == cards


@pytest.mark.parametrize("splits_evenly", [True, False])
def test_ties_go_to_few_replicas_headroom_capped_modes_and_unshared_cards(splits_evenly):
    capped, whole = card_type("any"), card_type("whole")
    uncapped = card_type("any", name="turns", caps_compute=False)

    def chosen(count, *offered):
        replicas = [replica(0, *each) for each in offered]
        cards = [uncapped, capped, whole]
        [mix] = pack([demand(4, count=count)], cards, replicas, splits_evenly=splits_evenly).mixes
        return mix.card, [each.replica.safe_load for each in mix.instances]

    assert chosen(2, (capped, 0.2, 3), (capped, 0.5, 4)) == (capped, [4, 4])
    assert chosen(2, (capped, 0.3, 4), (capped, 0.5, 6)) == (capped, [6, 6])
    assert chosen(2, (uncapped, 0.5, 4), (capped, 0.5, 4)) == (capped, [4, 4])
    assert chosen(1, (capped, 0.5, 9), (whole, 1, 5)) == (whole, [5])


def test_spares_can_make_one_kind_of_device_cheaper_than_two():
    large = card_type("whole", price_per_hour=3)
    small = card_type("whole", "a30", price_per_hour=2)
    replicas = [replica(0, large, 1, 1), replica(1, large, 1, 1), replica(1, small, 1, 1)]
    case = [demand(1)] * 2, [large, small], replicas
    assert pack(*case, splits_evenly=True).cost == 5
    packing = pack(*case, splits_evenly=True, spares=1)
    assert (packing.cost, {mix.card.name for mix in packing.mixes}) == (9, {large.name})


@pytest.mark.parametrize("safe_loads", [[], [0.9]])
def test_a_service_without_a_usable_replica_is_named(safe_loads):
    card = card_type("whole")
    replicas = [replica(0, card, 1, each) for each in safe_loads]
    with pytest.raises(InputError, match="router"):
        pack([demand(concurrency=2, name="router")], [card], replicas, splits_evenly=True)
