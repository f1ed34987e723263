"""The part of the power-cut test that runs inside the virtual machine.

Usage: `python -m tests.vm.in_guest before|after NODE_FOLDER`.
"""

import sys
from pathlib import Path

from tests.node.harness import Harness, eventually
from tests.support.traces import survivors, traces

CONFIG_MAP = {"metadata": {"name": "kept"}, "data": {"written": "before the power cut"}}


def before(harness):
    """Start the node, and create a pod and a ConfigMap for the power cut to hit."""
    harness.node.start()
    harness.create_pod("victim", ["sleep", "100000"])
    harness.wait_for("victim", "Running")
    harness.api().create_namespaced_config_map("default", CONFIG_MAP)


def after(harness):
    """Check that the node restarts with its data, enforces limits and stops without a trace."""
    assert (harness.folder / "cgroups.json").exists(), "The node was stopped in good order."
    assert not harness.node.is_running()
    harness.node.start()
    assert harness.api().read_namespaced_config_map("kept", "default").data == CONFIG_MAP["data"]
    assert harness.pod_names() == []

    script = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/memory.max; echo read; exec sleep 100000"
    harness.create_pod("limited", ["sh", "-c", script], limits={"cpu": "500m", "memory": "64Mi"})
    harness.wait_for("limited", "Running")
    limits = eventually(lambda: "read" in (log := harness.log("limited")) and log, "it has read")
    assert limits.split() == ["50000", "100000", str(64 * 2**20), "read"], limits

    processes = harness.processes()
    assert traces(harness.folder, harness.folder).keys() == {"processes", "cgroups"}
    harness.node.stop()
    assert not (left := survivors(processes) or traces(harness.folder, harness.folder)), left


if __name__ == "__main__":
    {"before": before, "after": after}[sys.argv[1]](Harness(Path(sys.argv[2]), as_user=[]))
