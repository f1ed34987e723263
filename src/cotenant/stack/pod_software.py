"""The programs, models and probe tools that the embedded node's pods run.

The node has no registry to pull from, so everything lies in the cache folder.
"""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uv

from cotenant.benchmark.plan.settings import DEFAULT_MODEL
from cotenant.common.errors import CotenantError
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe
from cotenant.config.templates import Workload
from cotenant.stack.cache import (
    PYTHON_PACKAGE,
    cached_folder,
    can_unpack_package,
    conda_environment,
    distribution,
    unpack_packages,
)
from cotenant.stack.model_files import download
from cotenant.stack.node.layout import SYSTEM_PATH
from cotenant.stack.processes import run_checked

MODEL_FILE = "model.gguf"
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
]
_LAUNCHERS = "launchers"


@dataclass(frozen=True)
class PodSoftware:
    """Holds the paths of llama.cpp, AIPerf and the default model, for runs on the local CPU."""

    llama_server: Path
    # This Python has AIPerf, and also runs the collector.
    python: Path
    workload: Workload
    model_folder: Path


def obtain_pod_software() -> PodSoftware:
    """Return llama.cpp, AIPerf and the default model, installing each on first use."""
    llama_cpp = conda_environment("llama.cpp", ["llama.cpp 9222.* cpu*"])
    workload = Catalogue([bundled_dir() / "include" / "templates"]).get(Workload, DEFAULT_MODEL)
    python, model_folder = aiperf_python(), _model_folder(workload)
    return PodSoftware(llama_cpp / "bin" / "llama-server", python, workload, model_folder)


def install_pins(python: Path, pins: Path, folder: Path) -> None:
    """Make `folder` a virtual environment of that Python, with the pinned packages."""
    run_checked([python, "-m", "venv", "--without-pip", folder])
    # Everything is reinstalled, since a uv process left by a killed attempt may have gone on
    # writing into the folder after it was emptied.
    install = [uv.find_uv_bin(), "pip", "install", "--reinstall", "--compile-bytecode"]
    run_checked([*install, "--python", folder / "bin" / "python3", "-r", pins], cwd=folder)


def aiperf_python() -> Path:
    """Return the Python of AIPerf's environment, installing it on first use.

    AIPerf has an environment of its own, because it holds back packages that Airflow needs.
    """
    base = conda_environment("python", [PYTHON_PACKAGE]) / "bin" / "python3"
    pins = bundled_dir() / "include" / "environments" / "aiperf.txt"
    build = partial(install_pins, base, pins)
    recipe = f"{base}\n{pins.read_text()}"
    return cached_folder("aiperf", recipe, "Installing AIPerf", build) / "bin" / "python3"


def _model_folder(workload: Workload) -> Path:
    """Return the default model's folder, with its GGUF file and tokenizer, made on first use."""

    def build(folder: Path) -> None:
        # Imported here, since it loads NumPy and the DAG parser loads this module.
        from cotenant.stack.gguf_conversion import convert_to_gguf

        files = [*_TOKENIZER_FILES, "model.safetensors"]
        source = download(workload.model, workload.revision, files)
        for name in _TOKENIZER_FILES:
            shutil.copyfile(source / name, folder / name)
        convert_to_gguf(source, folder / MODEL_FILE)

    recipe = f"{workload.model}@{workload.revision}"
    return cached_folder(
        workload.name, recipe, f"Downloading and converting {workload.model}", build
    )


def obtain_probe_tools(probe: Probe) -> str:
    """Install a probe's tools on first use, and return their folders in the form of PATH.

    Pods see the folders at the same paths.
    """
    folders = []
    if packages := probe.packages.conda:
        # The environment is named after a package, so that probes with the same tools share it.
        name = packages[0].partition("=")[0]
        folders.append(conda_environment(f"probe-{name}", packages) / "bin")
    if packages := probe.packages.debian:
        folders.append(_distribution_programs(packages, probe.program))
    return os.pathsep.join(map(str, folders))


def stress_ng() -> Path:
    """Return the path of stress-ng, which is installed on first use."""
    return _distribution_programs(["stress-ng"], "stress-ng") / "stress-ng"


def _distribution_programs(packages: Sequence[str], program: str) -> Path:
    """Return a folder with the programs of these Debian packages, unpacking them on first use."""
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
    """Write a wrapper script for each program unpacked under `root`.

    The script sets LD_LIBRARY_PATH to the libraries that were unpacked with the program.
    """
    libraries = sorted({str(file.parent) for file in root.glob("**/lib/*/lib*.so*")})
    search = shlex.quote(os.pathsep.join([*libraries, str(root / "usr" / "lib")]))
    (root / _LAUNCHERS).mkdir()
    for program in (*root.glob("*bin/*"), *root.glob("usr/*bin/*")):
        launcher = root / _LAUNCHERS / program.name
        launcher.write_text(
            f'#!/bin/sh\nLD_LIBRARY_PATH={search} exec {shlex.quote(str(program))} "$@"\n'
        )
        launcher.chmod(0o755)
