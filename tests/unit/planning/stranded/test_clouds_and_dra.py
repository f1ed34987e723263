"""Nodes that only their cloud has labelled, and DRA nodes that serve extended resources."""

import pytest

from cotenant.planning.stranded.analysis import stranded
from cotenant.planning.stranded.files import reduce_snapshot
from tests.support import kube_objects as k
from tests.support.kube_objects import GPU, UUIDS, answer, causes, held, node, noted, pod

CLOUDS = {
    "karpenter.k8s.aws/instance-gpu-count": {"karpenter.k8s.aws/instance-gpu-name": "a10g"},
    "eks.amazonaws.com/instance-gpu-count": {"eks.amazonaws.com/instance-gpu-name": "l4"},
    "karpenter.azure.com/sku-gpu-count": {"karpenter.azure.com/sku-gpu-name": "A100"},
    "cloud.google.com/gke-accelerator-count": {"cloud.google.com/gke-accelerator": "nvidia-l4"},
    "aliyun.accelerator/nvidia_count": {"aliyun.accelerator/nvidia_name": "NVIDIA-A10"},
}
AWS, _, _, GKE, _ = CLOUDS
UNREAD_CLASS = "DeviceClass"


def cloud_node(gpus, offers, label=AWS, labels=None, name="a", **more):
    labels = {label: gpus, **CLOUDS[label], **(labels or {})}
    return node(name, gpus=0, offers=offers, labels=labels, **more)


@pytest.mark.parametrize("resource", [GPU, f"{GPU}.shared"])
@pytest.mark.parametrize("label", CLOUDS)
def test_replicas_are_not_counted_as_gpus(label, resource):
    found = answer(cloud_node(1, {resource: 4}, label), pod("p", limits={resource: 1}))
    assert held(found) == (1, 0.25, 0.75, 0)
    assert (found.nodes[0]["mode"], [found.nodes[0]["model"]]) == (
        "time-slicing",
        list(CLOUDS[label].values()),
    )
    assert noted(found, "replicas", "assumed") == ["a"]


def test_whole_gpus_need_no_assumption_and_one_that_is_not_offered_is_counted():
    found = answer(cloud_node(4, {GPU: 3}), pod("p"))
    assert (held(found), causes(found), found.notes) == ((4, 1, 3, 0), {"not_offered": 1}, [])


def test_replicas_are_derived_from_the_capacity_when_a_gpu_is_unhealthy():
    found = answer(cloud_node(2, {GPU: 10}, capacity={GPU: 20}), pod("p"))
    assert (held(found), causes(found)) == ((2, 0.1, 1.9, 0), {"not_offered": 1})


def test_a_count_that_does_not_divide_the_offer_is_not_understood():
    found = answer(cloud_node(2, {GPU: 5}), pod("p"))
    assert (held(found), noted(found, "more GPUs offered")) == ((2, 0, 0, 2), ["a"])


