"""What the embedded node's pods run. With no registry to pull from, it all lies in the cache.

The tools that probes run on the embedded node, each fetched on its first use.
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
# What an engine reads. A model's repository often holds the weights in other formats too.
_SERVING_FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
_LAUNCHERS = "launchers"


@dataclass(frozen=True)
class PodSoftware:
    llama_server: Path
    # Has AIPerf, and also runs the collector.
    python: Path
    workload: Workload
    model_folder: Path


def obtain_pod_software() -> PodSoftware:
    llama_cpp = conda_environment("llama.cpp", ["llama.cpp 9222.* cpu*"])
    workload = Catalogue([bundled_dir() / "include" / "templates"]).get(Workload, DEFAULT_MODEL)
    python, model_folder = _aiperf_python(), _model_folder(workload)
    return PodSoftware(llama_cpp / "bin" / "llama-server", python, workload, model_folder)


def install_pins(python: Path, pins: Path, folder: Path) -> None:
    """Make `folder` a virtual environment of that Python, with the pinned packages."""
    run_checked([python, "-m", "venv", "--without-pip", folder])
    # Reinstalled, since the uv of a killed try may have written on into the emptied folder.
    install = [uv.find_uv_bin(), "pip", "install", "--reinstall", "--compile-bytecode"]
    run_checked([*install, "--python", folder / "bin" / "python3", "-r", pins], cwd=folder)


def weights_folder(model: str, revision: str | None) -> Path:
    """Return the folder in which `obtain_weights` keeps a hub's model."""
    return folder_for("weights", f"{model}@{revision}")


def obtain_weights(model: str, revision: str | None) -> Path:
    """Return a folder with the model's own files, which are downloaded on first use."""

    def build(folder: Path) -> None:
        source = _download(model, revision, _SERVING_FILES)
        if not any(source.glob("*.safetensors")):
            raise CotenantError(f"{model} has no weights in the safetensors format")
        for file in source.iterdir():
            if file.is_file():
                (folder / file.name).symlink_to(file.resolve())

    return cached_folder("weights", f"{model}@{revision}", f"Downloading {model}", build)


def _aiperf_python() -> Path:
    """An environment of its own, because AIPerf holds back packages that Airflow needs."""
    base = conda_environment("python", [PYTHON_PACKAGE]) / "bin" / "python3"
    pins = bundled_dir() / "include" / "environments" / "aiperf.txt"
    build = partial(install_pins, base, pins)
    recipe = f"{base}\n{pins.read_text()}"
    return cached_folder("aiperf", recipe, "Installing AIPerf", build) / "bin" / "python3"


def _model_folder(workload: Workload) -> Path:
    def build(folder: Path) -> None:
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
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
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
