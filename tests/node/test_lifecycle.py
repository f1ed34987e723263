"""Starting, stopping and recovering. Each test leaves the node running."""

import pytest

from cotenant.stack.node.layout import StateFolder
from tests.node.harness import Harness, eventually
from tests.support.traces import kill_at_once, survivors, traces


def test_starting_a_running_node_changes_nothing(harness: Harness) -> None:
    launcher = harness.launcher()
    harness.call("node.start()")

    assert harness.launcher() == launcher
    assert harness.node.is_ready()
    assert harness.node.limits_gap == harness.call("inspect_host().limits_gap")


def test_stop_leaves_only_the_data(harness: Harness) -> None:
    state = StateFolder(harness.folder)
    harness.api().create_namespaced_config_map("default", {"metadata": {"name": "kept"}})
    harness.create_pod("left-over", ["sleep", "1000"])
    harness.wait_for("left-over", "Running")
    processes, kubeconfig = harness.processes(), state.kubeconfig.read_text()
    kinds = traces(harness.folder, harness.folder).keys()
    assert kinds == ({"processes"} if harness.node.limits_gap else {"processes", "cgroups"})

    harness.call("[node.stop(), node.stop()]")

    assert not survivors(processes)
    assert not harness.node.is_running()
    assert not harness.node.is_ready()
    assert traces(harness.folder, harness.folder) == {}
    assert not state.scratch.exists()

    harness.call("node.start()")

    assert state.kubeconfig.read_text() == kubeconfig
    assert harness.api().read_namespaced_config_map("kept", "default").metadata.name == "kept"
    assert harness.pod_names() == []


DAEMONS = ["etcd", "kube-apiserver", "kubelet", "containerd", "kube-controller", "kube-scheduler"]


@pytest.mark.parametrize(
    "victim",
    ["init", *(pytest.param(each, marks=pytest.mark.long) for each in ["launcher", *DAEMONS])],
)
def test_the_node_boots_again_by_itself_after_sigkill(harness: Harness, victim: str) -> None:
    harness.create_pod("cut-off", ["sleep", "1000"])
    harness.wait_for("cut-off", "Running")
    supervisor, *processes = harness.processes()
    [init] = harness.launcher().children()
    by_name = {each.name()[:15]: each for each in init.children()}

    (by_name | {"init": init, "launcher": harness.launcher()})[victim].kill()
    eventually(lambda: not survivors(processes), "the node's processes have ended")
    eventually(harness.node.is_ready, "the node is ready again")

    assert harness.supervisor() == supervisor
    assert harness.pod_names() == []
    assert harness.output_of("back", ["echo", "back"]) == "back\n"
    harness.api().delete_namespaced_pod("back", "default")


@pytest.mark.long
@pytest.mark.parametrize("victims", ["supervisor", "everything"])
def test_stop_clears_what_a_crash_has_left(harness: Harness, victims: str) -> None:
    harness.api().create_namespaced_config_map("default", {"metadata": {"name": victims}})
    harness.create_pod(victims, ["sleep", "1000"])
    harness.wait_for(victims, "Running")
    processes = harness.processes()

    kill_at_once(processes if victims == "everything" else [harness.supervisor()])
    eventually(lambda: not harness.node.is_running(), "the node has ended")
    harness.call("node.stop()")

    assert not survivors(processes)
    assert traces(harness.folder, harness.folder) == {}
    harness.call("node.start()")
    assert harness.api().read_namespaced_config_map(victims, "default").metadata.name == victims
