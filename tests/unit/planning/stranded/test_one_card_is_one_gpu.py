"""However a node advertises a card, it counts once and under its own model."""

import json

import pytest

from cotenant.planning.placement.sweep import read_inputs
from cotenant.planning.stranded.analysis import stranded
from cotenant.planning.stranded.files import reduce_snapshot
from tests.support import kube_objects as k
from tests.support.kube_objects import GPU, UUIDS, answer, held, node, noted, pod

TYPE = "node.kubernetes.io/instance-type"
REGISTER = "hami.io/node-nvidia-register"


def bare_node(offers, labels=None, **more):
    return node(gpus=0, offers=offers, labels=labels, **more)


@pytest.mark.parametrize("resource", [GPU, f"{GPU}.shared"])
@pytest.mark.parametrize(
    ("instance_type", "gpus", "model"),
    [
        ("g5.xlarge", 1, "a10g"),
        ("g6e.12xlarge", 4, "l40s"),
        ("ml.p5.48xlarge", 8, "h100"),
        ("Standard_NC48ads_A100_v4", 2, "A100"),
        ("g2-standard-32", 1, "nvidia-l4"),
        ("a3-megagpu-8g", 8, "nvidia-h100-mega-80gb"),
        ("a2-highgpu-4g", 4, "nvidia-tesla-a100"),
    ],
)
def test_the_instance_type_tells_replicas_from_gpus(instance_type, gpus, model, resource):
    shared = bare_node({resource: 4 * gpus}, {TYPE: instance_type})
    found = answer(shared, pod("p", limits={resource: 1}))
    assert (held(found), found.nodes[0]["model"]) == ((gpus, 0.25, gpus - 0.25, 0), model)


@pytest.mark.parametrize(
    "labels",
    [
        {TYPE: "g5.xlarge"},
        {"cloud.google.com/gke-max-shared-clients-per-gpu": 4},
        {TYPE: "g5.xlarge", f"{GPU}.count": 4},
    ],
)
def test_feature_discovery_that_misses_the_sharing_does_not_hide_it(labels):
    shared = node(gpus=1, offers={GPU: 4}, labels={f"{GPU}.replicas": 1} | labels)
    assert held(answer(shared, pod("p"))) == (1, 0.25, 0.75, 0)