def test_the_clouds_count_includes_gpus_without_a_mig_instance():
    labels = {"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}
    labels["cloud.google.com/gke-gpu-partition-size"] = "1g.5gb"
    found = answer(cloud_node(2, {GPU: 7}, GKE, labels), pod("p"))
    assert (held(found), causes(found)) == ((2, 0.143, 1.857, 0), {"not_offered": 1})


def test_other_makers_accelerators_are_not_counted_as_idle_gpus():
    tpu = node("tpu", gpus=0, offers={}, labels={GKE: 4})
    amd = cloud_node(1, {}, labels={"karpenter.k8s.aws/instance-gpu-manufacturer": "amd"}, name="b")
    assert held(answer(node(), tpu, amd, pod("p"))) == (2, 1, 1, 0)


def test_a_selector_on_the_clouds_gpu_name_is_a_choice_of_model():
    label = "eks.amazonaws.com/instance-gpu-count"
    waiting = pod("p", on=None, nodeSelector={"eks.amazonaws.com/instance-gpu-name": "h100"})
    assert causes(answer(cloud_node(1, {GPU: 1}, label), waiting)) == {"gpu_type": 1}


def dra_node(version="v1.34.3"):
    manifest = node(offers={})
    manifest["status"]["nodeInfo"] = {"kubeletVersion": version, "machineID": "private"}
    return manifest


def device_class(name=k.DRIVER, **spec):
    return {"kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def served_pod(name, claim_name):
    mappings = [{"containerName": "main", "resourceName": GPU, "requestName": "request-0"}]
    status = {"resourceClaimName": claim_name, "requestMappings": mappings}
    return pod(name, status={"extendedResourceClaimStatus": status})


def test_a_device_class_offers_its_gpus_under_its_extended_resource():
    cluster = (dra_node(), k.dra_slice(), pod("p", on=None))
    found = answer(*cluster, device_class(extendedResourceName=GPU))
    assert (causes(found), found.pending[0]["cause"], found.notes) == ({}, "fits", [])


def test_a_device_class_without_an_extended_resource_offers_its_gpus_to_claims_only():
    found = answer(dra_node("v1.36.0"), k.dra_slice(), pod("p", on=None), device_class())
    assert (causes(found), found.notes) == ({"other_mode": 2}, [])


@pytest.mark.parametrize(
    ("version", "stranded_by_cause"),
    [("v1.35.2", {"other_mode": 2}), ("v1.36.1-eks-4f2", {}), ("", {"other_mode": 2})],
)
def test_without_device_classes_the_version_decides_and_a_note_says_so(version, stranded_by_cause):
    found = answer(dra_node(version), k.dra_slice(), pod("p", on=None))
    assert (causes(found), noted(found, UNREAD_CLASS, "assumed")) == (stranded_by_cause, ["a"])


@pytest.mark.parametrize("claims", [[k.claim("made", k.allocation("gpu-1"))], []])
def test_a_pod_that_dra_serves_holds_its_gpu_once_and_shows_that_dra_serves_the_resource(claims):
    found = answer(dra_node(), k.dra_slice(), served_pod("p", "made"), *claims)
    assert (held(found), causes(found), found.notes) == ((2, 1, 1, 0), {}, [])


def test_a_class_that_selects_a_mig_profile_offers_only_those_instances():
    devices = [
        k.dra_device(name, type="mig", profile=name, parentUUID=UUIDS[0])
        for name in ("3g.20gb", "4g.20gb")
    ]
    cel = {"expression": f"device.attributes['{k.DRIVER}'].profile == '3g.20gb'"}
    resource = "nvidia.com/mig-3g.20gb"
    found = answer(
        node(gpus=1, offers={}),
        k.dra_slice(devices=devices),
        device_class("three", extendedResourceName=resource, selectors=[{"cel": cel}]),
        pod("p", on=None, limits={resource: 1}),
    )
    assert (causes(found), found.pending[0]["cause"]) == ({"other_mode": 0.571}, "fits")


def test_a_pod_can_ask_by_the_implicit_resource_of_a_class():
    limits = {f"deviceclass.resource.kubernetes.io/{k.DRIVER}": 2}
    [pending] = answer(dra_node(), k.dra_slice(), pod("p", on=None, limits=limits)).pending
    assert (pending["asks"], pending["cause"]) == ("2 x DRA", "fits")


def test_a_reduced_snapshot_keeps_the_dra_fields_and_drops_private_ones():
    objects = (dra_node("v1.36.0"), k.dra_slice(), k.claim("made", k.allocation("gpu-1")))
    file = k.saved(*objects, served_pod("p", "made"), device_class(extendedResourceName=GPU))
    assert stranded([reduce_snapshot(file)]) == stranded([file])
    assert b"private" not in reduce_snapshot(file).content


def test_a_gpu_that_a_slice_lists_beside_its_mig_instances_is_one_gpu():
    instances = [
        k.dra_device(f"mig-{n}", type="mig", profile="1g.5gb", parentUUID=UUIDS[0])
        for n in range(7)
    ]
    devices = [k.dra_device("gpu-0", uuid=UUIDS[0]), *instances]
    claim = k.claim("c", k.allocation("mig-0"))
    found = answer(node(gpus=1, offers={}), k.dra_slice(devices=devices), claim)
    assert held(found) == (1, 0.143, 0.857, 0)
