"""A study of several services also runs each of them alone."""

import pytest

from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.study.plan.build import plan_study

MODEL = "smollm2-135m"
CHAT = {"name": "chat", "model": MODEL, "rate": 1, "slo_ttft_ms": 500, "share": 0.5}
SEARCH = {"name": "Search DE", "model": MODEL, "kind": "embedding", "concurrency": 2, "count": 2}


def study(**params):
    given = {"site": "example", "services": [CHAT, SEARCH], "modes": ["cpu_shared", "cpu_quota"]}
    return plan_study(Catalogue(), given | params)


def test_each_service_runs_once_alone_with_the_requests_and_load_of_one_copy():
    plans = study(faults=["oom"], input_tokens=40, load_factors=[1, 2]).plans
    assert list(plans) == ["alone_chat", "alone_search_de", "cpu_shared", "cpu_quota"]
    together = plans["cpu_quota"]
    for name, service in zip(plans, together.params.services, strict=False):
        alone = plans[name]
        assert (alone.mode.name, alone.tenants[0].share) == ("cpu_exclusive", 1)
        assert alone.params.services == [service.model_copy(update={"count": 1, "share": None})]
        assert (alone.levels, alone.fault_cases) == (together.levels, [])
        assert alone.service_at(0).input_tokens == 40


def test_a_listed_unshared_mode_becomes_the_runs_alone():
    assert list(study(modes=["cpu_exclusive", "cpu_quota"]).plans) == [
        "alone_chat",
        "alone_search_de",
        "cpu_quota",
    ]


def test_a_grid_that_changes_the_requests_changes_the_runs_alone_too():
    plans = study(modes=["cpu_quota"], services=[CHAT], grid={"output_tokens": [8, 32]}).plans
    alone = [each for each in plans.values() if each.mode.single_tenant]
    assert sorted(each.service_at(0).output_tokens for each in alone) == [8, 32]


def test_a_grid_of_shares_needs_no_further_runs_alone():
    shares = [[0.5, 0.25, 0.25], [0.2, 0.4, 0.4]]
    services = [CHAT | {"share": None}, SEARCH]
    plans = study(modes=["cpu_quota"], services=services, grid={"share": shares}).plans
    assert [each.mode.single_tenant for each in plans.values()] == [True, True, False, False]


@pytest.mark.parametrize(("search", "factors"), [("rate", [2]), ("none", [1, 2])])
def test_only_a_service_with_an_slo_is_searched_alone_and_a_job_has_one_load(search, factors):
    services = [CHAT, {"name": "free", "model": MODEL, "rate": 1}, "tiny-training"]
    plans = study(services=services, search=search, load_factors=factors).plans
    alone = [plans[f"alone_{name}"].params for name in ("chat", "free", "tiny-training")]
    found = [(each.search, each.loads) for each in alone]
    assert found == [(search, factors), ("none", factors), ("none", [1])]


def test_a_grid_of_services_takes_the_study_s_load_factors():
    given = {"site": "example", "modes": ["cpu_shared"], "load_factors": [1, 2]}
    grid = {"services": [[CHAT], [CHAT, SEARCH]]}
    plans = plan_study(Catalogue(), given | {"grid": grid}).plans
    assert [each.params.loads for each in plans.values()] == [[1, 2]] * 4


def test_the_stored_params_give_the_same_study_again():
    first = study(rounds=2)
    assert plan_study(Catalogue(), first.conf).plans == first.plans


@pytest.mark.parametrize("param", [{"max_tenants": 4}, {"load_per": "tenant"}])
def test_a_load_for_each_tenant_is_refused(param):
    with pytest.raises(InputError, match=next(iter(param))):
        study(**param)


def test_a_study_that_compares_nothing_runs_only_the_arms_that_it_was_given():
    arms = [
        {"mode": "cpu_exclusive", "name": "whole", "services": [CHAT | {"share": None}]},
        {"mode": "cpu_quota", "name": "mix", "services": [CHAT, SEARCH]},
    ]
    given = {"site": "example", "arms": arms, "compare_arms": False}
    planned = plan_study(Catalogue(), given)
    assert (list(planned.plans), planned.settings["compare_arms"]) == (["whole", "mix"], False)
    with pytest.raises(InputError, match="baseline"):
        plan_study(Catalogue(), given | {"baseline": "whole"})


def test_an_arm_may_not_be_named_like_a_baseline():
    with pytest.raises(InputError, match="alone_half"):
        study(services=[CHAT], arms=[{"mode": "cpu_quota", "name": "alone_half"}])
