"""Planning probes, in a job of their own and beside a benchmark."""

import pytest
import yaml

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import CotenantError, InputError
from cotenant.probes.plan import ProbePlan, plan_probes
from cotenant.study.plan.build import plan_study
from tests.support.probe_sites import catalogue_with

OPEN = {"commands": True}
DISK = {"addon": "volume_host_path", "source": "/data", "path": "/mnt/data"}


@pytest.fixture
def plan(tmp_path):
    def planned(allowed=None, site=None, **given):
        return plan_probes(
            catalogue_with(tmp_path, allowed, **site or {}), {"site": "lab", **given}
        )

    return planned


def test_commands_reach_the_model_cache_only_if_the_site_lists_it(plan):
    site = {"hub": {"cache": {"claim": "weights"}}}
    given = {"probes": "fio", "addons": {"addon": "commands", "before": "id"}}
    with pytest.raises(InputError, match=r"write to the model cache.*claims: \[weights\]"):
        plan(OPEN, site, **given)
    assert plan(OPEN | {"claims": ["weights"]}, site, **given).probes[0].scratch.claim == "weights"


def test_pods_that_share_what_they_measure_are_pointed_out(plan):
    assert "tests no network" in plan(probes="iperf3").notes()[-1]
    assert "tests no network" not in plan({"nodes": ["b"]}, probes="iperf3").notes()[-1]
    assert "divide the storage's speed" in plan(probes="fio", pods=2).notes()[-1]
    with pytest.raises(InputError, match="a GPU each"):
        plan(site={"like": "example-gpu"}, probes="gpu-bandwidth", pods=17)


def test_a_plans_settings_give_the_same_plan_and_the_plan_survives_json(plan, tmp_path):
    result = plan(
        OPEN,
        probes="Stress_NG, custom",
        probe_options={"STRESS-NG": {"duration_s": "7"}},
        addons=["Timing", {"addon": "commands", "before": "sync", "probes": "stress_ng"}],
    )
    assert [probe.name for probe in result.probes] == ["stress-ng", "custom"]
    assert result.settings["probe_options"]["stress-ng"]["duration_s"] == 7
    assert [len(probe.addons) for probe in result.probes] == [2, 1]
    assert plan_probes(catalogue_with(tmp_path, OPEN), result.settings).probes == result.probes
    assert ProbePlan.model_validate(result.model_dump(mode="json")).preview() == result.preview()


@pytest.mark.parametrize(
    ("given", "line"),
    [
        ({"probes": "custom"}, "commands: true"),
        ({"addons": {"addon": "commands", "after": "id"}}, "commands: true"),
        ({"addons": {"addon": "image", "source": "my/tool:1"}}, "images: ['my/tool:1']"),
        ({"addons": DISK}, "host_paths: ['/data']"),
        ({"addons": DISK | {"writable": True}}, "writable_host_paths: ['/data']"),
        ({"addons": DISK | {"addon": "volume_claim", "source": "c"}}, "claims: ['c']"),
        ({"addons": DISK | {"addon": "volume_secret", "source": "s"}}, "secrets: ['s']"),
        ({"addons": DISK | {"addon": "volume_config_map", "source": "m"}}, "config_maps: ['m']"),
        ({"node_selector": {"kubernetes.io/hostname": "b"}}, "nodes: [b]"),
    ],
)
def test_a_refusal_gives_the_line_that_would_allow_it(plan, given, line):
    with pytest.raises(InputError, match="lab does not allow") as refusal:
        plan(**given)
    assert str(refusal.value).endswith(f"probes: {{{line}}}")
    assert plan(yaml.safe_load(f"{{{line}}}"), **given).probes


@pytest.mark.parametrize(
    ("allowed", "given", "message"),
    [
        ({"host_paths": ["/data"]}, {"addons": DISK | {"writable": True}}, "writable_host_paths"),
        ({"host_paths": ["/data"]}, {"addons": DISK | {"source": "/data/../etc"}}, "not allow"),
        ({"host_paths": ["/data"]}, {"addons": DISK | {"source": "/data/link"}}, "not allow"),
        ({"host_paths": ["/data"]}, {"addons": DISK | {"path": "/usr/bin"}}, "such as /mnt/data"),
        ({"host_paths": ["/data"]}, {"addons": DISK | {"path": "/mnt/.."}}, "such as /mnt/data"),
        ({"host_paths": ["/data"]}, {"addons": [DISK, DISK]}, "two volumes at /mnt/data"),
        (
            OPEN,
            {"probes": "pidstat", "addons": {"addon": "commands", "before": "id"}},
            "commands_with_host_pid: true",
        ),
        ({}, {"probes": "fioo"}, "the nearest is 'fio'"),
        ({}, {"probes": []}, "choose at least one"),
        ({}, {"probes": ["fio", "FIO"]}, "fio is listed twice"),
        ({}, {"probes": "gpu-bandwidth"}, "needs a GPU"),
        ({}, {"probe_options": {"fio": {}}}, "fio is not among `probes`"),
        ({}, {"probe_options": {"vmstat": {"samples": 0}}}, "vmstat: samples: expected a whole"),
        ({}, {"probe_options": {"vmstat": {"samples": 9999, "interval_s": 600}}}, "the limit is"),
        ({}, {"probes": "iperf3", "pods": 1}, "needs at least 2"),
        ({}, {"probes": "iperf3", "one_per_node": "required"}, "the 2 nodes .* but only a\\."),
        ({}, {"pods": 65}, "pods: .* 64"),
        ({}, {"addons": "timeing"}, "the nearest is 'timing'"),
        ({}, {"addons": {"addon": "timing", "before": "id"}}, "timing takes no `before`"),
        ({}, {"addons": {"addon": "volume_claim", "path": "/mnt/a"}}, "needs a `source`"),
        ({}, {"addons": {"addon": "timing", "containers": "worker"}}, "valid: main, main-1"),
        ({}, {"addons": {"addon": "timing", "probes": "fio"}}, "valid: hwloc, vmstat"),
        ({}, {"addons": {"addon": "volume_empty", "path": "/mnt/a", "measure": True}}, "fio does"),
    ],
)
def test_a_bad_param_is_named(plan, allowed, given, message):
    with pytest.raises(InputError, match=message):
        plan(allowed, **given)


