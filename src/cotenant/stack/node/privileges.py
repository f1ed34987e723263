"""How much of a node this user can run on this host."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cotenant.stack.node import cgroups

_SYSTEMD_SCOPE = ["systemd-run", "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
_NOT_ENFORCED = "CPU and memory limits are not enforced"


@dataclass(frozen=True)
class Privileges:
    rootless: bool
    limits_gap: str | None
    in_systemd_scope: bool = False


def choose_privileges() -> Privileges:
    if not _is_real_root():
        gap = f"{_NOT_ENFORCED}, because only root may create the node's cgroups: run as root."
        return Privileges(rootless=True, limits_gap=gap)
    if namespace_failure(rootless=False):
        gap = f"{_NOT_ENFORCED}, because root lacks CAP_SYS_ADMIN: use a privileged container."
        return Privileges(rootless=True, limits_gap=gap)
    if cgroups.cgroup_version() == 2 and _systemd_delegates():
        return Privileges(rootless=False, limits_gap=None, in_systemd_scope=True)
    # runc does without cgroups only in a user namespace, so root may need one too.
    cgroup_gap = _cgroup_gap()
    return Privileges(rootless=cgroup_gap is not None, limits_gap=cgroup_gap)


def scope_command() -> list[str]:
    """Runs the command that follows it in a cgroup that systemd leaves to that command."""
    return [*_SYSTEMD_SCOPE, "--description=cotenant node", "--"]


def namespace_failure(rootless: bool) -> str | None:
    """The kernel's objection to the node's namespaces, found by trying them in a child."""
    program = Path(__file__).with_name("namespaces.py")
    trial = subprocess.run(
        [sys.executable, "-P", program, "rootless" if rootless else "root"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return (trial.stderr.strip() or "the trial was killed") if trial.returncode else None


def _is_real_root() -> bool:
    whole_range = ["0", "0", str(2**32 - 1)]
    uid_map = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and (
        not uid_map.exists() or uid_map.read_text().split() == whole_range
    )


def _systemd_delegates() -> bool:
    if not (Path("/run/systemd/system").is_dir() and shutil.which("systemd-run")):
        return False
    available = (cgroups.CGROUP_ROOT / "cgroup.controllers").read_text().split()
    return set(available) >= cgroups.NEEDED_V2


def _cgroup_gap() -> str | None:
    memberships = cgroups.own_memberships()
    if not memberships or not all(os.access(each.folder, os.W_OK) for each in memberships):
        return f"{_NOT_ENFORCED}, because {cgroups.CGROUP_ROOT} is read-only: mount it writable."
    if cgroups.cgroup_version() == 1:
        missing = cgroups.NEEDED_V1.difference(*(each.controllers for each in memberships))
        if missing:
            names = ", ".join(sorted(missing))
            return f"{_NOT_ENFORCED}, because cgroup controllers are missing: mount {names}."
    elif not cgroups.delegating_ancestor(memberships[0].folder):
        return (
            f"{_NOT_ENFORCED}, because no cgroup passes its controllers on: write "
            f"'+cpu +memory +pids' to {cgroups.CGROUP_ROOT}/cgroup.subtree_control."
        )
    return None
