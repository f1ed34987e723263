"""Finds the processes, mounts and cgroups of a home or a node, without using its pid files."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from cotenant.stack.node.cgroups import CGROUP_ROOT, cgroup_name
from cotenant.stack.node.layout import BRIDGE, StateFolder


def _mounts(folder, process="self"):
    escaped = str(folder).replace(" ", r"\040")
    lines = Path(f"/proc/{process}/mountinfo").read_text(errors="replace").splitlines()
    return [line for line in lines if escaped in line]


def _uses(pid, folder):
    links = [Path(f"/proc/{pid}/cwd"), *Path(f"/proc/{pid}/fd").iterdir()]
    return _mounts(folder, pid) or any(link.readlink().is_relative_to(folder) for link in links)


def processes_using(folder):
    """Return the processes that have an open file, a working directory or a mount in `folder`."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            found += [process] if process.pid != os.getpid() and _uses(process.pid, folder) else []
    return found


def traces(folder, node_folder):
    """Return the processes, mounts, cgroups and network devices found, omitting empty kinds."""
    found = {
        "processes": processes_using(folder),
        "mounts": _mounts(folder),
        "cgroups": [
            path
            for path, _, _ in os.walk(CGROUP_ROOT)
            if Path(path).name == cgroup_name(StateFolder(node_folder))
        ],
        "devices": [name for name in psutil.net_if_addrs() if name == BRIDGE],
    }
    return {kind: each for kind, each in found.items() if each}


def survivors(processes):
    """Return the processes that are still alive. Zombies count as dead."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def kill_at_once(processes):
    """Kill the processes, suspending all of them first so that none can clean up after another."""
    for sent in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(sent)
