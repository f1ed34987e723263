"""Tests that the real node gives pods what benchmarks need: volumes, network, exec and limits."""

import contextlib
import os

import psutil
import pytest
from kubernetes import stream

from tests.node.harness import PYTHON, Harness, eventually

PAYLOAD_BYTES = 3_000_000
SERVER = f"""
import socket
listener = socket.create_server(("", 8000))
print("listening", flush=True)
while True:
    with listener.accept()[0] as caller:
        caller.sendall(b"x" * {PAYLOAD_BYTES})
        caller.recv(1)
"""
CLIENT = f"""
import multiprocessing, socket, sys
multiprocessing.Lock()
socket.gethostbyname("localhost")
print(len(socket.create_connection((sys.argv[1], 8000)).makefile("rb").read({PAYLOAD_BYTES})))
"""
# This script ends as soon as the kernel has throttled it, so that no duration is asserted.
SPIN_UNTIL_THROTTLED = """
cd /sys/fs/cgroup/cpu 2>/dev/null || cd /sys/fs/cgroup
until grep -q '^nr_throttled [1-9]' cpu.stat; do :; done
cat cpu.max 2>/dev/null || cat cpu.cfs_quota_us cpu.cfs_period_us
"""


@pytest.fixture
def server_ip(harness: Harness) -> str:
    if "server" not in harness.pod_names():
        harness.create_pod("server", [PYTHON, "-c", SERVER])
    address = harness.wait_for("server", "Running").pod_ip
    eventually(lambda: "listening" in harness.log("server"), "the server listens")
    return address


def execute(harness: Harness, pod: str, *command: str) -> str:
    connect = harness.api().connect_get_namespaced_pod_exec
    return stream.stream(connect, pod, "default", command=command, stdout=True, stderr=True)


def test_a_pod_runs_host_programs_with_its_volumes(harness: Harness) -> None:
    settings = {"metadata": {"name": "settings"}, "data": {"greeting": "hello\n"}}
    harness.api().create_namespaced_config_map("default", settings)
    volumes = {"/settings": {"configMap": {"name": "settings"}}, "/out": {"emptyDir": {}}}
    script = "cp /settings/greeting /tmp && cp /tmp/greeting /out && cat /out/greeting && id -un"

    assert harness.output_of("volumes", ["sh", "-c", script], volumes=volumes) == "hello\nroot\n"


def test_pods_reach_each_other(harness: Harness, server_ip: str) -> None:
    assert execute(harness, "server", "cat", "/etc/hostname") == "server\n"
    assert int(harness.output_of("client", [PYTHON, "-c", CLIENT, server_ip])) == PAYLOAD_BYTES


@pytest.mark.usefixtures("server_ip")
def test_port_forward_carries_megabytes(harness: Harness) -> None:
    connect = harness.api().connect_get_namespaced_pod_portforward
    forward = stream.portforward(connect, "server", "default", ports="8000")
    with forward.socket(8000).makefile("rb") as incoming:
        payload = incoming.read(PAYLOAD_BYTES)
    forward.close()

    assert payload == b"x" * PAYLOAD_BYTES


@pytest.mark.usefixtures("server_ip")
def test_a_pod_can_read_its_own_cgroup_but_not_change_it(harness: Harness) -> None:
    script = """
    cd /sys/fs/cgroup/cpu 2>/dev/null || cd /sys/fs/cgroup
    grep -x 1 cgroup.procs; mkdir child 2>/dev/null || echo refused
    """

    assert execute(harness, "server", "sh", "-c", script).split() == ["1", "refused"]


@pytest.mark.usefixtures("server_ip")
def test_a_host_pid_pod_sees_other_pods_and_leaves_no_child_behind(harness: Harness) -> None:
    server_uid = harness.api().read_namespaced_pod("server", "default").metadata.uid
    script = f"sleep 4321 & grep -ls {server_uid}/etc-hosts /proc/[0-9]*/mountinfo; true"

    assert harness.output_of("watcher", ["sh", "-c", script], hostPID=True).startswith("/proc/")
    assert ["sleep", "4321"] not in [each.as_dict()["cmdline"] for each in harness.processes()]


def test_deleting_running_pods_ends_their_children(harness: Harness) -> None:
    def children() -> int:
        count = 0
        for process in harness.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                count += process.cmdline() == ["sleep", "4322"]
        return count

    pods = {"parent": False, "host-pid-parent": True}
    for name, host_pid in pods.items():
        harness.create_pod(name, ["sh", "-c", "sleep 4322 & wait"], hostPID=host_pid)
    eventually(lambda: children() == len(pods), "each pod has a child")

    for name in pods:
        harness.api().delete_namespaced_pod(name, "default")
    eventually(lambda: pods.keys().isdisjoint(harness.pod_names()), "the pods are gone")

    assert children() == 0


def test_every_core_is_allocatable(harness: Harness) -> None:
    allocatable = harness.api().read_node(harness.node.name).status.allocatable

    assert allocatable["cpu"] == str(os.cpu_count())


def test_limits_are_enforced_unless_the_node_says_otherwise(harness: Harness) -> None:
    hog = [PYTHON, "-c", "import time; time.sleep(1); print(len(b'x' * 200_000_000))"]
    if harness.node.limits_gap:
        assert harness.output_of("hog", hog, limits={"memory": "64Mi"}) == "200000000\n"
        return
    harness.create_pod("hog", hog, limits={"memory": "64Mi"})
    quota = harness.output_of("spin", ["sh", "-c", SPIN_UNTIL_THROTTLED], limits={"cpu": "250m"})
    [container] = harness.wait_for("hog", "Failed").container_statuses

    assert quota.split() == ["25000", "100000"]
    assert container.state.terminated.exit_code == 137
