"""Reads a GPU's memory, MIG instances, processes and fault reports through NVML.

Where NVIDIA's binding would raise an error, these functions return a `Missing` with the reason.
"""

import json
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pynvml
from pod_server import Message
from sources import GPU_CEILINGS, Missing, Value, at_most

Handle = Any

MIB = 2**20
NOT_AVAILABLE = Missing("NVML: value not available")
_ALL_BITS_SET = (-1, 2**32 - 1, 2**64 - 1)

# The driver may sample only once a second, and a window without a sample would read as idle.
_UTILIZATION_WINDOW_US = 2_000_000

SOCKET = Path("/run/cotenant-gpu-processes/socket")
_TIMEOUT_S = 20

# A storm of faults must not hold up the sample. The rest wait for the next one.
_MOST_AT_ONCE = 32


@dataclass(frozen=True)
class Failure(Missing):
    code: int


class Memory(NamedTuple):
    total_mib: int
    used_mib: int
    free_mib: int


def ask(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's answer, or a Failure."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        return Failure(f"NVML: {error}", error.value)


def failed_with(answer: object, *codes: int) -> bool:
    return isinstance(answer, Failure) and answer.code in codes


def is_unsupported(answer: object) -> bool:
    """The card or the driver has no such call, as opposed to the call going wrong."""
    return failed_with(
        answer,
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    )


def number(answer: int | Missing, per_unit: int = 1) -> Value:
    if isinstance(answer, Missing):
        return answer
    if answer in _ALL_BITS_SET:
        return NOT_AVAILABLE
    return answer if per_unit == 1 else answer / per_unit


def or_none(answer: Any) -> Any:
    return None if isinstance(answer, Missing) else answer


def find_gpu(uuid: str) -> Handle | Failure:
    return ask(pynvml.nvmlInit) or ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)


def read_memory(handle: Handle) -> Memory | Missing:
    # The first version counts what the driver reserves as used.
    found = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    if is_unsupported(found):
        found = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if isinstance(found, Missing):
        return found
    total, used = found.total, found.used
    if total in _ALL_BITS_SET or used in _ALL_BITS_SET:
        return NOT_AVAILABLE
    if used > total:
        return Missing(f"impossible reading: {used // MIB} of {total // MIB} MiB")
    return Memory(total // MIB, used // MIB, found.free // MIB)


def versions() -> dict[str, str]:
    if ask(pynvml.nvmlInit):
        return {}
    cuda = or_none(ask(pynvml.nvmlSystemGetCudaDriverVersion))
    known = {
        "gpu_driver": or_none(ask(pynvml.nvmlSystemGetDriverVersion)),
        "cuda_driver": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
        "nvml": or_none(ask(pynvml.nvmlSystemGetNVMLVersion)),
    }
    return {name: version for name, version in known.items() if version}


@dataclass(frozen=True)
class MigInstance:
    handle: Handle
    uuid: str
    gpu_instance_id: int
    sms: int
    memory: Memory

    def summary(self) -> Message:
        return {
            "uuid": self.uuid,
            "sms": self.sms,
            "memory_mib": self.memory.total_mib,
            "memory_used_mib": self.memory.used_mib,
        }


def mig_enabled(gpu: Handle) -> bool | Missing:
    modes = ask(pynvml.nvmlDeviceGetMigMode, gpu)
    if isinstance(modes, Missing):
        return False if is_unsupported(modes) else modes
    current, _pending = modes
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def list_instances(gpu: Handle) -> list[MigInstance] | Missing:
    """Asks for the handles anew, as NVML reuses them when the layout changes."""
    enabled = mig_enabled(gpu)
    if enabled is not True:
        return enabled or []
    slots = ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu)
    if isinstance(slots, Missing):
        return slots
    instances = []
    for slot in range(slots):
        handle = ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot)
        if failed_with(handle, pynvml.NVML_ERROR_NOT_FOUND):
            continue
        instance = handle if isinstance(handle, Missing) else _read_instance(handle)
        if isinstance(instance, Missing):
            return instance
        instances.append(instance)
    return instances


def card_memory(gpu: Handle, instances: Sequence[MigInstance]) -> Memory | Missing:
    """Under MIG only a privileged caller may ask the card, so others add up its instances."""
    whole = read_memory(gpu)
    if not (instances and isinstance(whole, Missing)):
        return whole
    parts = []
    # The compute instances of one GPU instance all report the memory that they share.
    for handle in {each.gpu_instance_id: each.handle for each in instances}.values():
        part = read_memory(handle)
        if isinstance(part, Missing):
            return part
        parts.append(part)
    return Memory(*map(sum, zip(*parts, strict=True)))


def _read_instance(handle: Handle) -> MigInstance | Missing:
    memory = read_memory(handle)
    if isinstance(memory, Missing):
        return memory
    uuid = ask(pynvml.nvmlDeviceGetUUID, handle)
    gpu_instance_id = ask(pynvml.nvmlDeviceGetGpuInstanceId, handle)
    attributes = ask(pynvml.nvmlDeviceGetAttributes, handle)
    for answer in (uuid, gpu_instance_id, attributes):
        if isinstance(answer, Missing):
            return answer
    return MigInstance(handle, uuid, gpu_instance_id, attributes.multiprocessorCount, memory)


@dataclass
class GpuProcess:
    # Negative for a process outside the node's PID namespace: see `ask_about_processes`.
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


def ask_about_processes(function: Callable[..., Any], gpu: Handle, *arguments: object) -> Any:
    """Return the function's entries, or why they are missing.

    An entry from the host also has a `name`. If its process is outside the node, its `pid` is the
    host's, negated, so that it cannot be taken for a process of the node.
    """
    if not SOCKET.parent.exists():
        return ask(function, gpu, *arguments)
    if isinstance(uuid := ask(pynvml.nvmlDeviceGetUUID, gpu), Missing):
        return uuid
    request = {"function": function.__name__, "uuid": uuid, "arguments": arguments}
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(SOCKET))
            connection.sendall(f"{json.dumps(request)}\n".encode())
            with connection.makefile() as reply:
                answer = json.load(reply)
    except (OSError, ValueError) as error:
        return Missing(f"the host did not list the GPU's processes ({error}); run cotenant up")
    if "error" in answer:
        return Failure(f"NVML: {pynvml.NVMLError(answer['error'])}", answer["error"])
    return [SimpleNamespace(**entry) for entry in answer["entries"]]


class XidWatch:
    """Sees only the faults after its creation. `blind` says why it may be missing some."""

    def __init__(self, gpu: Handle) -> None:
        self._events = ask(pynvml.nvmlEventSetCreate)
        self.blind: Missing | None = (
            self._events
            if isinstance(self._events, Missing)
            else ask(
                pynvml.nvmlDeviceRegisterEvents,
                gpu,
                pynvml.nvmlEventTypeXidCriticalError,
                self._events,
            )
        )
        self._registered = self.blind is None

    def take(self) -> list[int]:
        xids: list[int] = []
        while self._registered and len(xids) < _MOST_AT_ONCE:
            event = ask(pynvml.nvmlEventSetWait_v2, self._events, 0)
            if isinstance(event, Missing):
                self.blind = None if failed_with(event, pynvml.NVML_ERROR_TIMEOUT) else event
                break
            xids.append(event.eventData)
        return xids
