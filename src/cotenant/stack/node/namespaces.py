"""Entering the node's namespaces. Run as a program, it tries that and exits."""

import os
import sys
from pathlib import Path

from cotenant.stack.node.syscalls import Mount, Namespace, die_with_parent, mount, unshare


def become_root_of_user_namespace() -> None:
    """Maps the caller alone, which needs neither subordinate ids nor a setuid program."""
    user, group = os.geteuid(), os.getegid()
    unshare(Namespace.USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def continue_as_init() -> None:
    """Returns in a child that is process 1 of new namespaces. The parent only waits for it.

    When either is killed, the kernel ends every process inside, and with them go the mounts
    and the network devices.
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
