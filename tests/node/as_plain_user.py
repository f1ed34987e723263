"""Runs a command as `nobody`. Root calls it as `python as_plain_user.py HOME COMMAND...`.

Python and the checkout may be in a folder that only root can enter. In a mount namespace that only
the command sees, such a folder is replaced by one that holds nothing else.
"""

import os
import stat
import sys
from pathlib import Path

from cotenant.common.paths import bundled_dir
from cotenant.stack.node.namespaces import Mount, Namespace, mount, unshare

NOBODY = 65534


def make_reachable(folders: set[Path]) -> None:
    unshare(Namespace.MOUNT)
    mount("", "/", Mount.SLAVE | Mount.RECURSIVE)
    held = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, descriptor in held.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                mount("tmpfs", parent, kind="tmpfs", options="mode=755")
        folder.mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", folder, Mount.BIND | Mount.RECURSIVE)


def main(home: str, *command: str) -> None:
    os.umask(0o022)
    needed = (sys.base_prefix, sys.prefix, bundled_dir(), home)
    make_reachable({Path(folder).absolute() for folder in needed})
    os.chdir("/")
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "TMPDIR"))}
    os.execve(command[0], command, {**inherited, "HOME": home, "PATH": "/usr/bin:/bin"})


if __name__ == "__main__":
    main(*sys.argv[1:])
