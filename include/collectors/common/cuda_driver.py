"""The few calls of CUDA's driver API that the probes need."""

import contextlib
import ctypes
import uuid
from collections.abc import Iterator

MIB = 2**20
OUT_OF_MEMORY = 2

_INVALID_VALUE = 1
_MULTIPROCESSOR_COUNT = 16
_MPS_ENABLED = 133


class CudaError(Exception):
    def __init__(self, call: str, name: str, code: int) -> None:
        super().__init__(f"{call} failed with {name} ({code})")
        self.name, self.code = name, code


class Cuda:
    """Device 0, as this process sees it. Raises OSError where there is no driver library."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._device = ctypes.c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(self._device), 0)

    def device_count(self) -> int:
        count = ctypes.c_int()
        self.call("cuDeviceGetCount", ctypes.byref(count))
        return count.value

    def physical_uuid(self) -> str:
        octets = ctypes.create_string_buffer(16)
        # Under MIG, the _v2 call would name the instance instead.
        self.call("cuDeviceGetUuid", octets, self._device)
        return f"GPU-{uuid.UUID(bytes=octets.raw)}"

    def mig_uuid(self) -> str | None:
        """Return the UUID of its MIG instance, or None on a whole GPU."""
        if not hasattr(self._library, "cuDeviceGetUuid_v2"):  # Before CUDA 11.4.
            return None
        octets = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", octets, self._device)
        own = uuid.UUID(bytes=octets.raw)
        return None if f"GPU-{own}" == self.physical_uuid() else f"MIG-{own}"

    def total_mib(self) -> int:
        total = ctypes.c_size_t()
        self.call("cuDeviceTotalMem_v2", ctypes.byref(total), self._device)
        return total.value // MIB

    def sm_count(self) -> int:
        return self._attribute(_MULTIPROCESSOR_COUNT)

    def uses_mps(self) -> bool | None:
        """None if the driver is too old to say."""
        try:
            return bool(self._attribute(_MPS_ENABLED))
        except CudaError as error:
            if error.code == _INVALID_VALUE:
                return None
            raise

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The primary context, which is the one that engines use."""
        handle = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), self._device)
        try:
            self.call("cuCtxSetCurrent", handle)
            yield
        finally:
            # Unchecked: after a fault it fails too, and would hide the fault's own error.
            self._library.cuDevicePrimaryCtxRelease_v2(self._device)

    def free_and_total_mib(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value // MIB, total.value // MIB

    def allocate(self, size_mib: int) -> int:
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_mib * MIB))
        return address.value

    def free(self, address: int) -> None:
        self.call("cuMemFree_v2", ctypes.c_uint64(address))

    def _attribute(self, number: int) -> int:
        value = ctypes.c_int()
        self.call("cuDeviceGetAttribute", ctypes.byref(value), number, self._device)
        return value.value

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(function, (name.value or b"an unknown error").decode(), code)
