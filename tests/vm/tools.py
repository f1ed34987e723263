"""Unpacks Debian's packages of QEMU and of the disk-building tools into the cache folder."""

import functools
import os
from pathlib import Path

from cotenant.stack.cache import cached_folder, distribution, unpack_packages
from cotenant.stack.processes import run_checked

PACKAGES = (
    *("qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"),
    *("mmdebstrap", "genext2fs", "e2fsprogs", "openssh-client"),
)


@functools.cache
def tools_folder() -> Path:
    return cached_folder(
        "vm-tools",
        f"{distribution()} {PACKAGES}",
        "Unpacking QEMU and mmdebstrap",
        lambda folder: unpack_packages(PACKAGES, folder, with_dependencies=True),
    )


def tools_environment() -> dict[str, str]:
    def inside(*folders: str) -> str:
        return os.pathsep.join(str(tools_folder() / folder) for folder in folders)

    return os.environ | {
        "PATH": os.pathsep.join([inside("usr/bin", "usr/sbin", "sbin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": inside("usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"),
        "QEMU_MODULE_DIR": inside("usr/lib/x86_64-linux-gnu/qemu"),
    }


def run_tool(*command: str | Path) -> str:
    return run_checked(command, env=tools_environment())
