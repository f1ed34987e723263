"""The card types of a site's modes and of stored runs, and the shares that they give."""

import pytest

from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.planning.sizing.profiles.card_shares import offered_shares
from cotenant.planning.sizing.profiles.card_types import (
    card_types_of_site,
    measured_card_types,
    ran_on,
    same_work,
)
from tests.support.made_up_profiles import PRODUCT, measured, source_of
from tests.support.made_up_studies import CRASHES

GPU = "example-gpu"
CHAT = {"model": "smollm2-135m", "engine": "vllm", "slo_ttft_ms": 500}
PAIR = [CHAT | {"name": name, "rate": 1} for name in "ab"]


def card(mode, *runs, site=GPU, slots=None):
    [found], _ = card_types_of_site(Catalogue(), site, [mode], [source_of(runs)], slots)
    return found


def pair(mode="mps", params=(), **changes):
    given = {"site": GPU, "services": PAIR, "concurrency": [16], "trials": 1} | dict(params)
    return measured(mode, given, **changes)


@pytest.mark.parametrize(
    ("mode", "shares", "caps_compute", "most"),
    [
        ("exclusive", "whole", True, 1),
        ("mps", "any", True, 32),
        ({"mode": "mps", "limits": False}, "any", False, 32),
        ("hami", "any", False, 32),
        ({"mode": "hami", "core_limit": True, "execution": "Eager"}, "any", True, 32),
        ("dra", "any", False, 32),
        ({"mode": "dra", "sharing": "mps"}, "equal_parts", True, 32),
        ("mig", "mig_profiles", True, 7),
    ],
)
def test_a_card_type_follows_its_mode_and_options(mode, shares, caps_compute, most):
    found = card(mode)
    assert (found.shares, found.caps_compute, found.max_tenants) == (shares, caps_compute, most)


def test_a_mode_that_the_site_cannot_run_is_left_out(own_templates):
    own_templates(
        "sites/small.yaml",
        "{namespace: n, node: n, devices: [{name: g, card: l4, "
        "uuid: GPU-00000000-0000-0000-0000-000000000000}], lacks: {mps: no daemon}}",
    )
    cards, left_out = card_types_of_site(Catalogue(), "small", None, [])
    assert set(left_out) == {"mig", "mps", "mps_v3"}
    assert (cards[0].name, cards[0].params["concurrency"]) == ("exclusive", [8])


@pytest.mark.parametrize("given", [{"tenants": 2}, {"memory_use": 2}, {"concurrency": 0}])
def test_a_setting_that_is_no_card_types_is_refused(given):
    with pytest.raises(InputError, match=next(iter(given))):
        card({"mode": "mps"} | given)


def test_only_shares_that_a_run_can_have_are_offered():
    def shares(mode, site=GPU):
        return offered_shares(Catalogue(), card(mode, site=site))

    assert (shares("kai")[-1].share, shares("mps_plugin")[-1].share) == (0.99, 0.5)
    assert {each.mig_profile for each in shares("mig")} == set(card("mig").mig_profiles)
    cores = [8 * each.compute for each in shares("cpu_partition", "example")]
    assert cores == [1, 1, 1, 1, 2, 2, 4, 8]


def test_a_stored_mix_gives_back_the_card_type_that_it_ran_on():
    mode = {"mode": "hami", "core_limit": True, "execution": "eager"}
    run = pair("hami", card(mode, slots=6).params | {"price_per_hour": 2})
    planned = card(mode, run, slots=6)
    assert measured_card_types(Catalogue(), [source_of([run])]) == [planned]
    assert (planned.device, planned.price_per_hour) == (PRODUCT, 2)
    others = [card(mode, run), card("hami", run, slots=6), card(mode | {"memory_use": 0.9}, run)]
    assert [ran_on(run, each) for each in (planned, *others)] == [True, False, False, False]


def test_a_mix_of_closed_loops_takes_its_slots_from_the_profiles():
    closed = [CHAT | {"name": name, "concurrency": 2} for name in "ab"]
    mix = measured("hami", {"site": GPU, "services": closed})
    alone = measured("exclusive", {"site": GPU, "services": [CHAT], "load_factors": [1, 6]})
    [_, found] = measured_card_types(Catalogue(), [source_of([alone, mix])])
    assert found == card("hami", mix, slots=6)
    assert ran_on(mix, found)


def test_a_run_on_a_card_that_has_been_replaced_is_not_on_todays():
    old, new = pair(setup={"gpu_product": "Tesla T4"}), pair()
    assert [ran_on(run, card("mps", old, new)) for run in (old, new)] == [False, True]


def test_isolation_is_only_what_that_modes_own_trials_show():
    survived = dict.fromkeys(CRASHES, "isolated")
    unslowed = survived | dict.fromkeys(("compute_hog", "memory_hog"), "isolated")
    harmed = pair(faults={"trap": "fatal"}, status="failed")
    assert card("mps", pair()).isolation == "none"
    assert card("mps", pair(faults=survived)).isolation == "crashes"
    assert card("mps", pair(faults=unslowed)).isolation == "slowdowns"
    assert card("mps", pair(faults=unslowed), harmed).isolation == "none"
    assert card("mps", pair(faults=unslowed, status="failed")).isolation == "none"
    assert card({"mode": "mps", "limits": False}, pair(faults=unslowed)).isolation == "none"


def test_the_same_work_may_have_another_name_load_and_slo():
    first, second = pair().services
    assert same_work(first, second | {"rate": 9, "slo_ttft_ms": 1, "prefix_caching": False})
    assert not same_work(first, second | {"input_tokens": 99})
