"""Reads stranded GPU capacity from the real API server, and compares it with the scheduler."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from cotenant.planning.stranded.analysis import stranded
from cotenant.planning.stranded.cluster_state import Snapshot
from cotenant.planning.stranded.files import read_objects
from cotenant.planning.stranded.live import take_snapshot
from cotenant.stack.clusters import cluster_at
from tests.gpu.gpu_operator import MIG_CONFIG, PLUGINS
from tests.support import kube_objects as k
from tests.support.kube_objects import GPU, held
from tests.support.real_stack import eventually


def read_stranded(kubeconfig):
    return stranded([take_snapshot(cluster_at(kubeconfig), "lab")])


@contextmanager
def pods(stack, *manifests):
    """Create the pods, wait for the scheduler's decisions, and yield the bound pods' names."""

    def decided_pod(name):
        found = stack.cluster.pod("default", name)
        return found if "nodeName" in found["spec"] or found["status"].get("conditions") else None

    names, bound = [each["metadata"]["name"] for each in manifests], set()
    try:
        for name, each in zip(names, manifests, strict=True):
            each["metadata"]["namespace"] = "default"
            each["spec"]["terminationGracePeriodSeconds"] = 0
            for container in (*each["spec"]["containers"], *each["spec"].get("initContainers", [])):
                container["image"] = stack.node.image
            stack.cluster.create(each)
            if "nodeName" in eventually(lambda name=name: decided_pod(name), 60, 0.1)["spec"]:
                bound.add(name)
        yield bound
    finally:
        for name in reversed(names):
            stack.cluster.delete_pod("default", name)
        eventually(lambda: not any(stack.cluster.pod("default", name) for name in names), 60, 0.1)


def small(make, name, **more):
    return make(name, None, **{"cpu": "10m", "memory": "32Mi", **more})


@contextmanager
def labelled(stack, labels, mode):
    """Set labels on the node for the block, and wait until the node is seen to be in `mode`."""

    def switch(to, expected):
        stack.cluster.patch_node(stack.node.name, {"metadata": {"labels": to}})
        eventually(lambda: read_node() == (expected, 0), 60)

    def read_node():
        objects = read_objects([take_snapshot(cluster_at(stack.kubeconfig), "lab")])
        (host,) = Snapshot.of(objects, "lab", needs_pods=False).hosts
        return host.mode, host.unknown

    before = stack.cluster.node(stack.node.name)["metadata"]["labels"]
    try:
        switch(labels, mode)
        yield
    finally:
        back = {key: before.get(key) for key in labels}
        stack.cluster.patch_node(stack.node.name, {"metadata": {"labels": back}})
        eventually(lambda: set(stack.gpu.operator.running) == {"nvidia"}, 60)
        # HAMi's plugin leaves this behind.
        stale = {"annotations": {"hami.io/node-nvidia-register": None}}
        stack.cluster.patch_node(stack.node.name, {"metadata": stale})
        switch(back, "whole")


def test_a_sites_own_rights_are_enough_to_explain_what_the_scheduler_refuses(stack):
    sidecar = k.container({"cpu": 4000}, name="sidecar", restartPolicy="Always")
    requests = {
        "too-few-gpus": {"limits": {GPU: 3}},
        "cpu-short": {"initContainers": [sidecar]},
        "gpu-type": {"nodeSelector": {f"{GPU}.product": "Tesla-T4"}},
    }
    with pods(stack, *(small(k.pod, name, **more) for name, more in requests.items())) as bound:
        found = read_stranded(stack.kubeconfig)
    assert (bound, held(found), found.summary["unusable_gpus"]) == (set(), (2, 0, 2, 0), 2)
    assert {row["cause"].replace("_", "-"): row["pod"] for row in found.pending} == {
        name: f"default/{name}" for name in requests
    }
    assert all("0/1 nodes" in row["scheduler_says"] for row in found.pending)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "labels", "limits", "fitting", "allocated"),
    [
        ("whole", {}, {GPU: 1}, 2, 2),
        ("time-slicing", {"nvidia.com/device-plugin.config": "time-slicing-2"}, {GPU: 1}, 4, 2),
        ("MIG", {MIG_CONFIG: "all-3g.20gb"}, {"nvidia.com/mig-3g.20gb": 1}, 4, 1.714),
        ("HAMi", PLUGINS["hami"], {GPU: 1, f"{GPU}mem": 24576}, 2, 1.2),
        ("gpushare", PLUGINS["gpushare"], {"aliyun.com/gpu-mem": 40}, 2, 2),
    ],
)
def test_a_full_node_is_read_as_full(stack, mode, labels, limits, fitting, allocated):
    # HAMi's webhook would set both.
    hami = {"schedulerName": "hami-scheduler", "runtimeClassName": "nvidia"}
    spec = hami if mode == "HAMi" else {}
    requests = [small(k.pod, f"p{n}", limits=limits, **spec) for n in range(fitting + 1)]
    with labelled(stack, labels, mode), pods(stack, *requests) as bound:
        found = read_stranded(stack.kubeconfig)
    assert (len(bound), held(found)[:2]) == (fitting, (2, allocated))
    assert found.summary["stranded_gpus"] == found.summary["idle_gpus"]
    assert [row["cause"] for row in found.pending] == [
        "slivers" if mode == "HAMi" else "gpus_taken"
    ]


@pytest.mark.long
def test_dra_is_read_with_the_right_to_list_claims_and_unknown_without(stack):
    claim = k.claim("shared") | {"apiVersion": "resource.k8s.io/v1"}
    claim["metadata"]["namespace"] = "default"
    sharing = [k.claiming_pod(name, "shared", None, cpu="10m", memory="32Mi") for name in "pq"]
    with labelled(stack, PLUGINS["dra"], "DRA"):
        stack.cluster.create(claim)
        try:
            with pods(stack, *sharing) as bound:
                with_right, without = (
                    read_stranded(stack.admin_kubeconfig),
                    read_stranded(stack.kubeconfig),
                )
        finally:
            stack.cluster.delete_object(claim["apiVersion"], "ResourceClaim", "default", "shared")
    assert (bound, held(with_right), held(without)) == ({"p", "q"}, (2, 1, 1, 0), (2, 0, 0, 2))
    assert k.noted(without, "grant the right to list") == ["default/p", "default/q"]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("kubectl"), reason="there is no kubectl")
@pytest.mark.parametrize("form", ["json", "yaml"])
def test_what_kubectl_prints_gives_the_live_answer(stack, tmp_path, form):
    def answer(*source):
        printed = stack.command("plan", "stranded", *source, "--format", "json").stdout
        return json.loads(printed) | {"source": None}

    get = ["kubectl", "--kubeconfig", stack.admin_kubeconfig, "--cache-dir", tmp_path, "get"]
    with pods(stack, small(k.pod, "one"), small(k.pod, "two", limits={GPU: 2})):
        printed = subprocess.check_output([*get, "nodes,pods", "-A", "-o", form], timeout=60)
        live = answer("--site", "lab")
    (tmp_path / "saved").write_bytes(printed)
    assert answer("--cluster", tmp_path / "saved") == live
    assert (live["allocated_gpus"], live["stranded_too_few_gpus_gpus"]) == (1, 0.5)
