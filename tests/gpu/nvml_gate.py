"""Builds the library that shows a pod only its own container's GPUs in NVML."""

import json
import subprocess
from pathlib import Path


def build_nvml_gate(driver_folder, nvml_folder):
    """Build the library among the driver's, where a pod finds it before the NVML stub."""
    stub, gate = nvml_folder / "lib/libnvidia-ml.so.1", driver_folder / "lib/libnvidia-ml.so.1"
    defines = {"DRIVER_FOLDER": driver_folder, "NVML_STUB": stub}
    options = [f"-D{name}={json.dumps(str(path))}" for name, path in defines.items()]
    source = Path(__file__).with_suffix(".c")
    # The stub is linked in, so it answers every function that the gate does not define.
    linked = ["-Wl,--no-as-needed", stub, "-ldl"]
    command = ["gcc", "-shared", "-fPIC", "-Wall", "-Werror", *options, "-o", gate, source, *linked]
    subprocess.run(command, check=True)
    gate.chmod(0o755)
