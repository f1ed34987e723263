"""Reads the parts of a host that an installed Docker engine would change."""

import os
from pathlib import Path

import psutil

from cotenant.stack.node.cgroups import CGROUP_ROOT, cgroup_name
from cotenant.stack.processes import run_checked
from tests.deploy.docker_engine import IPTABLES, iptables_environment

DOCKER_FOLDERS = ("/etc/docker", "/opt/containerd", "/run/docker", "/var/lib/docker")


def network_state(engine):
    """Return the devices, routes and firewall rules of the calling thread's network namespace."""
    save = [engine.packages / IPTABLES, "iptables-save"]
    rules = run_checked(save, iptables_environment(engine.packages)).splitlines()
    return {
        "devices": psutil.net_if_addrs(),
        "routes": Path("/proc/thread-self/net/route").read_text(),
        "forwarding": Path("/proc/sys/net/ipv4/ip_forward").read_text(),
        # The other lines hold the time and packet counts.
        "firewall": [rule for rule in rules if rule.startswith(("*", "-"))],
    }


def host_state(engine, folder):
    """Return the host's network state and its Docker-related folders, mounts and cgroups.

    Mounts under `folder`, the test's temporary folder, are listed too.
    """
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True)]
    cgroup = cgroup_name(engine.state)
    return {
        "network": network_state(engine),
        "folders": [name for name in DOCKER_FOLDERS if Path(name).exists()],
        "mounts": [name for name in mounts if "docker" in name or str(folder) in name],
        "cgroups": [top for top, below, _ in os.walk(CGROUP_ROOT) if cgroup in below],
    }
