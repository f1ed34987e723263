"""What pods request, where they may run, and which GPUs that strands."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity

from cotenant.config.quantities import pod_requests, thousandths
from cotenant.planning.placement import fragmentation
from cotenant.planning.placement.model import ClusterState, typical_pods
from cotenant.planning.placement.sweep import read_inputs
from cotenant.planning.stranded.files import read_objects
from tests.support import kube_objects as k
from tests.support.kube_objects import GPU, answer, causes, held, node, noted, pod
from tests.support.placement_oracle import fragmentation_by_cause

PRODUCT = f"{GPU}.product"
TAINT = {"key": "team", "value": "vision", "effect": "NoSchedule"}


def affinity(*terms):
    required = {"nodeSelectorTerms": [{"matchExpressions": list(term)} for term in terms]}
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    }


def needs(key, operator, *values):
    return {"key": key, "operator": operator, "values": values}


def cores_of(**spec):
    (found,) = read_objects([k.saved(pod("p", **spec))])
    return pod_requests(found.spec)["cpu"] / 1000


@pytest.mark.parametrize("text", ["2", "500m", "0.1", "1.5Gi", "129M", "1e3", "12E", "3k", "64Ki"])
def test_quantities_are_read_as_the_kubernetes_client_reads_them(text):
    assert thousandths(text) == parse_quantity(text) * 1000


def test_a_pod_takes_the_most_that_runs_at_one_time():
    first, sidecar = k.container({"cpu": 4}), k.container({"cpu": 2}, restartPolicy="Always")
    assert cores_of(limits={"cpu": 8}) == 1
    assert cores_of(limits={"cpu": 8}, cpu=None) == 8
    assert cores_of(initContainers=[first]) == 4
    assert cores_of(initContainers=[sidecar]) == 3
    assert cores_of(initContainers=[first, sidecar]) == 4
    assert cores_of(initContainers=[sidecar, first], overhead={"cpu": "250m"}) == 6.25
    assert cores_of(resources={"requests": {"cpu": "5"}}) == 5


def test_finished_pods_hold_nothing_and_those_that_end_or_are_daemons_are_not_in_the_mix():
    found = answer(
        node(gpus=8),
        pod("runs"),
        pod("done", status={"phase": "Succeeded"}),
        pod("failed", status={"phase": "Failed"}),
        pod("ending", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}),
        pod("pulling", status={"phase": "Pending"}),
        k.daemon("watcher", limits={GPU: 1}),
        pod("web", limits={}),
    )
    assert held(found) == (8, 4, 4, 0)
    assert (found.summary["gpu_pods"], found.pending) == (2, [])


@pytest.mark.parametrize(
    ("of_node", "of_pod", "cause"),
    [
        ({}, {}, None),
        ({"unschedulable": True}, {}, "node_unavailable"),
        ({"ready": "Unknown"}, {}, "node_unavailable"),
        ({"taints": [TAINT]}, {}, "node_rules"),
        ({"taints": [TAINT | {"effect": "PreferNoSchedule"}]}, {}, None),
        ({"taints": [TAINT]}, {"tolerations": [{"operator": "Exists"}]}, None),
        ({"taints": [TAINT]}, {"tolerations": [TAINT]}, None),
        ({"taints": [TAINT]}, {"tolerations": [TAINT | {"value": "speech"}]}, "node_rules"),
        ({}, {"nodeSelector": {PRODUCT: "Tesla-T4"}}, "gpu_type"),
        ({}, {"nodeSelector": {PRODUCT: k.A100, "zone": "b"}}, "node_rules"),
        ({}, affinity([needs(PRODUCT, "NotIn", k.A100)]), "gpu_type"),
        ({}, affinity([needs(f"{GPU}.memory", "Gt", "50000")]), "gpu_type"),
        ({}, affinity([needs(f"{GPU}.memory", "Gt", "30000")]), None),
        ({}, affinity([needs("zone", "Exists")], [needs(PRODUCT, "In", k.A100)]), None),
        ({}, affinity([needs("zone", "Exists"), needs(PRODUCT, "In", k.A100)]), "node_rules"),
        ({}, {"limits": {f"{GPU}.shared": 1}}, "other_mode"),
        ({}, {"cpu": 65}, "cpu_short"),
        ({}, {"memory": "257Gi"}, "memory_short"),
        ({}, {"limits": {GPU: 1, "rdma/hca": 1}}, "other_short"),
        ({}, {"limits": {GPU: 3}}, "too_few_gpus"),
    ],
)
def test_each_cause_strands_a_node_and_explains_a_pending_pod(of_node, of_pod, cause):
    found = answer(node(**of_node), pod("p", None, **of_pod))
    assert causes(found) == ({cause: 2} if cause else {})
    assert found.summary["unusable_gpus"] == (2 if cause else 0)
    assert found.nodes[0]["main_cause"] == cause
    assert found.pending[0]["cause"] == (cause or "fits")


def test_a_gpu_is_judged_by_the_pods_that_may_use_it():
    on_t4 = {"nodeSelector": {PRODUCT: "Tesla-T4"}}
    found = answer(
        node("a", gpus=4),
        node("b", gpus=4, product="Tesla-T4"),
        node("c", gpus=2, cpu=8),
        pod("any", "a"),
        pod("pair", "b", {GPU: 3}, **on_t4),
        pod("web", "c", {}, cpu=8),
    )
    assert causes(found) == {"too_few_gpus": 1 / 2, "cpu_short": 2}
    assert (found.summary["stranded_pct"], found.summary["unusable_gpus"]) == (25, 2)
    assert found.summary["fragmentation_gpus"] == 3 / 2 + 1 / 2 + 2
    by_node = [(row["node"], row["stranded_gpus"]) for row in found.nodes]
    assert by_node == [("c", 2), ("b", 0.5), ("a", 0)]
    assert [(row["model"], row["gpus"]) for row in found.models] == [(k.A100, 6), ("Tesla-T4", 4)]


def test_a_pool_for_each_kind_of_work_strands_nothing():
    pools = node(), k.hami_node("b"), k.shared_node("c", resource=f"{GPU}.shared")
    pods = pod("p", None), k.hami_pod("q", None), pod("r", None, {f"{GPU}.shared": 1})
    assert answer(*pools, *pods).summary["stranded_gpus"] == 0


def test_without_a_gpu_pod_what_is_stranded_is_unknown_and_not_zero():
    found = answer(node(), node("b", unschedulable=True), pod("web", limits={}))
    assert (found.summary["stranded_gpus"], found.summary["stranded_slivers_gpus"]) == (None, None)
    assert causes(found) == {"node_unavailable": 2}


def test_a_pending_pod_lists_its_causes_nearest_first_with_the_schedulers_message():
    condition = {"type": "PodScheduled", "status": "False", "message": "0/3 nodes are available"}
    found = answer(
        node("full", gpus=1),
        node("small", cpu=2),
        node("closed", unschedulable=True),
        pod("holder", "full"),
        pod("big", None, cpu=4, status={"conditions": [condition]}),
        pod("gated", None, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]),
        pod("odd", None, {"amd.com/gpu": 1}),
    )
    big, gated, foreign = found.pending
    assert big["why"] == "cpu_short on 1, gpus_taken on 1, node_unavailable on 1"
    assert big["scheduler_says"] == condition["message"]
    assert (gated["cause"], foreign["cause"]) == ("gated", "not_understood")


def test_a_pod_whose_claim_is_allocated_needs_only_room_on_that_node():
    cluster = (node(offers={}), k.dra_slice(), k.claim("c", k.allocation("gpu-0", "gpu-1")))
    pods = k.claiming_pod("p", "c", None), k.claiming_pod("q", "c", None, cpu=99)
    assert [row["cause"] for row in answer(*cluster, *pods).pending] == ["fits", "cpu_short"]


def test_two_containers_must_fit_together():
    halves = [k.container({GPU: 1, f"{GPU}mem": 30000})] * 2
    assert answer(k.hami_node(), pod("p", None, containers=halves)).pending[0]["cause"] == "fits"
    assert causes(answer(k.hami_node(gpus=1), pod("p", None, containers=halves))) == {
        "too_few_gpus": 1
    }


def test_a_pod_on_a_node_that_is_not_listed_is_named():
    assert noted(answer(node(), pod("p", "gone")), "not listed") == ["work/p"]


MODELS = st.sampled_from(["A", "B"])
REQUESTS = st.sampled_from([(1, 125), (1, 250), (1, 625), (1, 1000), (2, 1000), (4, 1000)])


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 4]), st.integers(2, 12), MODELS), max_size=4),
    st.lists(st.tuples(REQUESTS, st.integers(1, 6), st.none() | MODELS), min_size=1, max_size=20),
)
def test_fragmentation_equals_that_of_the_placement_simulator(shapes, requests):
    shapes = [(4, 8, "A"), (4, 8, "B"), *shapes]
    objects = [
        node(f"n{n}", gpus, product=model, cpu=cpu) for n, (gpus, cpu, model) in enumerate(shapes)
    ]
    cpu_left = np.array([1000 * cpu for _, cpu, _ in shapes])
    left = np.array([[1000 * (n < gpus) for n in range(4)] for gpus, _, _ in shapes])
    for number, ((count, share), cpu, model) in enumerate(requests):
        at = number % len(shapes)
        gpus = np.flatnonzero(left[at] >= share)[:count]
        fits = len(gpus) == count and cpu_left[at] >= 1000 * cpu and model in (None, shapes[at][2])
        if fits:
            left[at, gpus] -= share
            cpu_left[at] -= 1000 * cpu
        name, on = f"p{number}", f"n{at}" if fits else None
        spec = {"cpu": cpu, "nodeSelector": {PRODUCT: model} if model else {}}
        fraction, groups = {"gpu-fraction": str(share / 1000)}, [f"g{n}" for n in gpus] * int(fits)
        whole = pod(name, on, {GPU: count}, **spec)
        objects.append(whole if share == 1000 else k.kai_pod(name, on, groups, fraction, **spec))

    file = k.saved(*objects)
    nodes, (listed,) = read_inputs(file, [file])
    state = ClusterState(cpu_left, nodes.memory_mib, left, np.zeros_like(left))
    typical = typical_pods(listed.pods, 100)
    lost = fragmentation_by_cause(nodes, state, typical).sum(axis=0) / 1000
    summary = answer(*objects).summary
    assert summary["fragmentation_gpus"] == pytest.approx(lost.sum(), abs=1e-5)
    if not any(model for _, _, model in requests):
        ours = [summary.get(f"stranded_{cause}_gpus", 0) for cause in fragmentation.CAUSES]
        assert ours == pytest.approx(lost, abs=1e-5)
    assert summary["idle_gpus"] == pytest.approx(left.sum() / 1000)
    rising = [summary[f"{name}_gpus"] for name in ("unusable", "stranded", "fragmentation", "idle")]
    assert rising == sorted(rising)
