"""Calls into NVML that give a reason where the binding would raise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pynvml
from sources import Missing, Value

Handle = Any

MIB = 2**20
NOT_AVAILABLE = Missing("NVML: value not available")
_ALL_BITS_SET = (-1, 2**32 - 1, 2**64 - 1)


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
