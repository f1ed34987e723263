"""The bisection for the most tenants that meet an SLO, and the plan of such a search."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.study.plan.build import plan_study
from cotenant.study.plan.next_step import TenantSearch

SEARCH = {"site": "example", "max_tenants": 4, "concurrency": 2, "slo_ttft_ms": 500}
COUNTS = st.sets(st.integers(1, 32), min_size=1)


def search_of(counts):
    return TenantSearch(mode="m", arms={count: f"m-tenants_{count}" for count in counts})


def run_search(search, capacity, broken=(), verdicts=None):
    """Search a device that holds `capacity` tenants. The counts in `broken` give no verdict."""
    verdicts, tried = dict(verdicts or {}), []
    while count := search.next_count(verdicts, given_up=set(tried)):
        tried.append(count)
        truth = "met" if count <= capacity else "missed"
        verdicts[count] = "unknown" if count in broken else truth
    return verdicts, tried


def most_tenants(verdicts):
    return max((count for count, verdict in verdicts.items() if verdict == "met"), default=0)


def test_every_capacity_up_to_32_is_found_in_at_most_6_runs():
    search = search_of(range(1, 33))
    found = [run_search(search, capacity) for capacity in range(33)]
    assert [most_tenants(verdicts) for verdicts, _ in found] == list(range(33))
    assert max(len(tried) for _, tried in found) == search.most_runs == 6


@given(COUNTS, st.integers(0, 33), st.sets(st.integers(1, 32)))
def test_failed_runs_never_give_a_wrong_answer_and_resuming_settles_it(counts, capacity, broken):
    search, truth = search_of(counts), max((c for c in counts if c <= capacity), default=0)
    verdicts, tried = run_search(search, capacity, broken)
    assert len(set(tried)) == len(tried) <= search.most_runs
    if undecided := search.undecided(verdicts):
        assert verdicts[undecided[0]] == "unknown"
    else:
        assert most_tenants(verdicts) == truth

    resumed, again = run_search(search, capacity, verdicts=verdicts)
    assert (search.undecided(resumed), most_tenants(resumed)) == ([], truth)
    assert all(verdicts.get(count, "unknown") == "unknown" for count in again)


def test_each_arm_is_searched_once_a_round_among_the_counts_that_fit():
    fixed = [{"mode": "cpu_shared", "tenants": 2}]
    conf = {"modes": ["cpu_exclusive", "cpu_quota"], "arms": fixed, "grid": {"share": [0.3]}}
    planned = plan_study(Catalogue(), SEARCH | conf | {"rounds": 2})
    quota = planned.searches["cpu_quota-share_0.3"]
    assert quota.arms == {count: f"cpu_quota-share_0.3-tenants_{count}" for count in (1, 2, 3)}
    assert "adds up to 1.2" in quota.unfit[4]
    assert [planned.plans[arm].params.concurrency for arm in quota.arms.values()] == [[2], [4], [6]]
    assert planned.searches["cpu_exclusive"].arms == {1: "cpu_exclusive"}
    assert sorted((slot.round, slot.arm) for slot in planned.slots) == [
        (number, arm)
        for number in (1, 2)
        for arm in ("cpu_exclusive", "cpu_quota-share_0.3", "cpu_shared-tenants_2-share_0.3")
    ]
    assert plan_study(Catalogue(), planned.conf) == planned


def test_an_open_loop_keeps_the_same_total_server_size_for_any_count_of_tenants():
    conf = {"site": "example-gpu", "modes": ["hami"], "rates": 0.5, "slo_ttft_ms": 500}
    planned = plan_study(Catalogue(), conf | {"max_tenants": 2})
    alone, pair = planned.plans.values()
    assert (alone.params.rates, pair.params.rates) == ([0.5], [1])
    assert alone.params.concurrency == pair.params.concurrency


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"slo_ttft_ms": 0}, "has no SLO"),
        ({"concurrency": [1, 2]}, "one load for each tenant"),
        ({"search": "rate"}, "no search for a rate"),
        ({"tenants": 2}, "leave `tenants` out"),
        ({"grid": {"tenants": [2]}}, "leave `tenants` out"),
        ({"share": [0.5, 0.5]}, "a list under `share`"),
        ({"grid": {"share": [[0.5, 0.5]]}}, "a list under `share`"),
        ({"load_per": "device"}, "leave `load_per` out"),
        ({"baseline": "cpu_shared"}, "may never run cpu_shared-tenants_1"),
    ],
)
def test_a_search_that_could_not_answer_is_refused(conf, message):
    with pytest.raises(InputError, match=message):
        plan_study(Catalogue(), SEARCH | {"modes": ["cpu_shared"]} | conf)
