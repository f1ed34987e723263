"""Software that is downloaded or built once, and kept in the user's cache folder.

It comes from conda-forge. What conda-forge lacks comes from the distribution's own packages, which
are unpacked without root.
"""

import asyncio
import contextlib
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from cotenant.common.errors import CotenantError, InputError, NoRoomError, full_disk_in
from cotenant.common.paths import cache_dir, folder_for
from cotenant.stack.processes import run_checked
from cotenant.stack.progress import step

PYTHON_PACKAGE = "python=3.12.11"
# The host's hooks would clean its package cache and rebuild its indexes.
_APT_SETTINGS = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Acquire::Languages "none";
"""
# This only downloads, so it needs no lock. It leaves out the libraries that the host has already.
_WITH_DEPENDENCIES = (
    *("install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"),
    *("-o", "Debug::NoLocking=true"),
)


def cached_folder(name: str, recipe: str, what: str, build: Callable[[Path], None]) -> Path:
    """Return a folder in the cache, calling `build` to fill it on first use.

    `recipe` is text that identifies the content, such as a list of packages, and each recipe gets
    its own folder. `what` is the progress message. The folder is built in place, since environments
    record their own path. A marker file is written last, so an interrupted build is redone, from
    whatever downloads it had finished.
    """
    folder = folder_for(name, recipe)
    marker = folder / ".complete"
    if marker.exists():
        return folder
    lock = folder.with_name(f"{folder.name}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()
    except OSError as error:
        raise InputError(
            f"Cannot keep downloads in {folder.parent}: {error.strerror}. "
            "XDG_CACHE_HOME names another place."
        ) from None
    with FileLock(lock):
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            with step(what), _removed_if_full(folder):
                build(folder)
            # Without a sync, a power cut could keep the marker and lose the files.
            run_checked(["sync", "--file-system", folder])
            marker.touch()
    return folder


@contextmanager
def _removed_if_full(folder: Path) -> Iterator[None]:
    """Delete the half-built folder if the disk fills up, and say which folder lacks room."""
    try:
        yield
    except Exception as error:
        if not (reason := full_disk_in(error)):
            raise
        # An installer unpacks in the temporary folder, too.
        places = folder.parent, Path(tempfile.gettempdir())
        place = min(places, key=lambda at: shutil.disk_usage(at).free)
        shutil.rmtree(folder, ignore_errors=True)
        setting = "XDG_CACHE_HOME" if place == folder.parent else "TMPDIR"
        raise NoRoomError(
            f"Cannot keep downloads in {place}: {reason}. {setting} names another place."
        ) from None


def conda_prefix(name: str, packages: Sequence[str]) -> Path:
    """Return the folder in which `conda_environment` installs these packages, without doing so."""
    return folder_for(name, " ".join(packages))


def conda_environment(
    name: str,
    packages: Sequence[str],
    cuda: str | None = None,
    finish: Callable[[Path], None] | None = None,
) -> Path:
    """Install `packages` from conda-forge on first use, and return the environment's folder.

    `cuda` is the CUDA version of the driver, which the packages for a GPU depend on. `finish` is
    called with the folder as the last step of the installation.
    """

    def build(prefix: Path) -> None:
        try:
            asyncio.run(_install(packages, prefix, cuda))
        except Exception as error:  # rattler's errors share no base class.
            raise CotenantError(f"Could not install {name} from conda-forge: {error}") from error
        if finish:
            finish(prefix)

    return cached_folder(name, " ".join(packages), f"Installing {name} from conda-forge", build)


async def _install(packages: Sequence[str], prefix: Path, cuda: str | None) -> None:
    import rattler  # It is slow to import, and the DAG parser loads this module.

    overrides = rattler.VirtualPackageOverrides()
    if cuda:
        overrides.cuda = rattler.Override.string(cuda)
    downloads = cache_dir() / "conda"
    records = await rattler.solve(
        ["conda-forge"],
        list(packages),
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(overrides),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def can_unpack_package() -> bool:
    """Tell whether this machine has the tools to download and unpack Debian packages."""
    return all(shutil.which(program) for program in ("apt-get", "dpkg-deb"))


def distribution() -> str:
    """Return the name and version of this Linux distribution, or "unknown"."""
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return "unknown"


def unpack_packages(names: Sequence[str], folder: Path, with_dependencies: bool = False) -> None:
    """Download the distribution's packages of these names, and unpack them into `folder`."""
    # The downloads go inside the folder, so that a rebuild clears what a killed attempt left.
    with tempfile.TemporaryDirectory(prefix="apt-", dir=folder) as downloads:
        action = _WITH_DEPENDENCIES if with_dependencies else ("download",)
        for package in _download([*action, *names], Path(downloads)):
            run_checked(["dpkg-deb", "--extract", package, folder])


def _download(arguments: Sequence[str], folder: Path) -> list[Path]:
    """Run apt-get in `folder`, and return the package files that it has downloaded.

    It uses package lists of its own, since the host's may be stale and only root can renew them.
    """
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
