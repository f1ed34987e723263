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
from cotenant.common.paths import bundled_dir, cache_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe
from cotenant.config.templates import Workload
from cotenant.stack.cache import (
    cached_folder,
    can_unpack_package,
    conda_environment,
    distribution,
    folder_for,
    unpack_packages,
)
from cotenant.stack.node.layout import SYSTEM_PATH
from cotenant.stack.processes import run_checked

MODEL_FILE = "model.gguf"
PYTHON_PACKAGE = "python=3.12.11"
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
]
# These are the files that an engine reads. A repository often holds the weights in other formats
# too.
_SERVING_FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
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
    python, model_folder = _aiperf_python(), _model_folder(workload)
    return PodSoftware(llama_cpp / "bin" / "llama-server", python, workload, model_folder)


def install_pins(python: Path, pins: Path, folder: Path) -> None:
    """Make `folder` a virtual environment of that Python, with the pinned packages."""
    run_checked([python, "-m", "venv", "--without-pip", folder])
    # Everything is reinstalled, since a uv process left by a killed attempt may have gone on
    # writing into the folder after it was emptied.
    install = [uv.find_uv_bin(), "pip", "install", "--reinstall", "--compile-bytecode"]
    run_checked([*install, "--python", folder / "bin" / "python3", "-r", pins], cwd=folder)


def weights_folder(model: str, revision: str | None) -> Path:
    """Return the cache folder in which `obtain_weights` keeps a Hugging Face model."""
    return folder_for("weights", f"{model}@{revision}")


def obtain_weights(model: str, revision: str | None) -> Path:
    """Download a Hugging Face model's weights and config on first use, and return their folder."""

    def build(folder: Path) -> None:
        source = _download(model, revision, _SERVING_FILES)
        if not any(source.glob("*.safetensors")):
            raise CotenantError(f"{model} has no weights in the safetensors format")
        for file in source.iterdir():
            if file.is_file():
                (folder / file.name).symlink_to(file.resolve())

    return cached_folder("weights", f"{model}@{revision}", f"Downloading {model}", build)


def _aiperf_python() -> Path:
    """Return the Python of AIPerf's environment, installing it on first use.

    AIPerf has an environment of its own, because it holds back packages that Airflow needs.
    """
    base = conda_environment("python", [PYTHON_PACKAGE]) / "bin" / "python3"
    pins = bundled_dir() / "include" / "environments" / "aiperf.txt"
    build = partial(install_pins, base, pins)
    recipe = f"{base}\n{pins.read_text()}"
    return cached_folder("aiperf", recipe, "Installing AIPerf", build) / "bin" / "python3"


def _model_folder(workload: Workload) -> Path:
    """Return a folder with the model as GGUF and its tokenizer, converting it on first use."""

    def build(folder: Path) -> None:
        # Imported here, since it loads NumPy and the DAG parser loads this module.
        from cotenant.stack.gguf_conversion import convert_to_gguf

        files = [*_TOKENIZER_FILES, "model.safetensors"]
        source = _download(workload.model, workload.revision, files)
        for name in _TOKENIZER_FILES:
            shutil.copyfile(source / name, folder / name)
        convert_to_gguf(source, folder / MODEL_FILE)

    recipe = f"{workload.model}@{workload.revision}"
    return cached_folder(
        workload.name, recipe, f"Downloading and converting {workload.model}", build
    )


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Download a model's files that match `patterns` from the hub, and return their folder."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Imported here, since it reads those variables as it loads.
    from huggingface_hub import snapshot_download

    # The hub's client never returns to the part of a file that a killed download has left.
    repository = cache_dir() / "hub" / f"models--{model.replace('/', '--')}"
    for part in repository.glob("blobs/*.incomplete"):
        part.unlink()
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            cache_dir=cache_dir() / "hub",
        )
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise CotenantError(f"Could not download {model}: {error}") from error
    return Path(folder)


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
