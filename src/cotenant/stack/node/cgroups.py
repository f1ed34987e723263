"""The node's own cgroups: where they go, and how they are joined and removed."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cotenant.common.errors import CotenantError
from cotenant.common.retry import wait_until
from cotenant.stack.node.layout import StateFolder
from cotenant.stack.state import write_private

CGROUP_ROOT = Path("/sys/fs/cgroup")
NEEDED_V1 = {"cpu", "cpuacct", "cpuset", "memory", "devices", "pids"}
NEEDED_V2 = {"cpu", "memory", "pids"}


@dataclass(frozen=True)
class Membership:
    """A process's cgroup in one hierarchy. `controllers` is empty for the v2 hierarchy."""

    controllers: tuple[str, ...]
    folder: Path


def cgroup_version() -> int:
    return 2 if (CGROUP_ROOT / "cgroup.controllers").exists() else 1


def own_memberships() -> list[Membership]:
    """Return this process's cgroup in each mounted hierarchy."""
    cgroups, mounts = Path("/proc/self/cgroup"), Path("/proc/self/mountinfo")
    return parse_memberships(
        cgroups.read_text(), mounts.read_text(errors="replace"), cgroup_version()
    )


def parse_memberships(cgroups: str, mountinfo: str, version: int) -> list[Membership]:
    """Return a process's cgroup folder in each hierarchy of this cgroup version.

    `cgroups` and `mountinfo` are the texts of /proc/PID/cgroup and /proc/PID/mountinfo.
    """
    memberships = []
    for line in cgroups.splitlines():
        _, names, path = line.split(":", 2)
        controllers = tuple(names.split(",")) if names else ()
        if (version == 1) == bool(controllers) and (
            folder := _find_folder(controllers, path, mountinfo)
        ):
            memberships.append(Membership(controllers, folder))
    return memberships


def _find_folder(controllers: tuple[str, ...], path: str, mountinfo: str) -> Path | None:
    for line in reversed(mountinfo.splitlines()):
        fields = line.split(" ")
        root, target = (Path(_unescape(field)) for field in fields[3:5])
        kind, options = fields[-3], fields[-1].split(",")
        if (
            kind == ("cgroup" if controllers else "cgroup2")
            and set(controllers) <= set(options)
            and target.is_relative_to(CGROUP_ROOT)
            and Path(path).is_relative_to(root)
        ):
            return target / Path(path).relative_to(root)
    return None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def delegating_ancestor(folder: Path) -> Path | None:
    """Return the nearest v2 cgroup, from `folder` upwards, whose children can be given limits."""
    for candidate in (folder, *folder.parents):
        control = candidate / "cgroup.subtree_control"
        if os.access(control, os.W_OK) and set(control.read_text().split()) >= NEEDED_V2:
            return candidate
    return None


def cgroup_name(state: StateFolder) -> str:
    return f"cotenant-{hashlib.sha256(bytes(state.root)).hexdigest()[:10]}"


def join_new_cgroups(state: StateFolder, in_systemd_scope: bool) -> list[Membership]:
    """Move this process into a new cgroup in each hierarchy, and return those cgroups."""
    joined = [
        Membership(own.controllers, _parent_for(own, in_systemd_scope) / cgroup_name(state))
        for own in own_memberships()
    ]
    # They are recorded first, so that a crash cannot leave a cgroup that `stop` does not know.
    write_private(state.cgroup_record, json.dumps([str(each.folder) for each in joined]))
    for membership in joined:
        folder = membership.folder
        folder.mkdir(exist_ok=True)
        if "cpuset" in membership.controllers:
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (folder / setting).write_text((folder.parent / setting).read_text())
        _join(folder)
        if in_systemd_scope:
            _pass_controllers_down(folder.parent)
    return joined


def make_room_for_pods(folder: Path) -> None:
    """Move this process from the v2 cgroup `folder` into a child, and enable limits for children.

    In v2, a cgroup that limits its children may hold no process itself.
    """
    leaf = folder / "daemons"
    leaf.mkdir(exist_ok=True)
    _join(leaf)
    _pass_controllers_down(folder)


def remove_cgroups(state: StateFolder) -> None:
    """Delete the cgroups that `join_new_cgroups` recorded, with all their children."""
    try:
        folders = [Path(folder) for folder in json.loads(state.cgroup_record.read_text())]
    except FileNotFoundError:
        return

    def are_removed() -> bool:
        folders[:] = [folder for folder in folders if not _remove_tree(folder)]
        return not folders

    # A cgroup stays busy for a moment after its last process has died.
    if not wait_until(are_removed, timeout_s=10, poll_s=0.05):
        raise CotenantError(
            f"Could not remove the cgroup {folders[0]}. Stop the node as the user who "
            "started it, after ending any process that is listed in its cgroup.procs files."
        )
    state.cgroup_record.unlink()


def _parent_for(own: Membership, in_systemd_scope: bool) -> Path:
    if own.controllers or in_systemd_scope:
        return own.folder
    if ancestor := delegating_ancestor(own.folder):
        return ancestor
    raise CotenantError(f"No cgroup above {own.folder} passes on the cpu and memory controllers")


def _join(folder: Path) -> None:
    (folder / "cgroup.procs").write_text(str(os.getpid()))


def _pass_controllers_down(folder: Path) -> None:
    available = (folder / "cgroup.controllers").read_text().split()
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))


def _remove_tree(folder: Path) -> bool:
    """Try to delete a cgroup and its children, and tell whether it is gone."""
    for child, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            Path(child).rmdir()
    return not folder.exists()
