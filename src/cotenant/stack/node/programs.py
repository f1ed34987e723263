"""Find or install the node's programs.

Kubernetes comes from conda-forge. That lacks containerd, which is taken from PATH or from the
distribution's package.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from cotenant.common.errors import CotenantError
from cotenant.stack.cache import (
    cached_folder,
    can_unpack_package,
    conda_environment,
    distribution,
    unpack_packages,
)
from cotenant.stack.processes import run_checked

_PACKAGES = (
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "etcd=3.4.16",
    "runc=1.4.1",
    "cni-plugins=1.3.0",
)
_PROGRAMS = {
    "bin": (
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubelet",
        "runc",
    ),
    "lib/cni": ("bridge", "host-local", "loopback"),
}
_CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
_OLDEST = (1, 6)  # This is the first containerd with version 1 of the CRI.
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install containerd",
    "dnf": "sudo dnf install containerd",
    "zypper": "sudo zypper install containerd containerd-ctr",
    "pacman": "sudo pacman -S containerd",
}


def obtain_kubernetes() -> dict[str, str]:
    """Install Kubernetes if need be, and return each program's path by its name."""
    prefix = conda_environment("kubernetes", _PACKAGES)
    return {
        name: str(prefix / folder / name) for folder, names in _PROGRAMS.items() for name in names
    }


@dataclass(frozen=True)
class Containerd:
    programs: dict[str, str]
    version: tuple[int, int]


def find_containerd(search_path: str | None = None) -> Containerd | None:
    """Return the containerd on `search_path` (by default PATH), if it is complete and recent."""
    found = {name: shutil.which(name, path=search_path) for name in _CONTAINERD_PROGRAMS}
    programs = {name: str(Path(path).resolve()) for name, path in found.items() if path}
    if len(programs) < len(_CONTAINERD_PROGRAMS):
        return None
    try:
        banner = run_checked([programs["containerd"], "--version"])
    except (CotenantError, OSError):
        return None
    numbers = re.search(r" v?(\d+)\.(\d+)\.", banner)
    version = (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)
    return Containerd(programs, version) if version >= _OLDEST else None


def install_advice() -> str:
    """Return a sentence on how to install containerd on this distribution."""
    wanted = f"Install containerd {_OLDEST[0]}.{_OLDEST[1]} or later, with ctr, on PATH"
    commands = [command for tool, command in _INSTALL_COMMANDS.items() if shutil.which(tool)]
    return f"{wanted}: {commands[0]}" if commands else f"{wanted}."


def obtain_containerd() -> Containerd:
    return find_containerd() or unpacked_containerd()


def unpacked_containerd() -> Containerd:
    """Return the distribution's containerd, which is unpacked into the cache on first use."""
    if not can_unpack_package():
        raise CotenantError(f"The node needs containerd. {install_advice()}")
    what = "Unpacking the distribution's containerd package"
    return _found_in(cached_folder("containerd", distribution(), what, _unpack_package))


def _found_in(folder: Path) -> Containerd:
    if found := find_containerd(str(folder / "usr" / "bin")):
        return found
    raise CotenantError(f"The distribution's containerd is too old or broken. {install_advice()}")


def _unpack_package(folder: Path) -> None:
    try:
        unpack_packages(["containerd"], folder)
    except CotenantError as error:
        raise CotenantError(f"Could not fetch containerd: {error}\n{install_advice()}") from error
    _found_in(folder)  # This fails now, so that an unusable package is not kept.
