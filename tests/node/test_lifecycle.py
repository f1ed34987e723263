"""Starting, stopping and recovering. Each test leaves the node running."""

import json
from pathlib import Path

import psutil

from cotenant.stack.node.layout import StateFolder
from tests.node.harness import Harness, eventually


def survivors(processes: list[psutil.Process]) -> list[psutil.Process]:
    return [
        process
        for process in processes
        if process.is_running() and process.as_dict(["status"])["status"] != psutil.STATUS_ZOMBIE
    ]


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
    cgroups = [] if harness.node.limits_gap else json.loads(state.cgroup_record.read_text())

    harness.call("[node.stop(), node.stop()]")

    assert not survivors(processes)
    assert not harness.node.is_running()
    assert not harness.node.is_ready()
    assert not [folder for folder in cgroups if Path(folder).exists()]
    assert "x" * 110 not in Path("/proc/self/mountinfo").read_text()
    assert not state.scratch.exists()

    harness.call("node.start()")

    assert state.kubeconfig.read_text() == kubeconfig
    assert harness.api().read_namespaced_config_map("kept", "default").metadata.name == "kept"
    assert harness.pod_names() == []


def test_start_recovers_after_sigkill(harness: Harness) -> None:
    harness.create_pod("victim", ["sleep", "1000"])
    harness.wait_for("victim", "Running")
    processes = harness.processes()

    harness.launcher().kill()
    eventually(lambda: not survivors(processes), "the node's processes have ended")
    assert not harness.node.is_running()
    harness.call("node.start()")

    assert harness.output_of("victim", ["echo", "back"]) == "back\n"
