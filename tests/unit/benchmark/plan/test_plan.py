"""The plans of CPU runs and studies: grants, refusals, fingerprints and the order of runs."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.schedules import apportion
from cotenant.common.errors import InputError
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.study.plan.build import plan_study
from tests.support.builders import plan

ALL = list(range(8))
SITE_WITHOUT_LIMITS = """
description: rootless
kubernetes_conn_id: k
namespace: n
node: n
devices: [{name: cpu, kind: cpu, cores: [0, 1], memory_mib: 300}]
models:
  HuggingFaceTB/SmolLM2-135M-Instruct:
    {revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac, model: /m.gguf, tokenizer: /t}
lacks: {limits: no cgroup is delegated}
"""


@pytest.mark.parametrize(
    ("mode", "params", "grants"),
    [
        ("cpu_exclusive", {}, [(ALL, None, None, 8)]),
        ("cpu_shared", {}, [(ALL, None, None, 8)] * 2),
        ("cpu_quota", {"share": [0.7, 0.1]}, [(ALL, 5.6, 11468, 6), (ALL, 0.8, 1638, 1)]),
        (
            "cpu_partition",
            {"share": [0.75, 0.25]},
            [(ALL[:6], None, None, 6), (ALL[6:], None, None, 2)],
        ),
    ],
)
def test_each_mode_grants_what_it_promises(mode, params, grants):
    granted = [tenant.grant for tenant in plan(mode, **params).tenants]
    assert [(g.cores, g.cpu_limit_cores, g.memory_limit_mib, g.threads) for g in granted] == grants


@pytest.mark.parametrize(
    ("mode", "params", "message"),
    [
        ("cpu_partition", {"share": 0.1}, "each tenant needs a whole core"),
        ("cpu_exclusive", {"tenants": 2}, "runs exactly 1 tenant"),
        ("cpu_exclusive", {"share": 0.5}, "share must be 1"),
        ("cpu_qouta", {}, "the nearest is 'cpu_quota'"),
    ],
)
def test_what_a_mode_cannot_do_is_refused(mode, params, message):
    with pytest.raises(InputError, match=message):
        plan(mode, **params)


def test_a_plan_survives_json_and_names_its_templates_by_content():
    run_plan = plan()
    assert RunPlan.model_validate_json(run_plan.model_dump_json()) == run_plan
    source = (bundled_dir() / "include/templates/modes/cpu_quota.yaml").read_bytes()
    assert (
        run_plan.fingerprints["templates/modes/cpu_quota.yaml"]
        == hashlib.sha256(source).hexdigest()
    )
    assert len(run_plan.fingerprints) == 6


@given(st.integers(1, 4096), st.integers(1, 32))
def test_load_is_split_whole_and_evenly(total, tenants):
    parts = apportion(total, [1 / tenants] * tenants)
    assert sum(parts) == total
    assert max(parts) - min(parts) <= 1


def test_a_site_without_limits_refuses_quota_and_leaves_it_out_of_a_study(own_templates):
    own_templates("sites/rootless.yaml", SITE_WITHOUT_LIMITS)
    with pytest.raises(InputError, match="cannot run cpu_quota: no cgroup is delegated"):
        plan(site="rootless")
    study = plan_study(Catalogue(), {"site": "rootless"})
    assert study.settings["modes"] == ["cpu_exclusive", "cpu_partition", "cpu_shared"]


def test_tenants_whose_weights_do_not_fit_are_refused(own_templates):
    own_templates("sites/rootless.yaml", SITE_WITHOUT_LIMITS)
    with pytest.raises(InputError, match="3 x 140 MiB of weights is 420 MiB"):
        plan("cpu_shared", site="rootless", tenants=3, concurrency=[3])


def test_a_study_runs_every_mode_once_a_round_in_a_seeded_order(catalogue):
    def order(seed):
        study = plan_study(catalogue, {"site": "example", "rounds": 3, "seed": seed})
        return [(slot.round, slot.mode) for slot in study.slots]

    modes = ["cpu_exclusive", "cpu_partition", "cpu_quota", "cpu_shared"]
    assert sorted(order(1)) == [(number, mode) for number in (1, 2, 3) for mode in modes]
    assert [number for number, _ in order(1)] == sorted([1, 2, 3] * 4)
    assert order(1) == order(1) != order(2)


def test_a_study_gives_every_mode_the_same_load_per_device(catalogue):
    given = {"site": "example", "modes": "cpu_exclusive, cpu_quota", "share": [0.5, 0.25]}
    confs = {slot.mode: slot.conf for slot in plan_study(catalogue, given).slots}
    assert confs["cpu_exclusive"] == confs["cpu_quota"] | {"tenants": 1, "share": "equal"}


def test_a_study_is_refused_whole_if_one_arm_is_bad(catalogue):
    with pytest.raises(InputError, match="cpu_partition: each tenant needs a whole core"):
        plan_study(catalogue, {"site": "example", "share": 0.1})


def bundled(name):
    return (bundled_dir() / f"include/templates/{name}.yaml").read_text()


def test_a_sites_copy_never_stands_in_for_another_model_or_revision(own_templates):
    stock = bundled("workloads/smollm2-135m")
    own_templates("workloads/smollm2-135m.yaml", stock.replace("HuggingFaceTB", "/mine"))
    assert "/mine/SmolLM2-135M-Instruct" in plan().tenants[0].command
    own_templates("workloads/smollm2-135m.yaml", stock.replace("revision: ", "revision: other"))
    with pytest.raises(InputError, match="needs the path of a GGUF file"):
        plan()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (">= 0.05 }}", "}} >= 0.05", "is neither true nor false"),
        ("{check: cpu_limit,", "{check: memory_limit,", "its evidence lacks the checks cpu_limit"),
    ],
)
def test_a_mode_cannot_skip_a_condition_or_a_proof(own_templates, old, new, message):
    own_templates("modes/mine.yaml", bundled("modes/cpu_quota").replace(old, new))
    with pytest.raises(InputError, match=message):
        plan("mine")


@pytest.mark.parametrize(
    ("mode", "cores"), [("cpu_shared", 8), ("cpu_partition", 6), ("cpu_quota", 7.998)]
)
def test_a_plan_knows_how_much_of_the_device_its_tenants_get(mode, cores):
    assert plan(mode, tenants=3, concurrency=[3]).usable_cores == cores


def test_the_baseline_is_stored_by_its_arms_names(catalogue):
    arms = [{"mode": "cpu_shared", "tenants": count, "concurrency": 4} for count in (2, 3)]
    given = {"site": "example", "modes": ["cpu_quota"], "arms": arms}

    def stored(baseline):
        return plan_study(catalogue, given | {"baseline": baseline}).settings["baseline"]

    assert stored("CPU-Shared, cpu_quota") == ["cpu_shared-tenants_2-concurrency_4", "cpu_quota"]
    assert stored(None) == stored("") == []
    with pytest.raises(InputError, match=r"baseline 'cpu_qota'.*'cpu_quota'"):
        stored("cpu_qota")
