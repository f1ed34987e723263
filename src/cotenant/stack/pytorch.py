"""The environments with a CPU build of PyTorch, which are installed only when a run needs one."""

import os
from dataclasses import dataclass
from pathlib import Path

from cotenant.stack.cache import PYTHON_PACKAGE, conda_environment, conda_prefix
from cotenant.stack.processes import run_checked


@dataclass(frozen=True)
class Environment:
    """A Python environment from conda-forge, whose path is known before it is installed."""

    name: str
    packages: tuple[str, ...]
    # The modules that its programs import. They are compiled once, since pods cannot write there.
    modules: str

    @property
    def python(self) -> Path:
        return conda_prefix(self.name, self.packages) / "bin" / "python3"

    def install(self) -> Path:
        """Install the environment on first use, and return its Python."""

        def compile_modules(_: Path) -> None:
            env = {"PATH": os.defpath, "HF_HUB_OFFLINE": "1"}
            run_checked([self.python, "-I", "-c", f"import {self.modules}"], env)

        conda_environment(self.name, self.packages, finish=compile_modules)
        return self.python


# This runs llama.cpp's converter, and batch jobs.
PYTORCH = Environment(
    "pytorch",
    (
        *(PYTHON_PACKAGE, "pytorch 2.13.0.* cpu*", "transformers=5.17.0"),
        *("sentencepiece", "protobuf", "requests"),
    ),
    "torch._dynamo",
)
# This runs `transformers serve`. It is apart because only transcription needs its audio libraries.
# The packages that both have are hard links to the same files.
TRANSFORMERS = Environment(
    "transformers",
    (
        *PYTORCH.packages,
        *("accelerate", "fastapi-core", "uvicorn", "openai", "python-multipart", "librosa"),
    ),
    "transformers.cli.serving.server, transformers.models.whisper.modeling_whisper, "
    "transformers.models.whisper.processing_whisper, uvicorn, librosa.core.audio",
)
# The environment that runs each of these engines on the embedded node.
ENGINE_ENVIRONMENTS = {"job": PYTORCH, "transformers": TRANSFORMERS}
