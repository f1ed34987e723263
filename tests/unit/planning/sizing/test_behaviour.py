"""The behaviour that a study gives a mode, and the shares and slowdowns that follow from it."""

from dataclasses import replace

import numpy as np
import pytest

from cotenant.common.errors import InputError
from cotenant.config.templates import Mode
from cotenant.planning.measured_behaviour import MemoryUse, behaviour_in
from tests.support.made_up_studies import judged, point, run

A100 = {"gpu_product": "NVIDIA A100-SXM4-40GB"}
ALONE = run("exclusive", point(60, 2), point(100, 4), tenants=1, **A100)


@pytest.fixture
def behaviour(catalogue):
    modes = {mode.name: mode for mode in catalogue.readable(Mode)}
    return lambda name, *runs, memory=(): behaviour_in(judged(*runs), name, modes, dict(memory))


def shared(mode, tenants, rate, **row):
    """Return a run at 4 concurrent requests per tenant, with a lighter load that must not count."""
    points = point(1, 2 * tenants), point(rate, 4 * tenants, **row)
    return run(f"{mode}-{tenants}", *points, tenants=tenants, **A100)


def granted(found, *asked):
    return found.grant(np.array(asked)).tolist()


def test_an_uncapped_mode_slows_a_job_by_its_neighbours(behaviour):
    runs = ALONE, shared("time_slicing", 2, 80), shared("time_slicing", 4, 80)
    found = behaviour("time_slicing", *runs)
    assert found.slowdown_by_tenants()[1:] == pytest.approx([1, 2.5, 3.75, 5])
    assert found.slowdown_by_share(np.array([100, 500])).tolist() == [1, 1]
    assert granted(found, 0, 100, 1000) == [0, 100, 1000]
    assert set(found.run_ids) == {str(each.run_id) for each in runs}


@pytest.mark.parametrize("core_limit", [True, False])
def test_hami_caps_compute_only_if_it_was_measured_with_a_core_limit(behaviour, core_limit):
    pair = run("hami", point(90, 8), tenants=2, settings={"core_limit": core_limit}, **A100)
    assert behaviour("hami", ALONE, pair).is_capped is core_limit


def test_mig_rounds_up_to_a_profile_whose_speed_is_known(behaviour):
    found = behaviour("mig", ALONE, shared("mig", 2, 100), shared("mig", 3, 75))
    assert granted(found, 50, 250, 251, 500, 501) == [285, 285, 500, 500, 1000]
    assert found.slowdown_by_share(np.array([285, 500, 1000])) == pytest.approx([4, 2, 1])
    assert found.slowdown_by_tenants().tolist() == [1] * 4
    found = behaviour("mig", ALONE, shared("mig", 7, 70))
    assert granted(found, 125, 126) == [142, 250]


def test_a_mode_of_equal_parts_gives_only_the_measured_share(behaviour):
    found = behaviour("mps_plugin", ALONE, shared("mps_plugin", 3, 90))
    assert granted(found, 100, 333, 334) == [333, 333, 1000]


def test_memory_outside_the_shares_is_charged_to_each_tenant(behaviour):
    pair = shared("mps", 2, 100)
    memory = {ALONE.run_id: MemoryUse(500, 40_000), pair.run_id: MemoryUse(1300, 40_000)}
    found = behaviour("mps", ALONE, pair, memory=memory)
    assert granted(found, 100, 600, 995) == [500, 610, 1000]
    assert behaviour("mps", ALONE, pair).overhead_milli is None


def test_a_mode_that_does_not_share_gives_whole_devices(behaviour):
    assert granted(behaviour("exclusive", ALONE), 0, 1, 1000) == [0, 1000, 1000]


def test_a_lighter_load_is_used_if_the_highest_is_excluded(behaviour):
    found = behaviour("mps", ALONE, shared("mps", 2, 100, generator_busy_pct=99))
    assert [(each.load, each.slowdown) for each in found.sharings] == [(2, pytest.approx(120))]


def test_what_is_lacking_or_ambiguous_is_named(behaviour):
    with pytest.raises(InputError, match="no throughput of mps with 2 tenants"):
        behaviour("mps", shared("mps", 2, 100))
    with pytest.raises(InputError, match=r"excluded .* prefix cache"):
        behaviour("mps", ALONE, run("mps", point(90, 8, cache_hit_pct=50), **A100))
    other = run("mps-free", point(90, 8), **A100)
    with pytest.raises(InputError, match="any of its arms mps-2, mps-free"):
        behaviour("mps", ALONE, shared("mps", 2, 100), other)
    assert behaviour("mps-free", ALONE, shared("mps", 2, 100), other).most_tenants == 2


@pytest.mark.parametrize("status", ["failed", "stopped", "running"])
def test_a_run_that_has_not_succeeded_gives_no_slowdown(behaviour, status):
    succeeded = shared("mps", 2, 80)
    lucky = replace(shared("mps", 2, 200), round=2, status=status)
    found = behaviour("mps", ALONE, replace(ALONE, round=2), succeeded, lucky)
    assert found.sharings[0].slowdown == pytest.approx(2.5)
    assert str(lucky.run_id) not in found.run_ids
    with pytest.raises(InputError, match="mps has no run that succeeded"):
        behaviour("mps", ALONE, lucky)
    with pytest.raises(InputError, match="from runs that succeeded"):
        behaviour("mps", replace(ALONE, status=status), succeeded)
