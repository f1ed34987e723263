"""The distribution's own packages, unpacked without root, for programs that conda-forge lacks."""

import contextlib
import platform
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cotenant.errors import CotenantError
from cotenant.stack.processes import run_checked

# The host's hooks would clean its package cache and rebuild its indexes.
_APT_SETTINGS = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Acquire::Languages "none";
"""
# Only downloads, so it needs no lock. The libraries that the host has already are left out.
_WITH_DEPENDENCIES = (
    *("install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"),
    *("-o", "Debug::NoLocking=true"),
)


def can_unpack_package() -> bool:
    return all(shutil.which(program) for program in ("apt-get", "dpkg-deb"))


def distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return "unknown"


def unpack_packages(names: Sequence[str], folder: Path, with_dependencies: bool = False) -> None:
    # Inside the folder, so that what a killed download leaves goes when the folder is redone.
    with tempfile.TemporaryDirectory(prefix="apt-", dir=folder) as downloads:
        action = _WITH_DEPENDENCIES if with_dependencies else ("download",)
        for package in _download([*action, *names], Path(downloads)):
            run_checked(["dpkg-deb", "--extract", package, folder])


def _download(arguments: Sequence[str], folder: Path) -> list[Path]:
    """Uses package lists of its own: the host's may be stale, and only root can renew them."""
    for name in ("lists", "archives"):
        (folder / name / "partial").mkdir(parents=True)
    (folder / "apt.conf").write_text(_APT_SETTINGS)
    apt = ["apt-get", "--quiet", "--config-file", f"{folder}/apt.conf"]
    apt += ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    apt += ["-o", f"Dir::Cache::Archives={folder}/archives"]
    # One broken source fails the update, though the one we need may have been read.
    with contextlib.suppress(CotenantError):
        run_checked([*apt, "update"])
    run_checked([*apt, *arguments], cwd=folder)
    if packages := sorted(folder.rglob("*.deb")):
        return packages
    raise CotenantError("apt-get knows no such package")
