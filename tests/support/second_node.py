"""A second real node for the embedded node's cluster, with its own kubelet, containerd and pods.

A veth pair joins the two nodes' networks, and routes lead from each node's pods to the other's.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from cotenant.stack.node import api, layout
from cotenant.stack.node.certificates import ensure_certificates
from cotenant.stack.node.cgroups import remove_cgroups
from cotenant.stack.node.isolation import NETWORK_FILE
from cotenant.stack.node.layout import BootPlan
from cotenant.stack.processes import Daemon
from cotenant.stack.state import write_private

NAME, ADDRESS, POD_SUBNET = "cotenant-second", "10.88.1.1", "10.88.1.0/24"
_BOTH_SUBNETS = "10.88.0.0/23"
_FIRST_END, _SECOND_END = "10.88.255.1", "10.88.255.2"
_PROGRAM = Path(__file__).with_name("second_node_init.py")
_START_LIMIT_S = 300


class SecondNode:
    """Make it before `first` starts, since the API server reads its authorities only then.

    Every container on it finds `image_folders` in place, as if its image held them. The node has
    nothing in `absent_folders`, such as those of the first node's GPU driver.
    """

    name = NAME

    def __init__(self, first, folder, image_folders=(), absent_folders=()):
        if os.geteuid():
            pytest.skip("only root can join the networks of two nodes")
        self.image_folders, self.absent_folders = list(image_folders), list(absent_folders)
        self._first = layout.StateFolder(first.kubeconfig.parent)
        self._state = layout.StateFolder(Path(folder).resolve())
        self._daemon, self._relay = (Daemon(name, self._state.root) for name in ("node", "relay"))
        # An authority's key is never stored, so each node has its own, and both trust both.
        ensure_certificates(self._first)
        subprocess.run(self._command("certificates"), check=True)
        both = self._first.authority.read_text() + self._state.authority.read_text()
        for state in (self._first, self._state):
            write_private(state.authority, both)

    def __enter__(self):
        plan = BootPlan.load(self._first.plan)
        if plan.rootless:
            pytest.skip("the nodes' networks cannot be joined without CAP_SYS_ADMIN")
        with contextlib.ExitStack() as stack:
            stack.callback(self._stop)
            replace(plan, in_systemd_scope=False).save(self._state.plan)
            self._daemon.start(self._command("boot"))
            self._daemon.wait_until((self._state.scratch / "has-network").exists, _START_LIMIT_S)
            self._connect(_init_pid(self._first), _init_pid(self._state))
            (self._state.scratch / "is-connected").touch()
            with api.admin_client(self._first, plan.port) as client:
                self._daemon.wait_until(lambda: _takes_pods(client), _START_LIMIT_S)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _command(self, job):
        settings = {
            "state": str(self._state.root),
            "layout": {"NODE_NAME": NAME, "NODE_IP": ADDRESS, "POD_SUBNET": POD_SUBNET},
            "api_address": layout.NODE_IP,
            "image_folders": list(map(str, self.image_folders)),
            "absent_folders": list(map(str, self.absent_folders)),
        }
        return [sys.executable, "-P", str(_PROGRAM), job, json.dumps(settings)]

    def _connect(self, first, second):
        pair = f"link add uplink netns {first} type veth peer name uplink netns {second}"
        subprocess.run(["ip", *pair.split()], check=True)
        for pid, own, other, subnet in (
            (first, _FIRST_END, _SECOND_END, POD_SUBNET),
            (second, _SECOND_END, _FIRST_END, layout.POD_SUBNET),
        ):
            script = (
                f"ip address add {own}/30 dev uplink; ip link set uplink up; "
                f"ip route add {subnet} via {other}; echo 1 > /proc/sys/net/ipv4/ip_forward"
            )
            subprocess.run([*_in_network_of(pid), "sh", "-ec", script], check=True)
            # containerd watches this file, and gives each later pod the route.
            file = Path(f"/proc/{pid}/root{NETWORK_FILE}")
            network = json.loads(file.read_text())
            network["plugins"][0]["ipam"]["routes"] = [{"dst": _BOTH_SUBNETS}]
            file.write_text(json.dumps(network))
        self._relay.start([*_in_network_of(first), *self._command("relay")])

    def _stop(self):
        for daemon in (self._daemon, self._relay):
            daemon.stop(first_signal=signal.SIGKILL)
        remove_cgroups(self._state)
        shutil.rmtree(self._state.scratch, ignore_errors=True)


def _in_network_of(pid):
    return ["nsenter", f"--target={pid}", "--net"]


def _init_pid(state):
    daemon = Daemon("node", state.root)  # Only the first node has a supervisor.
    return psutil.Process(daemon.restarts().service_pid or daemon.pid()).children()[0].pid


def _takes_pods(client):
    node = client.get(f"/api/v1/nodes/{NAME}").json()
    conditions = node["status"].get("conditions", []) if node["kind"] == "Node" else []
    is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return is_ready and not node["spec"].get("taints")
