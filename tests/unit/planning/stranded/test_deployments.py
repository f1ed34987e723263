"""`plan stranded` reads Deployments that are not yet applied, such as those of `plan size`."""

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.stranded.analysis import stranded
from cotenant.planning.stranded.files import merge_snapshots
from tests.support import kube_objects as k
from tests.support.kube_objects import GPU, held
from tests.support.planned_mixes import GPU_MODES, files_of, usual_plan

NODE = "example-gpu-node"
INSTANCES = {"nvidia.com/mig-3g.20gb": 2, "nvidia.com/mig-2g.10gb": 2}
# A node of two GPUs under each mode, and what is allocated and unknown of a card with shares of 0.5
# and 0.3. Under MIG those are three and two slices, and under gpushare 19 and 11 GiB.
CLUSTERS = {
    "exclusive": ([k.node(NODE)], 1, 0),
    "hami": ([k.hami_node(NODE)], 0.8, 0),
    "volcano": ([k.volcano_node(NODE)], 0.8, 0),
    "kai": ([k.node(NODE)], 0.8, 0),
    "fractions": ([k.node(NODE)], 0.8, 0),
    "gpushare": ([k.gpushare_node(NODE)], 30 / 39, 0),
    "mig": ([k.node(NODE, offers=INSTANCES)], 5 / 7, 0),
    "mps_plugin": ([k.shared_node(NODE, replicas=2, strategy="mps")], 1, 0),
    # The scheduler knows no shares in these modes, only that the card is taken.
    "time_slicing": ([k.shared_node(NODE, replicas=2)], 1, 0),
    "dra": ([k.node(NODE, offers={}), k.dra_slice(NODE)], 1, 0),
    **dict.fromkeys(("mps", "mps_v3", "native_pair"), ([k.node(NODE)], 0, 1)),
}


def deployment(replicas, **more):
    pod = k.hami_pod("p", None, mib=16384)
    spec = {"replicas": replicas, "template": {"spec": pod["spec"]}}
    return {"kind": "Deployment", "metadata": {"name": "d"}, "spec": spec, **more}


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("mode", GPU_MODES)
def test_a_plans_files_are_read_back_to_its_shares(mode, cards):
    cluster, allocated, unknown = CLUSTERS[mode]
    written = files_of(*usual_plan(mode, cards)).files
    files = [InputFile(name, x.encode()) for name, x in written.items() if name.endswith(".yaml")]
    found = stranded([merge_snapshots([k.saved(*cluster), *files])])
    allocated, unknown = cards * allocated, cards * unknown
    assert held(found) == pytest.approx((2, allocated, 2 - allocated - unknown, unknown), abs=1e-3)
    assert found.pending == []


def test_replicas_that_find_no_room_are_pending():
    found = k.answer(k.hami_node(), k.hami_pod("there", gpu=0), deployment(4))
    assert held(found) == (2, 1.7, 0.3, 0)
    assert [(row["pod"], row["cause"]) for row in found.pending] == [("d#4", "slivers")]


def test_an_applied_deployment_counts_only_by_its_pods():
    applied = deployment(1, status={"replicas": 1})
    assert held(k.answer(k.hami_node(), k.hami_pod("d-1", mib=16384), applied))[1] == 0.4


@pytest.mark.parametrize("replicas", [10**12, "two"])
def test_a_deployment_that_cannot_be_read_is_refused(replicas):
    with pytest.raises(InputError):
        k.answer(k.hami_node(), deployment(replicas))


@pytest.mark.parametrize(("mib", "percent", "share"), [(4096, 75, 0.75), (20480, 25, 0.5)])
def test_init_containers_that_ask_in_different_units_take_the_larger_share(mib, percent, share):
    limits = [{GPU: 1, f"{GPU}mem": mib}, {GPU: 1, f"{GPU}mem-percentage": percent}]
    pod = k.pod("p", limits={}, initContainers=list(map(k.container, limits)))
    assert held(k.answer(k.hami_node(), pod))[1] == share
