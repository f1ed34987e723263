"""The MIG instances of a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import pynvml
from nvml_library import Handle, Memory, ask, failed_with, is_unsupported, read_memory
from pod_server import Message
from sources import Missing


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
