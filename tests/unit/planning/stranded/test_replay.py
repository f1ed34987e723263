"""Converting a real cluster into the placement simulator's input."""

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.placement.sweep import read_inputs
from tests.support import kube_objects as k
from tests.support.kube_objects import GPU, node, pod, saved

NODES = [
    k.hami_node("a", cpu=32, memory="64Gi"),
    k.shared_node("b", replicas=3, product="Tesla-T4"),
    node("closed", unschedulable=True),
    node("plain", gpus=0, offers={}),
]
PODS = [
    k.daemon("agent", cpu=2, memory="1Gi"),
    pod("web", limits={}, cpu=6, memory="3Gi"),
    k.hami_pod("quarter", mib=10240, gpu=0, cpu=4, memory="8Gi"),
    pod("third", "b", nodeSelector={f"{GPU}.product": "Tesla-T4-SHARED"}),
    k.hami_pod("waits", None, mib=4096, cores=30),
    pod("huge", None, {GPU: 16}),
]


def rows(pods):
    columns = (pods.cpu_milli, pods.memory_mib, pods.gpus, pods.gpu_milli, pods.gpu_specs)
    return dict(zip(pods.names, zip(*columns, strict=True), strict=True))


@pytest.mark.parametrize(
    "files", [[saved(*NODES, *PODS)] * 2, [saved(*NODES, name="n"), saved(*PODS, name="p")]]
)
def test_gpu_pods_are_placed_afresh_on_open_nodes_and_the_others_stay(files):
    nodes, (listed,) = read_inputs(files[0], files[1:])
    assert (nodes.names, nodes.gpus.tolist()) == (["a", "b"], [2, 2])
    assert (nodes.cpu_milli[0], nodes.memory_mib[0]) == (24_000, 60 * 1024)
    assert rows(listed.pods) == {
        "work/quarter": (4000, 8192, 1, 250, ""),
        "work/third": (1000, 1024, 1, 333, "Tesla-T4"),
        "work/waits": (1000, 1024, 1, 300, ""),
    }
    assert any("leaves out" in note and "work/huge" in note for note in listed.notes)
    assert listed.notes[-1].endswith("have 4 GPUs; the cluster has 6")


def test_a_saved_cluster_combines_with_a_table_of_nodes_or_of_pods():
    cluster = saved(*NODES, *PODS)
    planned = InputFile("nodes.csv", b"cpu_milli,memory_mib,gpu,model\n96000,500000,8,H100\n")
    nodes, (listed,) = read_inputs(planned, [cluster])
    assert (nodes.gpus.tolist(), listed.pods.names) == ([8], ["work/quarter", "work/waits"])
    expected = InputFile("pods.csv", b"cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,1,1,500\n")
    nodes, (listed,) = read_inputs(saved(*NODES), [expected])
    assert (nodes.cpu_milli.tolist(), len(listed.pods)) == ([32_000, 64_000], 1)
    with pytest.raises(InputError, match="has no nodes"):
        read_inputs(planned, [saved(*PODS)])


def test_a_cluster_with_nothing_to_place_is_refused():
    for objects, message in (
        ([node(), PODS[0]], "no pod asks"),
        ([NODES[2], pod("p", None)], "no node is ready"),
    ):
        with pytest.raises(InputError, match=message):
            read_inputs(saved(*objects), [saved(*objects)])
