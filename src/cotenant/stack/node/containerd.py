"""Finding containerd, which conda-forge lacks: on PATH, or in the distribution's package."""

import contextlib
import platform
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cotenant.errors import CotenantError
from cotenant.stack.cache import cached_folder
from cotenant.stack.processes import run_checked

_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
_OLDEST = (1, 6)  # The first with version 1 of the kubelet's runtime interface.
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install containerd",
    "dnf": "sudo dnf install containerd",
    "zypper": "sudo zypper install containerd containerd-ctr",
    "pacman": "sudo pacman -S containerd",
}
# The host's hooks would clean its package cache and rebuild its indexes.
_APT_SETTINGS = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Acquire::Languages "none";
"""


@dataclass(frozen=True)
class Containerd:
    programs: dict[str, str]
    version: tuple[int, int]


def find_containerd(search_path: str | None = None) -> Containerd | None:
    """The containerd on `search_path` (by default PATH), if it is whole and recent enough."""
    found = {name: shutil.which(name, path=search_path) for name in _PROGRAMS}
    programs = {name: str(Path(path).resolve()) for name, path in found.items() if path}
    if len(programs) < len(_PROGRAMS):
        return None
    try:
        banner = run_checked([programs["containerd"], "--version"])
    except (CotenantError, OSError):
        return None
    numbers = re.search(r" v?(\d+)\.(\d+)\.", banner)
    version = (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)
    return Containerd(programs, version) if version >= _OLDEST else None


def can_unpack_package() -> bool:
    return all(shutil.which(program) for program in ("apt-get", "dpkg-deb"))


def install_advice() -> str:
    wanted = f"Install containerd {_OLDEST[0]}.{_OLDEST[1]} or later, with ctr, on PATH"
    commands = [command for tool, command in _INSTALL_COMMANDS.items() if shutil.which(tool)]
    return f"{wanted}: {commands[0]}" if commands else f"{wanted}."


def obtain_containerd() -> Containerd:
    if installed := find_containerd():
        return installed
    if not can_unpack_package():
        raise CotenantError(f"The node needs containerd. {install_advice()}")
    what = "Unpacking the distribution's containerd package"
    return _unpacked(cached_folder("containerd", _distribution(), what, _unpack_package))


def _distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return "unknown"


def _unpacked(folder: Path) -> Containerd:
    if found := find_containerd(str(folder / "usr" / "bin")):
        return found
    raise CotenantError(f"The distribution's containerd is too old or broken. {install_advice()}")


def _unpack_package(folder: Path) -> None:
    try:
        with tempfile.TemporaryDirectory() as downloads:
            run_checked(["dpkg-deb", "--extract", _download_package(Path(downloads)), folder])
    except CotenantError as error:
        raise CotenantError(f"Could not fetch containerd: {error}\n{install_advice()}") from error
    _unpacked(folder)  # Fails here, so that an unusable package is not kept.


def _download_package(folder: Path) -> Path:
    """Uses package lists of its own: the host's may be stale, and only root can renew them."""
    (folder / "lists" / "partial").mkdir(parents=True)
    (folder / "apt.conf").write_text(_APT_SETTINGS)
    apt = ["apt-get", "--quiet", "--config-file", f"{folder}/apt.conf"]
    apt += ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    # One broken source fails the update, though the one we need may have been read.
    with contextlib.suppress(CotenantError):
        run_checked([*apt, "update"])
    run_checked([*apt, "download", "containerd"], cwd=folder)
    for package in folder.glob("*.deb"):
        return package
    raise CotenantError("apt-get knows no such package")
