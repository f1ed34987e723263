"""How much of a node this user can run on this host."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cotenant.errors import CotenantError
from cotenant.stack.node import cgroups
from cotenant.stack.processes import run_checked

_SYSTEMD_SCOPE = ["systemd-run", "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
_NOT_ENFORCED = "CPU and memory limits are not enforced"


@dataclass(frozen=True)
class Privileges:
    rootless: bool
    limits_gap: str | None
    in_systemd_scope: bool = False


def choose_privileges() -> Privileges:
    is_root = _is_real_root()
    if is_root and namespace_failure(rootless=False):
        gap = f"{_NOT_ENFORCED}, because root lacks CAP_SYS_ADMIN: use a privileged container."
        return Privileges(rootless=True, limits_gap=gap)
    if _systemd_delegates(rootless=not is_root):
        return Privileges(rootless=not is_root, limits_gap=None, in_systemd_scope=True)
    if not is_root:
        return Privileges(rootless=True, limits_gap=_plain_user_gap())
    # runc does without cgroups only in a user namespace, so root may need one too.
    root_gap = _root_gap()
    return Privileges(rootless=root_gap is not None, limits_gap=root_gap)


def scope_command(rootless: bool) -> list[str]:
    """Runs the command that follows it in a cgroup that systemd leaves to that command."""
    manager = "--user" if rootless else "--system"
    return [*_SYSTEMD_SCOPE, manager, "--description=cotenant node", "--"]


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


def _systemd_delegates(rootless: bool) -> bool:
    if cgroups.cgroup_version() == 1:
        return False
    own_cgroup = "$(sed -n s/^0:://p /proc/self/cgroup)"
    list_controllers = ["sh", "-c", f'cat "{cgroups.CGROUP_ROOT}{own_cgroup}/cgroup.controllers"']
    try:
        controllers = run_checked([*scope_command(rootless), *list_controllers])
    except CotenantError:
        return False
    return set(controllers.split()) >= cgroups.NEEDED_V2


def _plain_user_gap() -> str:
    if cgroups.cgroup_version() == 1:
        return f"{_NOT_ENFORCED}, because cgroup v1 lets only root set them: run as root."
    return (
        f"{_NOT_ENFORCED}, because systemd delegates no cgroup to this user: run as root, or "
        "from a login session whose user@.service has 'Delegate=cpu memory pids'."
    )


def _root_gap() -> str | None:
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
