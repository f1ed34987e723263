"""How a study's grid and filters expand into arms."""

import pytest

from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.study.plan.build import outline_study, plan_study

CATALOGUE = Catalogue()
GPU = {"site": "example-gpu", "concurrency": [8], "modes": ["exclusive", "hami", "mig"]}
CPU = {"site": "example", "modes": ["cpu_exclusive", "cpu_shared"]}


def arms(**conf):
    return [arm.name for arm in outline_study(CATALOGUE, GPU | conf).arms]


def study(**conf):
    return plan_study(CATALOGUE, CPU | conf)


def test_cells_that_a_mode_makes_equal_run_once_under_names_that_ignore_spelling():
    expected = [
        "exclusive",
        *(f"hami-tenants_{n}-core_limit_{on}" for n in (2, 3) for on in ("true", "false")),
        "mig-tenants_2",
        "mig-tenants_3",
    ]
    assert arms(grid={"tenants": [2, 3], "core_limit": [True, False]}) == expected
    assert arms(grid={"Core-Limit": ["True", "false"], "TENANTS": "2, 3"}) == expected


def test_an_arms_own_value_beats_the_grid_and_a_cell_that_repeats_it_runs_once():
    given_arms = [
        {"mode": "hami", "tenants": 3},
        {"mode": "mps", "share": [0.7, 0.3], "name": "uneven"},
    ]
    assert arms(modes=["hami"], arms=given_arms, grid={"tenants": [2, 3]}) == [
        "hami-tenants_2",
        "hami-tenants_3",
        "uneven",
    ]


def test_each_item_is_one_value_also_of_a_param_that_takes_a_list():
    grid = {"share": [0.25, [0.5, 0.25, 0.25]], "concurrency": [4, [6, 8]]}
    planned = study(modes=["cpu_quota"], grid=grid)
    assert {
        arm: ([tenant.share for tenant in plan.tenants], plan.params.concurrency)
        for arm, plan in planned.plans.items()
    } == {
        "cpu_quota-share_0.25-concurrency_4": ([0.25, 0.25], [4]),
        "cpu_quota-share_0.25-concurrency_6_8": ([0.25, 0.25], [6, 8]),
        "cpu_quota-share_0.5_0.25_0.25-concurrency_4": ([0.5, 0.25, 0.25], [4]),
        "cpu_quota-share_0.5_0.25_0.25-concurrency_6_8": ([0.5, 0.25, 0.25], [6, 8]),
    }
    assert plan_study(CATALOGUE, planned.conf) == planned


def test_a_grid_beats_the_suites_own_executions():
    given = {"site": "example-gpu", "suite": "standard", "grid": {"execution": "Eager"}}
    found = outline_study(CATALOGUE, given).arms
    assert [arm.overrides["execution"] for arm in found] == ["eager"] * 5
    assert found[3].name == "hami_unlimited-execution_eager"


def test_long_names_are_cut_and_stay_distinct():
    long = [{"mode": "hami", "name": "a" * 100}]
    _, first, second = arms(modes=["exclusive"], arms=long, grid={"tenants": [2, 3]})
    assert first != second
    assert len(first) == len(second) == 100


def test_a_cell_is_kept_if_an_include_matches_it_and_no_exclude_does():
    assert arms(
        grid={"tenants": [2, 3, 4]},
        include=[{"mode": "MIG", "tenants": [3, 4]}, {"tenants": 2}],
        exclude={"arm": "mig", "tenants": "2, 4"},
    ) == ["exclusive", "hami-tenants_2", "mig-tenants_3"]


def test_a_cell_that_cannot_run_is_skipped_with_its_reason():
    planned = study(modes=["cpu_quota"], concurrency=4, grid={"tenants": [2, 3], "share": [0.5]})
    assert planned.settings["arms"] == ["cpu_quota-share_0.5-tenants_2"]
    assert "adds up to 1.5" in planned.skipped["cpu_quota-share_0.5-tenants_3"]


def test_a_load_per_tenant_is_multiplied_by_each_arms_tenants():
    planned = study(grid={"tenants": [2, 3]}, concurrency=[1, 2], load_per="Tenant")
    assert [plan.params.concurrency for plan in planned.plans.values()] == [[1, 2], [2, 4], [3, 6]]
    assert (planned.settings["concurrency"], planned.settings["load_per"]) == ([1, 2], "tenant")


def test_swept_rates_can_be_per_tenant():
    planned = study(arrival="bursty", grid={"rates": [0.1, 2]}, tenants=3, load_per="tenant")
    assert [plan.params.rates for plan in planned.plans.values()] == [[0.1], [2], [0.3], [6]]
    assert {plan.params.arrival for plan in planned.plans.values()} == {"bursty"}


def test_the_arms_of_a_round_share_a_seed_that_no_other_round_has():
    seeds = {(slot.round, slot.conf["seed"]) for slot in study(rounds=20, seed=7).slots}
    assert len(seeds) == len({seed for _, seed in seeds}) == 20
    assert (1, 7) in seeds


def test_fields_that_the_form_leaves_empty_change_nothing():
    empty = dict.fromkeys(["grid", "include", "exclude", "baseline"])
    assert study(**empty).settings == study().settings


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"grid": {"tenant": [2]}}, "grid: .*'tenant'.*'tenants'"),
        ({"grid": {"core_limit": [True]}}, "unknown param 'core_limit'"),
        ({"grid": {"execution": ["eager"]}}, "unknown param 'execution'"),
        ({"grid": {"mode": ["hami"]}}, "under `modes`"),
        ({"grid": {"model": ["smollm2-135m", "smolm"]}}, "unknown model 'smolm'"),
        ({"grid": {"tenants": [2, 33]}}, "tenants: .*32"),
        ({"grid": {"tenants": [2, "2"]}}, "2 is listed twice"),
        ({"grid": {"models": [["smollm2-135m"], ["qwen"]]}}, "unknown model 'qwen'"),
        ({"grid": {"tenants": []}}, "no value"),
        ({"grid": {"price_per_hour": "1,5"}}, "price_per_hour: '1,5'"),
        ({"grid": [2, 3]}, "grid: .*dict"),
        ({"grid": {"tenants": [2]}, "tenants": 2}, "tenants is given both"),
        ({"grid": {"share": [0.6, 0.7]}}, "cpu_shared can run with none .* adds up to 1.2"),
        ({"include": [{"tenants": 2}]}, "include: unknown key 'tenants'"),
        ({"exclude": [{"mode": "cpu_quota"}]}, "exclude: no arm has mode cpu_quota"),
        ({"exclude": [{"mode": "cpu_shared", "arm": "cpu_exclusive"}]}, "matches no arm"),
        ({"exclude": [{}]}, "matches no arm"),
        ({"grid": {"tenants": [2]}, "exclude": [{"tenants": [2, 5]}]}, "no arm has tenants 5"),
        ({"grid": {"tenants": [2]}, "exclude": [{"tenants": 2}]}, "no arm is left"),
        ({"grid": {k: [*range(10**5)] for k in ("seed", "trials")}}, "20000000000 cells"),
        ({"grid": {"seed": [*range(101)]}}, "101 values; the limit is 100"),
        ({"grid": {"seed": [*range(50)], "trials": [1, 2, 3]}}, "300 arms; the limit is 256"),
        ({"grid": {"seed": [*range(30)]}, "rounds": 20}, "1200 runs; the limit is 1000"),
    ],
)
def test_a_mistake_is_an_error_and_never_a_skipped_cell(conf, message):
    with pytest.raises(InputError, match=message):
        study(**conf)
