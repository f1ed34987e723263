"""Builds the libraries and programs that the NVIDIA container toolkit would put in a pod."""

import hashlib
import json
import shlex
import subprocess
from pathlib import Path

MPS_SERVER = "nvidia-cuda-mps-server"
FOREIGN_PROGRAM = "stray-trainer"


def build_stubs(folder):
    def build(source, target, *options):
        (folder / target).parent.mkdir(exist_ok=True)
        define = f"-DDRIVER_FOLDER={json.dumps(str(folder))}"
        source = Path(__file__).with_name(source)
        command = ["gcc", "-Wall", "-Werror", define, "-o", folder / target, source, *options]
        subprocess.run(command, check=True)

    build("cuda_stub.c", "lib/libcuda.so.1", "-shared", "-fPIC", "-ldl", "-Wl,-soname,libcuda.so.1")
    build("vgpu_stub.c", "vgpu/libvgpu.so", "-shared", "-fPIC")
    build("program_stub.c", "bin/nvidia-smi")
    program = (folder / "bin/nvidia-smi").read_bytes()
    for name in ("nvidia-cuda-mps-control", MPS_SERVER, FOREIGN_PROGRAM):
        (folder / "bin" / name).write_bytes(program)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


def write_engine_wrapper(folder, real_program):
    """Write a script that runs `real_program` as an engine on the stand-in, and return its path."""
    real = shlex.quote(str(real_program))
    path = folder / "bin" / f"engine-{hashlib.sha256(real.encode()).hexdigest()[:8]}"
    if not path.exists():
        path.write_text(
            "#!/bin/sh\n"
            f'case "$1" in --version | --help) exec {real} "$@" ;; esac\n'
            "export LD_PRELOAD=libcuda.so.1 STAND_IN_ENGINE_PID=$$\n"
            # The stand-in computes nothing, so llama.cpp has to serve from the CPU.
            'for word do shift; [ "$word" = CUDA0 ] && word=none; set -- "$@" "$word"; done\n'
            f'exec {real} "$@"\n'
        )
        path.chmod(0o755)
    return str(path)


def write_vllm(folder, python):
    """Write the stand-in for the program `vllm`, which `python` runs, and return its path."""
    source, path = folder / "bin/vllm_stub.py", folder / "bin/vllm-stand-in"
    source.write_bytes(Path(__file__).with_name("vllm_stub.py").read_bytes())
    path.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), str(source)])} "$@"\n')
    for each in (source, path):
        each.chmod(0o755)
    return str(path)
