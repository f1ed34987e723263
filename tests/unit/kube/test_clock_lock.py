"""The next holder of a node restores a clock that a dead run has left locked."""

import json

import pytest

from cotenant.kube.client import RefusedError
from cotenant.kube.node.clock_lock import CLOCKS_ANNOTATION, record_clocks
from cotenant.kube.node.switch import SwitchError
from tests.support.fake_cluster import FakeCluster
from tests.support.simulated_node import SimulatedNode


class LockedNode(SimulatedNode):
    """A node with a locked clock, whose pods end at once with `exit_code`. None refuses them."""

    def __init__(self, exit_code):
        self.exit_code, self.created, self.store = exit_code, [], FakeCluster()
        super().__init__()
        self.take("exclusive", attach="uuid")
        record_clocks(self, self.site, {})
        self.objects = self.events = lambda *_: []

    def __getattr__(self, name):
        return getattr(self.store, name)

    def create(self, created):
        if created["kind"] == "Pod" and self.exit_code is None:
            raise RefusedError("violates PodSecurity")
        self.created.append(created)
        (self.pod_objects if created["kind"] == "Pod" else self.config_map_objects).append(created)

    def pod(self, namespace, name):
        status = {"state": {"terminated": {"exitCode": self.exit_code}}}
        return self.created[-1] | {"status": {"containerStatuses": [status]}}

    def log(self, namespace, name):
        return b"Traceback\nGPU is lost\n"


def test_the_clock_is_restored_by_a_pod_and_then_the_node_is_as_before():
    node = LockedNode(0)
    assert node.hold.restore()
    settings = json.loads(node.created[-1]["spec"]["containers"][0]["command"][-1])
    assert (settings["device"], settings["saved"]) == ({"uuid": node.site.device.uuid}, {})
    assert node.state() == node.at_rest
    assert node.pod_objects == node.config_map_objects == []
    assert not node.hold.restore()


@pytest.mark.parametrize(("exit_code", "cause"), [(1, "GPU is lost"), (None, "PodSecurity")])
def test_a_clock_that_cannot_be_restored_keeps_its_annotation_and_the_taint(exit_code, cause):
    node = LockedNode(exit_code)
    with pytest.raises(SwitchError, match=f"{cause}.*nvidia-smi -i GPU-.* --reset-gpu-clocks"):
        node.hold.restore()
    assert CLOCKS_ANNOTATION in node.object["metadata"]["annotations"]
    assert node.object["spec"]["taints"]
    assert node.pod_objects == node.config_map_objects == []
