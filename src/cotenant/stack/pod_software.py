"""What the embedded node's pods run. With no registry to pull from, it all lies in the cache."""

import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uv

from cotenant.benchmark.plan.settings import DEFAULT_MODEL
from cotenant.common.errors import CotenantError
from cotenant.common.paths import bundled_dir, cache_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Workload
from cotenant.stack.cache import cached_folder, conda_environment, folder_for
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
