"""The processes on a GPU, by their PIDs on the host."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import pynvml
from host_processes import ask_about_processes
from nvml_library import MIB, NOT_AVAILABLE, Handle, failed_with, is_unsupported, number
from nvml_mig import MigInstance
from sources import GPU_CEILINGS, Missing, Value, at_most

# The driver may sample only once a second, and a window without a sample would read as idle.
_UTILIZATION_WINDOW_US = 2_000_000


@dataclass
class GpuProcess:
    # Negative for a process outside the node's PID namespace: see `host_processes`.
    pid: int
    memory_mib: Value
    mig_uuid: str | None
    mps: bool = False
    name: str | None = None


def list_processes(
    gpu: Handle, instances: Sequence[MigInstance] | Missing
) -> list[GpuProcess] | Missing:
    """Each PID once. A list with a part left out would pass for the whole, so it is missing."""
    if isinstance(instances, Missing):
        return instances
    places: list[tuple[Handle, str | None]] = [(each.handle, each.uuid) for each in instances]
    found: dict[int, GpuProcess] = {}
    for handle, mig_uuid in places or [(gpu, None)]:
        compute = ask_about_processes(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
        graphics = ask_about_processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)
        mps = ask_about_processes(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle)
        for listed in (compute, graphics, mps):
            if listed is not compute and is_unsupported(listed):
                continue
            if isinstance(listed, Missing):
                return listed
            for entry in listed:
                process = found.setdefault(
                    entry.pid, GpuProcess(entry.pid, NOT_AVAILABLE, mig_uuid)
                )
                process.name = getattr(entry, "name", None)
                process.mps |= listed is mps
                if entry.usedGpuMemory is not None:
                    used_mib = entry.usedGpuMemory // MIB
                    process.memory_mib = at_most(GPU_CEILINGS["gpu_memory_used_mib"], used_mib)
    return list(found.values())


def sm_utilization(gpu: Handle, pids: Sequence[int]) -> dict[int, Value]:
    """NVML has no sample of an idle process."""
    since_us = time.time_ns() // 1000 - _UTILIZATION_WINDOW_US
    samples = (
        ask_about_processes(pynvml.nvmlDeviceGetProcessUtilization, gpu, since_us) if pids else []
    )
    # The binding raises SUCCESS when the driver needs no room for its samples.
    if failed_with(samples, pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
        samples = []
    if isinstance(samples, Missing):
        return dict.fromkeys(pids, samples)
    latest = {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.timeStamp)}
    return {pid: at_most(100, number(latest.get(pid, 0))) for pid in pids}