def test_a_site_must_name_an_image_where_the_makers_have_none_and_may_forbid_host_pid(plan):
    with pytest.raises(InputError, match=r"runtimes: \{fio: \{image: IMAGE\}\}"):
        plan(site={"runtimes": {}}, probes="fio")
    with pytest.raises(InputError, match=r"telemetry: \{host_pid: true\}"):
        plan(site={"telemetry": {"host_pid": False}}, probes="pidstat")


@pytest.mark.parametrize(
    ("site", "allowed", "tested"),
    [
        ({"hub": {"cache": {"claim": "models"}}}, {}, "the claim models"),
        ({"hub": {"cache": {"claim": "models"}, "offline": True}}, {}, "an empty folder"),
        ({}, {"storage": {"host_path": "/nvme", "path": "/x"}}, "the node's folder /nvme"),
        ({}, {}, "an empty folder"),
    ],
)
def test_fio_tests_the_model_cache_where_it_may_write_there(plan, site, allowed, tested):
    [note] = [note for note in plan(allowed, site, probes="fio").notes() if note.startswith("fio")]
    assert note.startswith(f"fio tests {tested}")


@pytest.mark.parametrize(
    ("rule", "pods", "nodes"),
    [
        ("preferred", 4, "abca"),
        ("required", 3, "abc"),
        ("same_node", 3, "aaa"),
        ("required", 2, "ab"),
    ],
)
def test_pods_are_placed_and_only_their_nodes_are_leased(plan, rule, pods, nodes):
    result = plan({"nodes": ["b", "c"]}, probes="iperf3", pods=pods, one_per_node=rule)
    assert result.placement(result.probes[0]) == list(nodes)
    assert result.other_nodes == sorted(set(nodes) - {"a"})


def test_a_probe_without_enough_fit_nodes_fails_alone(plan):
    result = plan({"nodes": ["b"]}, probes="iperf3, hwloc", one_per_node="required")
    result = result.model_copy(update={"nodes": ["b"], "unfit_nodes": {"a": "lacks the label x=y"}})
    with pytest.raises(CotenantError, match=r"needs 2 .* 1 can take it \(a lacks the label x=y\)"):
        result.placement(result.probes[0])
    assert (result.placement(result.probes[1]), result.other_nodes) == (["b"], ["b"])


class TestBesideABenchmark:
    @pytest.fixture
    def catalogue(self, tmp_path):
        return catalogue_with(tmp_path)

    def test_a_run_without_probes_has_none_in_its_settings_or_fingerprints(self, catalogue):
        for given in ({}, {"probes": None, "probe_options": None}, {"probes": "none"}):
            result = plan_run(catalogue, "cpu_shared", {"site": "lab", **given})
            assert not [key for key in (*result.settings, *result.fingerprints) if "probe" in key]

    def test_watchers_give_the_same_settings_however_they_are_spelled(self, catalogue):
        one, other = (
            plan_run(catalogue, "cpu_shared", {"site": "lab", "probes": names})
            for names in ("vmstat, IOSTAT", ["iostat", "vmstat"])
        )
        assert one.settings == other.settings
        assert "templates/probes/vmstat.yaml" in one.fingerprints
        assert plan_run(catalogue, "cpu_shared", one.settings) == one
        assert RunPlan.model_validate(one.model_dump(mode="json")).settings == one.settings

    @pytest.mark.parametrize(
        ("name", "message"), [("fio", "would disturb .* iostat"), ("custom", "commands: true")]
    )
    def test_only_light_and_allowed_probes_may_run(self, catalogue, name, message):
        with pytest.raises(InputError, match=message):
            plan_run(catalogue, "cpu_shared", {"site": "lab", "probes": name})

    def test_a_study_passes_probes_to_each_run_or_sweeps_them(self, catalogue):
        given = {"site": "lab", "modes": ["cpu_exclusive", "cpu_shared"]}
        study = plan_study(catalogue, given | {"probes": "vmstat"})
        assert [slot.conf["probes"] for slot in study.slots] == [["vmstat"]] * 2
        swept = plan_study(catalogue, given | {"grid": {"probes": [[], ["vmstat"]]}})
        assert sorted(len(plan.watchers) for plan in swept.plans.values()) == [0, 0, 1, 1]

    def test_a_mode_with_its_own_option_named_probes_keeps_it(self, tmp_path):
        option = {"probes": {"description": "Liveness probes.", "default": True}}
        catalogue = catalogue_with(tmp_path, mode_options=option)
        result = plan_run(catalogue, "ours", {"site": "lab", "probes": False})
        assert (result.settings["probes"], result.watchers) == (False, [])
        given = {"site": "lab", "modes": ["ours", "cpu_shared"]}
        study = plan_study(catalogue, given | {"probes": "vmstat", "probe_options": {"vmstat": {}}})
        assert [plan.settings["probes"] for plan in study.plans.values()] == [True, ["vmstat"]]
        swept = plan_study(catalogue, given | {"grid": {"probes": [True, False]}})
        assert [plan.settings.get("probes") for plan in swept.plans.values()] == [True, False, None]
