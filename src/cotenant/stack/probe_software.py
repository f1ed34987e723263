"""The tools that probes run on the embedded node, each fetched on its first use."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from cotenant.common.errors import CotenantError
from cotenant.config.probe_templates import Probe
from cotenant.stack.cache import (
    cached_folder,
    can_unpack_package,
    conda_environment,
    distribution,
    unpack_packages,
)
from cotenant.stack.node.layout import SYSTEM_PATH

_LAUNCHERS = "launchers"


def obtain(probe: Probe) -> str:
    """The folders that hold its tools, as for PATH. Pods see them at the same paths."""
    folders = []
    if packages := probe.packages.conda:
        # Named after a package, so that probes with the same tools share them.
        name = packages[0].partition("=")[0]
        folders.append(conda_environment(f"probe-{name}", packages) / "bin")
    if packages := probe.packages.debian:
        folders.append(_distribution_programs(packages, probe.program))
    return os.pathsep.join(map(str, folders))


def stress_ng() -> Path:
    return _distribution_programs(["stress-ng"], "stress-ng") / "stress-ng"


def _distribution_programs(packages: Sequence[str], program: str) -> Path:
    names = " ".join(packages)
    if not can_unpack_package():
        # Pods see nothing of the host but its system folders and the cache.
        if installed := shutil.which(program, path=SYSTEM_PATH):
            return Path(installed).parent
        raise CotenantError(
            f"{program} is not on conda-forge, and there is no apt: install {names}"
        )

    def build(folder: Path) -> None:
        try:
            unpack_packages(packages, folder, with_dependencies=True)
        except CotenantError as error:
            raise CotenantError(f"Could not fetch {names}: {error}") from error
        _write_launchers(folder)

    what = f"Unpacking the distribution's {names}"
    return (
        cached_folder(f"probe-{packages[0]}", f"{distribution()} {names}", what, build) / _LAUNCHERS
    )


def _write_launchers(root: Path) -> None:
    """A script for each program, which points it at the libraries that came with it."""
    libraries = sorted({str(file.parent) for file in root.glob("**/lib/*/lib*.so*")})
    search = shlex.quote(os.pathsep.join([*libraries, str(root / "usr" / "lib")]))
    (root / _LAUNCHERS).mkdir()
    for program in (*root.glob("*bin/*"), *root.glob("usr/*bin/*")):
        launcher = root / _LAUNCHERS / program.name
        launcher.write_text(
            f'#!/bin/sh\nLD_LIBRARY_PATH={search} exec {shlex.quote(str(program))} "$@"\n'
        )
        launcher.chmod(0o755)
