"""A ctypes binding of the few CUDA driver calls that the pod programs need."""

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
    """CUDA's device 0, as this process sees it.

    Creating it raises OSError if there is no driver library.
    """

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
        """Return the UUID of the whole GPU, even if the device is a MIG instance."""
        octets = ctypes.create_string_buffer(16)
        # Under MIG, the _v2 call would name the instance instead.
        self.call("cuDeviceGetUuid", octets, self._device)
        return f"GPU-{uuid.UUID(bytes=octets.raw)}"

    def mig_uuid(self) -> str | None:
        """Return the UUID of the device's MIG instance, or None on a whole GPU."""
        if not hasattr(self._library, "cuDeviceGetUuid_v2"):  # Before CUDA 11.4.
            return None
        octets = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", octets, self._device)
        device_uuid = uuid.UUID(bytes=octets.raw)
        return None if f"GPU-{device_uuid}" == self.physical_uuid() else f"MIG-{device_uuid}"

    def total_mib(self) -> int:
        total = ctypes.c_size_t()
        self.call("cuDeviceTotalMem_v2", ctypes.byref(total), self._device)
        return total.value // MIB

    def sm_count(self) -> int:
        return self._attribute(_MULTIPROCESSOR_COUNT)

    def uses_mps(self) -> bool | None:
        """Tell whether this process is an MPS client, or None if the driver is too old to say."""
        try:
            return bool(self._attribute(_MPS_ENABLED))
        except CudaError as error:
            if error.code == _INVALID_VALUE:
                return None
            raise

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Make the device's primary context current. Engines use the primary context too."""
        handle = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), self._device)
        try:
            self.call("cuCtxSetCurrent", handle)
            yield
        finally:
            # The status is ignored: after a fault this fails too, and would hide the fault's own
            # error.
            self._library.cuDevicePrimaryCtxRelease_v2(self._device)

    def free_and_total_mib(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value // MIB, total.value // MIB

    def allocate(self, size_mib: int) -> int:
        """Allocate device memory, and return its address."""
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
        """Call a function of the driver, and raise CudaError if it fails."""
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(function, (name.value or b"an unknown error").decode(), code)
