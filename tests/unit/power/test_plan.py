"""Planning a power run: its params, steps, pods and device time."""

import json
from uuid import uuid4

import pytest
import yaml

from cotenant.common.errors import InputError
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import Site, SitePower
from cotenant.kube.pods import AttemptId
from cotenant.kube.rbac import rights_for
from cotenant.power.plan import EarlierRun, PowerPlan, plan_power, spread_clocks, worker_counts
from cotenant.power.record.pods import clock_lock_pod, power_collector_pod, server_pod, stress_pod
from cotenant.stack.site_setup.local_doctor import local_meters, site_meters


@pytest.fixture
def consenting(own_templates):
    for name in ("example", "example-gpu"):
        site = yaml.safe_load((bundled_dir() / f"include/templates/sites/{name}.yaml").read_text())
        text = yaml.safe_dump(site | {"power": {"may_lock_clocks": True}})
        own_templates(f"sites/{name.replace('example', 'mine')}.yaml", text)
    return Catalogue()


@pytest.mark.parametrize("site", ["example", "example-gpu"])
def test_the_defaults_give_many_workloads_and_the_settings_give_the_same_plan(catalogue, site):
    plan = plan_power(catalogue, {"site": site})
    assert len(plan.stresses) >= 20
    assert plan.serves
    assert plan_power(catalogue, plan.settings) == plan
    assert PowerPlan.model_validate(json.loads(plan.model_dump_json())) == plan


def test_lists_are_read_as_people_type_them(catalogue):
    given = {"Site": "Example-GPU", "loads": "Memory, SERVING", "duty-cycles": "10; 90"}
    plan = plan_power(catalogue, given | {"concurrency": 8, "model": None})
    assert [(stress.load, stress.level) for stress in plan.stresses] == [
        ("memory", 10),
        ("memory", 90),
    ]
    assert [level.load for level in plan.run.levels] == [8]
    assert "gate" in plan.notes()[1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loads": "comptue"}, "the nearest is 'compute'"),
        ({"loads": "stream"}, "stream cannot run on the GPU"),
        ({"workers": [2]}, "workers: .* GPU"),
        ({"site": "example", "duty_cycles": 50}, "duty_cycles: .* CPU"),
        ({"duty_cycles": [0]}, "greater than or equal to 5"),
        ({"duty_cycles": [50, 50]}, "50 is listed twice"),
        ({"device": "gpu7"}, "unknown device 'gpu7'"),
        ({"clock_steps": 2}, "may_lock_clocks .* example-gpu"),
        ({"engine": "dynamo"}, "starts its server itself"),
        ({"stress_s": 600, "rest_s": 600, "duty_cycles": list(range(10, 26))}, "the limit is"),
        ({"retrain_from": "abcd", "idle_s": 9}, "idle_s: a retraining"),
        ({"image": "mine"}, "unknown key 'image'"),
    ],
)
def test_a_bad_param_is_named(catalogue, given, message):
    with pytest.raises(InputError, match=message):
        plan_power(catalogue, {"site": "example-gpu"} | given)


def test_worker_counts_are_keplers_and_stay_few():
    assert worker_counts(2) == [1, 2]
    assert worker_counts(6) == [1, 2, 4, 6]
    assert worker_counts(16) == [1, 2, 4, 8, 16, 24]
    for cores in range(1, 1017):
        counts = worker_counts(cores)
        assert counts == sorted(set(counts))
        assert len(counts) <= 16
        assert cores <= counts[-1] <= cores + 8


def test_locked_clocks_are_among_those_that_the_device_supports():
    assert spread_clocks(range(210, 1411, 15), 3) == [1125, 840, 570]
    assert spread_clocks([1000], 3) == [1000]


def test_a_dry_run_adds_up_the_device_time(cotenant, consenting):
    sets = ["site=mine-gpu", "loads=compute", "duty_cycles=[50, 100]", "clock_steps=2"]
    words = [word for each in sets for word in ("--set", each)]
    code, out, errors = cotenant("run", "power_model", *words, "--dry-run", "--format", "json")
    assert not code
    rows = {row["part"]: (row["steps"], row["device_s"]) for row in json.loads(out)}
    assert rows == {"start-up": (0, 60), "idle": (3, 100 + 2 * 30), "compute": (6, 6 * 38)}
    assert "about 7 min" in errors


def test_a_retraining_needs_no_node_nor_even_its_site(catalogue):
    earlier = EarlierRun(str(uuid4()), "gone", "node-7", "gpu")
    plan = plan_power(catalogue, {"retrain_from": "abcd", "isolator": "min"}, lambda _: earlier)
    assert (plan.needs_node, plan.device_s, plan.on_gpu) == (False, 0, True)
    assert (plan.site.name, plan.site.node) == ("gone", "node-7")
    assert plan.settings["retrain_from"] == earlier.job_id


def test_every_pod_gets_the_chosen_gpu_and_only_the_keeper_a_privilege(consenting):
    plan = plan_power(consenting, {"site": "mine-gpu", "device": "GPU1", "clock_steps": 1})
    attempt, uuid = AttemptId(uuid4(), 1), "GPU-11111111-1111-1111-1111-111111111111"
    pods = [make(plan, attempt) for make in (clock_lock_pod, stress_pod, server_pod)]
    for pod in pods:
        variables = pod["spec"]["containers"][0]["env"]
        assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": uuid} in variables
    pods.append(power_collector_pod(plan, attempt, host_pid=True))
    assert ["SYS_ADMIN" in json.dumps(pod) for pod in pods] == [True, False, False, False]
    assert all(pod["spec"]["activeDeadlineSeconds"] > 2 * plan.device_s for pod in pods)


def test_a_cpu_site_may_note_a_lock_on_its_node_only_with_its_consent(consenting):
    def may_patch(name):
        site = plan_power(consenting, {"site": name}).site
        return any("patch" in right.verbs for right in rights_for(site))

    assert [may_patch("example"), may_patch("mine")] == [False, True]


def test_doctor_names_a_sites_meters_and_finds_this_machines(consenting, tmp_path):
    cpu, gpu = (consenting.get(Site, name) for name in ("example", "mine-gpu"))
    assert site_meters(gpu) == "power_model reads NVML. Clock steps are allowed"
    site = cpu.model_copy(update={"power": SitePower(rapl=False, rapl_path=str(tmp_path))})
    assert site_meters(site).startswith("none")
    assert "has no RAPL" in local_meters(site)
    (zone := tmp_path / "powercap/intel-rapl/intel-rapl:0").mkdir(parents=True)
    (zone / "energy_uj").write_text("1")
    assert local_meters(site) == "power_model reads RAPL"
