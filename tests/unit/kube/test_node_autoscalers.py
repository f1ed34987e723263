"""The annotations that keep autoscalers from removing a node."""

from uuid import uuid4

import pytest

from cotenant.benchmark.deploy.manifests import load_pod
from cotenant.benchmark.run import Run
from cotenant.jobs.teardown import give_node_back
from cotenant.kube.node.autoscalers import protect_node, release_holder
from cotenant.kube.pods import AttemptId
from tests.gpu.profiles import HELM
from tests.support.builders import gpu_plan
from tests.support.fake_cluster import FakeCluster
from tests.support.simulated_node import SimulatedNode

KARPENTER = "karpenter.sh/do-not-disrupt"
AUTOSCALER = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


class LeasedNode(SimulatedNode):
    def __init__(self, profile=HELM):
        self.store = FakeCluster()
        super().__init__(profile)

    def __getattr__(self, name):
        return getattr(self.store, name)

    def objects(self, *_):
        return []

    @property
    def annotations(self):
        return self.object["metadata"]["annotations"]

    @property
    def is_protected(self):
        return self.annotations.get(KARPENTER) == self.annotations.get(AUTOSCALER) == "true"


@pytest.mark.parametrize("in_study", [True, False])
def test_a_node_is_protected_for_a_run_and_for_as_long_as_its_study_lasts(in_study, tmp_path):
    node = LeasedNode()
    run = Run(
        uuid4(), "bench_exclusive", "manual", node.plan("exclusive"), lambda: node, None, tmp_path
    )
    run.try_acquire_leases()
    if in_study:
        protect_node(node, node.node_name, "study")
    run.attempt(1).clear_nodes()
    assert node.is_protected
    give_node_back(node, run.lease, run.plan, str(run.id))
    assert node.is_protected == in_study
    release_holder(node, node.node_name, "study")
    assert node.annotations == {}


@pytest.mark.parametrize("preset", [{KARPENTER: "true"}, {AUTOSCALER: "false"}])
def test_an_administrators_own_annotations_stay(preset):
    node = LeasedNode()
    node.annotations.update(preset)
    for holder in ("one", "two"):
        protect_node(node, node.node_name, holder)
    release_holder(node, node.node_name, "one")
    assert node.is_protected
    release_holder(node, node.node_name, "two")
    assert node.annotations == preset


def test_two_holders_that_come_at_once_are_both_recorded():
    node = LeasedNode()
    patch_node = node.patch_node

    def overtaken(name, patch):
        node.patch_node = patch_node
        protect_node(node, name, "quicker")
        patch_node(name, patch)

    node.patch_node = overtaken
    protect_node(node, node.node_name, "slower")
    release_holder(node, node.node_name, "slower")
    assert node.is_protected


def test_the_load_pod_protects_its_own_node_from_scale_down():
    annotations = load_pod(gpu_plan(), AttemptId(uuid4(), 1), elsewhere=True)["metadata"][
        "annotations"
    ]
    assert annotations[KARPENTER] == "true"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
