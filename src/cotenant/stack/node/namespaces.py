"""Enter the node's namespaces, with the Linux calls that Python 3.11's `os` lacks.

Run as a program, it tries to enter them and exits, which shows whether the host allows that.
"""

import ctypes
import os
import signal
import sys
from enum import IntFlag
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1


class Namespace(IntFlag):
    """The CLONE_NEW flags of unshare(2)."""

    MOUNT = 0x00020000
    CGROUP = 0x02000000
    UTS = 0x04000000
    IPC = 0x08000000
    USER = 0x10000000
    PID = 0x20000000
    NETWORK = 0x40000000


class Mount(IntFlag):
    """The MS_ flags of mount(2)."""

    READ_ONLY = 1
    NO_SUID = 2
    NO_DEV = 4
    NO_EXEC = 8
    REMOUNT = 32
    BIND = 1 << 12
    MOVE = 1 << 13
    RECURSIVE = 1 << 14
    SLAVE = 1 << 19
    SHARED = 1 << 20


def unshare(namespaces: Namespace) -> None:
    _check(_libc.unshare(int(namespaces)), f"unshare {namespaces.name}")


def mount(
    source: str | Path, target: str | Path, flags: int = 0, kind: str = "", options: str = ""
) -> None:
    result = _libc.mount(
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode() or None,
    )
    _check(result, f"mount {target}")


def detach(target: Path) -> None:
    """Unmount `target` lazily, even if it is in use."""
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies."""
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "prctl")


def _check(result: int, what: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")


def become_root_of_user_namespace() -> None:
    """Enter a new user namespace in which the calling user is root.

    Only that user is mapped, which needs neither subordinate ids nor a setuid program.
    """
    user, group = os.geteuid(), os.getegid()
    unshare(Namespace.USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def continue_as_init() -> None:
    """Fork, and return in the child as process 1 of new namespaces. The parent only waits.

    When either is killed, the kernel ends every process inside, and with them go the mounts and the
    network devices.
    """
    unshare(Namespace.PID)
    if child := os.fork():
        _, status = os.waitpid(child, 0)
        os._exit(0 if status == 0 else 1)
    die_with_parent()
    unshare(Namespace.MOUNT | Namespace.NETWORK | Namespace.IPC | Namespace.UTS)
    # Slave, not private: a disk that the host unmounts must not stay busy in here.
    mount("", "/", Mount.SLAVE | Mount.RECURSIVE)
    mount("proc", "/proc", Mount.NO_SUID | Mount.NO_DEV | Mount.NO_EXEC, "proc")


if __name__ == "__main__":
    try:
        if sys.argv[1] == "rootless":
            become_root_of_user_namespace()
        unshare(Namespace.CGROUP)
        continue_as_init()
    except OSError as error:
        sys.exit(str(error))
