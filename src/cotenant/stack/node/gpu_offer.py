"""The GPUs and the driver's files that the node hands to pods."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from cotenant.stack.node.layout import INNER_STATE, SYSTEM_PATH
from cotenant.stack.state import write_private

RUNTIME_CLASS = "nvidia"
# A pod finds the driver in these folders, wherever the host keeps it.
POD_LIBRARIES = "/opt/nvidia/lib"
POD_PROGRAMS = "/opt/nvidia/bin"
# `include/collectors/common/nvml_library.py` looks for the socket here.
POD_PROCESS_FOLDER = "/run/cotenant-gpu-processes"

NVML_LIBRARY = "libnvidia-ml.so.1"
CUDA_LIBRARY = "libcuda.so.1"
MPS_PROGRAMS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server")

# The libraries of each driver capability follow libnvidia-container's nvc_info.c. OpenCL is left
# out.
_LIBRARIES = {
    "utility": ("libnvidia-ml", "libnvidia-cfg", "libnvidia-nscq"),
    "compute": (
        *("libcuda", "libcudadebugger", "libnvidia-allocator", "libnvidia-gpucomp"),
        *("libnvidia-nvvm", "libnvidia-nvvm70", "libnvidia-ptxjitcompiler", "libnvidia-tileiras"),
        *("libnvidia-pkcs11", "libnvidia-pkcs11-openssl3"),
    ),
}
_PROGRAMS = {"utility": ("nvidia-smi",), "compute": MPS_PROGRAMS}
_CONTROL_DEVICES = {
    "utility": ("nvidiactl",),
    "compute": ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"),
}
_HOST_FILES = {
    "utility": ("/run/nvidia-persistenced/socket",),
    # Triton and ctypes look for libraries with `ldconfig -p`, which needs the cache.
    "compute": ("/run/nvidia-fabricmanager/socket", "/etc/ld.so.cache"),
}


@dataclass(frozen=True)
class GpuOffer:
    """The device nodes and driver files that pods of the RuntimeClass `nvidia` may get."""

    # Each GPU's device node, by its UUID.
    gpus: dict[str, str]
    # These two are keyed by driver capability. `files` maps a path in a pod to the host's path.
    control_devices: dict[str, list[str]]
    files: dict[str, dict[str, str]]

    @classmethod
    def of(cls, minors: Mapping[str, int]) -> "GpuOffer":
        """Find the device nodes and driver files that pods need in order to use these GPUs.

        `minors` maps each GPU's UUID to the N of its /dev/nvidiaN.
        """
        libraries = filter(None, map(find_library, (NVML_LIBRARY, CUDA_LIBRARY)))
        # Debian links each library from the usual folder into one of NVIDIA's own.
        folders = [each.parent for path in libraries for each in (path.resolve(), path)]
        files = {capability: _files(capability, folders) for capability in _LIBRARIES}
        files["utility"][POD_PROCESS_FOLDER] = str(INNER_STATE.gpu_process_socket.parent)
        return cls(
            gpus={uuid: str(device_node(f"nvidia{minor}")) for uuid, minor in minors.items()},
            control_devices={
                capability: [str(path) for path in map(device_node, names) if path.exists()]
                for capability, names in _CONTROL_DEVICES.items()
            },
            files=files,
        )

    def save(self, path: Path) -> None:
        write_private(path, json.dumps(asdict(self), indent=2))


def device_node(name: str) -> Path:
    """Return the path of a device node such as /dev/nvidia0, under NVIDIA_DEV_ROOT if that is set.

    NVIDIA's container toolkit reads the same variable.
    """
    return Path(os.environ.get("NVIDIA_DEV_ROOT") or "/", "dev", name).absolute()


def find_program(name: str) -> Path | None:
    found = shutil.which(name) or shutil.which(name, path=SYSTEM_PATH)
    return Path(found).resolve() if found else None


def find_library(name: str) -> Path | None:
    """Return the file that the dynamic linker would load, without loading it."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    candidates = [Path(folder, name).absolute() for folder in folders]
    if ldconfig := find_program("ldconfig"):
        listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, errors="replace")
        for line in listing.stdout.splitlines():
            description, _, path = line.strip().partition(" => ")
            if description.startswith(f"{name} (") and "x86-64" in description:
                candidates.append(Path(path))
    return next((path for path in candidates if os.access(path, os.R_OK)), None)


def _files(capability: str, library_folders: list[Path]) -> dict[str, str]:
    """Map paths in a pod to the host's driver files, for the capability "compute" or "utility"."""
    libraries = {
        f"{POD_LIBRARIES}/{path.name}": path.resolve()
        for folder in library_folders
        for name in _LIBRARIES[capability]
        for path in sorted(folder.glob(f"{name}.so*"))
    }
    programs = {f"{POD_PROGRAMS}/{name}": find_program(name) for name in _PROGRAMS[capability]}
    others = {path: Path(path) for path in _HOST_FILES[capability]}
    found = {**libraries, **programs, **others}
    return {
        target: str(path) for target, path in found.items() if path and os.access(path, os.R_OK)
    }
