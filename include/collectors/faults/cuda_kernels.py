"""Runs the kernels of fault_kernels.ptx, and knows what `mix` must yield."""

import ctypes
from pathlib import Path

from cuda_driver import MIB, Cuda, CudaError

BLOCKS, THREADS = 1024, 256
_FACTOR = 1664525
_WORD = 2**32
_NOT_READY = 600


def expected_sum(seed: int, rounds: int) -> int:
    """`mix` maps each x to a * x + c, so its sum follows from the sum of the seeds."""
    count = BLOCKS * THREADS
    a = pow(_FACTOR, rounds, _WORD)
    c = (pow(_FACTOR, rounds, _WORD * (_FACTOR - 1)) - 1) // (_FACTOR - 1)
    return (a * (count * seed + count * (count - 1) // 2) + count * c) % _WORD


class Kernels:
    """Needs a current context. A launch only queues work; `wait` raises its errors."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._module = cuda, ctypes.c_void_p()
        source = Path(__file__).with_name("fault_kernels.ptx").read_bytes()
        cuda.call("cuModuleLoadData", ctypes.byref(self._module), source)
        self.scratch = cuda.allocate(1)

    def mix(self, seed: int, rounds: int) -> None:
        numbers = map(ctypes.c_uint32, (seed, _FACTOR, rounds))
        self.launch("mix", ctypes.c_uint64(self.scratch), *numbers, wide=True)

    def mixed_sum(self, seed: int, rounds: int) -> int:
        word, address = ctypes.c_uint32(), ctypes.c_uint64(self.scratch)
        self._cuda.call("cuMemsetD32_v2", address, 0, ctypes.c_size_t(1))
        self.mix(seed, rounds)
        self.wait()
        self._cuda.call("cuMemcpyDtoH_v2", ctypes.byref(word), address, ctypes.c_size_t(4))
        return word.value

    def sweep(self, address: int, size_mib: int) -> None:
        self.launch("sweep", ctypes.c_uint64(address), ctypes.c_uint64(size_mib * MIB), wide=True)

    def launch(
        self, name: str, *arguments: ctypes.c_uint32 | ctypes.c_uint64, wide: bool = False
    ) -> None:
        function = ctypes.c_void_p()
        self._cuda.call("cuModuleGetFunction", ctypes.byref(function), self._module, name.encode())
        blocks, threads = (BLOCKS, THREADS) if wide else (1, 1)
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = (blocks, 1, 1, threads, 1, 1)
        self._cuda.call("cuLaunchKernel", function, *shape, 0, None, pointers, None)

    def is_busy(self) -> bool:
        try:
            self._cuda.call("cuStreamQuery", None)
        except CudaError as error:
            if error.code == _NOT_READY:
                return True
            raise
        return False

    def wait(self) -> None:
        self._cuda.call("cuCtxSynchronize")
