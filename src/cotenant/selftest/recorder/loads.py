"""Records the stress kernels of a power run, and the probe that times copies."""

import time

from .gpu import TENANTS, Gpu
from .processes import Program, wait_until
from .result_file import Message

# A stress ends by itself after this long, should nobody be left to stop it.
_STRESS_LIMIT_S = 60


def record_stress(gpu: Gpu, stage: Message) -> None:
    """Record an idle stretch and then each load, for the collector's samples to be read by."""
    gpu.require_idle()
    steps = gpu.result.section(stage, "steps")
    gpu.result.record(steps, idle=_hold(gpu))
    for load, duty_pct in gpu.settings["stresses"]:
        gpu.require_idle()
        arguments = (gpu.uuid, load, duty_pct, _STRESS_LIMIT_S)
        folder = gpu.markers[TENANTS[0]]
        stress = gpu.processes.run("gpu_stress.py", *arguments, env=gpu.env, cwd=folder)
        step: Message = {"load": load, "duty_pct": duty_pct}
        if _has_begun(stress):
            step |= _hold(gpu)
            stress.process.terminate()
        gpu.result.record(steps, **{f"{load}_{duty_pct}": step | {"output": stress.finish()}})
        gpu.store_samples()


def record_copies(gpu: Gpu, stage: Message) -> None:
    gpu.require_idle()
    sizes_mib = gpu.settings["copy_sizes_mib"]
    probe = gpu.processes.run(
        "probe_gpu_copies.py", gpu.settings["copies"], *sizes_mib, env=gpu.env
    )
    gpu.result.record(stage, sizes_mib=sizes_mib, output=probe.finish())


def _has_begun(stress: Program) -> bool:
    wait_until(lambda: "stressing" in stress.read("stdout") or stress.process.poll() is not None)
    return stress.process.poll() is None


def _hold(gpu: Gpu) -> Message:
    start_ns = time.time_ns()
    time.sleep(gpu.settings["stress_s"])
    return {"start_ns": start_ns, "end_ns": time.time_ns()}
