"""The manifests of probe pods, and the nodes that can take them."""

import re

import pytest

from cotenant.config.secrets import redacted
from cotenant.kube.node.facts import visiting_load_pod
from cotenant.kube.rbac import rights_for
from cotenant.probes.plan import plan_probes
from cotenant.probes.pods import PodPlacement, pod_name_part, probe_pod, unfit_nodes
from cotenant.probes.runner import runner_config
from tests.support.builders import ATTEMPT
from tests.support.probe_sites import catalogue_with


@pytest.fixture
def plan(tmp_path):
    def planned(allowed=None, site=None, **given):
        return plan_probes(
            catalogue_with(tmp_path, allowed, **site or {}), {"site": "lab", **given}
        )

    return planned


def pods(plan):
    [planned] = plan.probes
    manifests = []
    for pod, node in zip(planned.pods, plan.placement(planned), strict=True):
        setting = planned.setting(pod, workers={"worker-1": "10.0.0.2"})
        runner = runner_config(planned.probe, planned.options, setting)
        place = PodPlacement(node, plan.params.node_selector)
        manifests.append(probe_pod(plan, ATTEMPT, planned, pod, runner, place))
    return manifests


def mounted(pod):
    sources = {each["name"]: each for each in pod["spec"]["volumes"]}
    return {
        each["mountPath"]: sources[each["name"]] | each
        for each in pod["spec"]["containers"][0]["volumeMounts"]
    }


def env(pod):
    return {each["name"]: each["value"] for each in pod["spec"]["containers"][0]["env"]}


def test_a_pod_has_no_privilege_that_its_probe_does_not_need(plan):
    [plain], [with_host_pid] = pods(plan(probes="vmstat")), pods(plan(probes="pidstat"))
    assert ("hostPID" in plain["spec"], with_host_pid["spec"]["hostPID"]) == (False, True)
    assert plain["spec"]["automountServiceAccountToken"] is False
    assert "securityContext" not in str(plain)
    assert plain["spec"]["activeDeadlineSeconds"] > 0
    assert ATTEMPT.labels.items() <= plain["metadata"]["labels"].items()


def test_a_pod_on_another_node_is_pinned_to_it_and_labelled_with_it(plan):
    job_plan = plan({"nodes": ["b"]}, probes="iperf3", node_selector={"zone": "x"})
    launcher, worker = pods(job_plan)
    assert launcher["spec"]["nodeSelector"] == {"kubernetes.io/hostname": "a", "zone": "x"}
    assert worker["spec"]["nodeSelector"] == {"zone": "x"}
    [term] = worker["spec"]["affinity"]["nodeAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]["nodeSelectorTerms"]
    assert term["matchFields"][0]["values"] == ["b"]
    assert [pod["metadata"]["labels"]["cotenant/node"] for pod in (launcher, worker)] == ["a", "b"]
    assert ["/srv/models" in mounted(pod) for pod in (launcher, worker)] == [True, False]
    assert ("a", "b") in [
        right.names for right in rights_for(job_plan.site) if right.resource == "leases"
    ]


def test_volumes_are_read_only_unless_asked_and_reach_only_their_containers(plan):
    allowed = {"claims": ["c"], "secrets": ["s"], "writable_host_paths": ["/data"]}
    addons = [
        {"addon": "volume_claim", "source": "c", "path": "/mnt/c", "containers": "worker"},
        {"addon": "volume_secret", "source": "s", "path": "/mnt/s", "containers": "worker-2"},
        {"addon": "volume_host_path", "source": "/data", "path": "/mnt/d", "writable": True},
    ]
    manifests = pods(plan(allowed, probes="iperf3", pods=3, addons=addons))
    assert [
        {path: item["readOnly"] for path, item in mounted(pod).items() if path.startswith("/mnt/")}
        for pod in manifests
    ] == [
        {"/mnt/d": False},
        {"/mnt/c": True, "/mnt/d": False},
        {"/mnt/c": True, "/mnt/s": True, "/mnt/d": False},
    ]
    assert mounted(manifests[2])["/mnt/s"]["secret"] == {"secretName": "s"}


def test_fio_writes_to_the_model_cache_and_has_none_of_the_collectors_limits(plan):
    site = {"hub": {"cache": {"claim": "m"}}, "resources": {"collector": {"limits": {"cpu": "1"}}}}
    [pod] = pods(plan(site=site, probes="fio"))
    assert mounted(pod)["/scratch"]["persistentVolumeClaim"] == {
        "claimName": "m",
        "readOnly": False,
    }
    assert "limits" not in pod["spec"]["containers"][0]["resources"]


def test_the_sites_variables_reach_neither_the_warehouse_nor_a_users_command(plan):
    site = {"env": {"HTTPS_PROXY": "http://me:hunter2@proxy"}}
    [pod] = pods(job_plan := plan(site=site, probes="vmstat"))
    assert "hunter2" in env(pod)["HTTPS_PROXY"]
    assert "hunter2" not in str(pods(redacted(job_plan)))
    options = {"custom": {"command": ["echo", "$(HOME)"]}}
    [custom] = pods(plan({"commands": True}, site, probes="custom", probe_options=options))
    assert "hunter2" not in str(custom)
    assert custom["spec"]["containers"][0]["command"][-1] == "$$(HOME)"


def test_each_gpu_pod_sees_one_gpu_of_the_sites_own_node(plan):
    job_plan = plan({"nodes": ["b"]}, {"like": "example-gpu"}, probes="gpu-bandwidth", pods=2)
    assert [env(pod)["NVIDIA_VISIBLE_DEVICES"] for pod in pods(job_plan)] == [
        device.uuid for device in job_plan.site.devices
    ]
    assert job_plan.other_nodes == []


def test_any_probe_name_gives_a_valid_and_distinct_pod_name(plan):
    [planned] = plan(probes="iperf3", pods=64).probes
    renamed = (
        planned.model_copy(update={"probe": planned.probe.model_copy(update={"name": name})})
        for name in ("a_b", "a.b", "a-b", "x" * 50)
    )
    names = {ATTEMPT.name(pod_name_part(each, each.pods[-1])) for each in renamed}
    assert len(names) == 4
    assert all(re.fullmatch(r"[a-z0-9-]{1,63}", name) for name in names)


class Nodes:
    def __init__(self, *pods, **nodes):
        self.pods_on, self.node = lambda _: pods, nodes.get


def node(name, ready="True", taint=None, **labels):
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    }


def test_a_node_that_cannot_take_a_probe_is_left_out_with_the_reason(plan):
    cluster = Nodes(
        a=node("a"),
        b=node("b", taint="cotenant/held", disk="ssd"),
        c=node("c", ready="False", disk="ssd"),
        d=node("d", taint="reserved", disk="ssd"),
    )
    assert unfit_nodes(cluster, plan().site, "abcde", {"disk": "ssd"}) == {
        "a": "lacks the label disk=ssd",
        "c": "is not Ready",
        "d": "has the taint reserved, which the site does not tolerate",
        "e": "is not in the cluster",
    }


@pytest.mark.parametrize(
    ("home", "phase", "is_guest"),
    [("c", "Running", True), ("b", "Running", False), ("c", "Failed", False)],
)
def test_another_runs_load_generator_counts_as_holding_a_node(home, phase, is_guest):
    pod = {
        "metadata": {"name": "load", "labels": {"cotenant/node": home}},
        "status": {"phase": phase},
    }
    assert bool(visiting_load_pod(Nodes(pod, {"metadata": {"name": "anyones"}}), "b")) == is_guest