@pytest.mark.parametrize(
    "objects",
    [
        [bare_node({GPU: 4}, {"nvidia.com/device-plugin.config": "sliced"})],
        [bare_node({GPU: 4}, {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"})],
        [bare_node({GPU: 4}, {f"{GPU}.product": "Tesla-T4-SHARED"})],
        [bare_node({GPU: 7}, {"nvidia.com/mig.config": "all-1g.5gb"})],
        [bare_node({GPU: 10}, annotations={"hami.io/node-handshake": "Reported"})],
        [bare_node({GPU: 10}), k.hami_pod("h")],
        [bare_node({GPU: 40})],
    ],
)
def test_what_may_be_replicas_of_an_unknown_number_of_gpus_is_not_counted(objects):
    file = k.saved(*objects, node("b"), pod("p"))
    found = stranded([reduce_snapshot(file)])
    assert (held(found), found.summary["uncounted_nodes"]) == ((2, 0, 2, 0), 1)
    assert noted(found, "may be replicas") == ["a"]


@pytest.mark.parametrize(
    "offers", [{GPU: 1, "nvidia.com/mig-1g.5gb": 7}, {"nvidia.com/mig-1g.5gb": 28}]
)
def test_mig_instances_do_not_add_to_the_labelled_gpus(offers):
    found = answer(node(gpus=1, offers=offers), pod("p", limits={"nvidia.com/mig-1g.5gb": 1}))
    assert (held(found), noted(found, "more GPUs offered")) == ((1, 0, 0, 1), ["a"])


def instance(number, profile="1g.5gb", **more):
    facts = {"uuid": f"MIG-{number}", "parentUUID": UUIDS[0], **more}
    return k.dra_device(f"mig-{number}", type="mig", profile=profile, **facts)


WHOLE_GPU = k.dra_device("gpu-0", uuid=UUIDS[0])


def test_a_claim_on_a_gpu_that_is_listed_beside_its_instances_holds_all_of_it():
    slices = k.dra_slice(devices=[WHOLE_GPU, *map(instance, range(7))])
    found = answer(bare_node({}), slices, k.claim("c", k.allocation("gpu-0")))
    assert held(found) == (1, 1, 0, 0)


def test_partitionable_devices_are_counted_by_their_gpu():
    devices = [WHOLE_GPU, *map(instance, range(7)), instance(7, "7g.40gb")]
    counters = {"consumesCounters": [{"counterSet": "gpu-0"}]}
    found = answer(bare_node({}), k.dra_slice(devices=[device | counters for device in devices]))
    assert (held(found), noted(found, "overlap")) == ((1, 0, 0, 1), ["a"])


def test_gpus_that_dra_and_the_plugin_both_offer_count_once():
    found = answer(bare_node({GPU: 2}), k.dra_slice(), pod("p"))
    assert (held(found), noted(found, "two ways")) == ((2, 0, 0, 2), ["a"])


def test_older_generations_and_a_second_pool_add_no_gpu():
    old = k.dra_slice(devices=[*map(instance, range(7)), k.dra_device("gpu-5", uuid=UUIDS[5])])
    other_pool = k.dra_slice(generation=3)
    other_pool["spec"]["pool"]["name"] = "other"
    claim = k.claim("c", k.allocation("gpu-1"))
    found = answer(bare_node({}), old, k.dra_slice(generation=2), other_pool, claim)
    assert held(found) == (2, 1, 1, 0)


def test_slices_that_do_not_show_all_the_gpus_are_not_understood():
    part = k.dra_slice()
    part["spec"]["pool"]["resourceSliceCount"] = 2
    orphans = k.dra_slice("b", [instance(n, parentUUID="") for n in range(7)])
    found = answer(bare_node({}), part, bare_node({}, name="b"), orphans, node("c"))
    assert (held(found), found.summary["uncounted_nodes"]) == ((2, 0, 2, 0), 2)


def hami_node(*cards, **more):
    listed = [
        {"id": UUIDS[n], "count": 10, "devmem": mib, "type": name, "health": True, **more}
        for n, name, mib in cards
    ]
    # Feature discovery describes one of the models, and counts only that.
    labelled = {"gpus": 1, "product": "NVIDIA-L40S", "annotations": {REGISTER: json.dumps(listed)}}
    return node(offers={GPU: 10 * len({card[0] for card in cards})}, **labelled)


L40S, T4 = (0, "NVIDIA L40S", 48000), (1, "NVIDIA-Tesla T4", 16000)


def by_model(found):
    return {row["model"]: (row["gpus"], row["allocated_gpus"]) for row in found.models}


def test_hamis_register_counts_each_card_once_in_any_mode():
    assert held(answer(hami_node(L40S, L40S), k.hami_pod("p", mib=12000))) == (1, 0.25, 0.75, 0)
    assert held(answer(hami_node(L40S, T4, mode="mig"))) == (2, 0, 0, 2)


def test_mixed_cards_on_a_hami_node_keep_their_models():
    t4_only = k.hami_pod("p", mib=8000, gpu=1, annotations={"nvidia.com/use-gputype": "T4"})
    found = answer(hami_node(L40S, T4), t4_only)
    assert by_model(found) == {"NVIDIA-L40S": (1, 0), "Tesla-T4": (1, 0.5)}
    assert [row["stranded_gpus"] for row in found.models] == [1, 0]
    [row] = found.nodes
    assert (row["model"], row["gpus"], row["stranded_gpus"]) == ("NVIDIA-L40S + Tesla-T4", 2, 1)


def test_mixed_cards_on_a_dra_node_keep_their_models():
    devices = [instance(0, "3g.20gb"), instance(1, "4g.20gb")]
    devices.append(k.dra_device("gpu-1", uuid=UUIDS[1], productName="NVIDIA L4"))
    found = answer(bare_node({}), k.dra_slice(devices=devices), k.claim("c", k.allocation("gpu-1")))
    assert by_model(found) == {k.A100: (1, 0), "NVIDIA-L4": (1, 1)}


def test_a_pod_is_placed_with_its_share_of_the_card_that_it_is_on():
    t4_only = k.hami_pod("p", mib=8000, gpu=1, annotations={"nvidia.com/use-gputype": "T4"})
    file = k.saved(hami_node(L40S, T4), t4_only, k.hami_pod("q", mib=4000, gpu=1))
    nodes, [listed] = read_inputs(file, [file])
    assert (list(nodes.models), [*nodes.gpus, *nodes.cpu_milli]) == (
        ["NVIDIA-L40S", "Tesla-T4"],
        [1, 1, 32000, 32000],
    )
    assert (list(listed.pods.gpu_specs), [*listed.pods.gpu_milli]) == (["Tesla-T4", ""], [500, 250])
