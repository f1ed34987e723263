"""The work of a fault probe on a GPU: each fault, and a victim's self-checking step."""

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable, Iterator

from cuda_driver import OUT_OF_MEMORY, Cuda, CudaError
from cuda_kernels import Kernels, expected_sum
from pod_server import Facts

# A few milliseconds on a data-centre GPU.
_STEP_ROUNDS = 200_000
# A busy offender keeps half a second of work queued, in kernels that each end by themselves.
_BUSY_KERNEL_S = 0.025
_BUSY_KERNELS = 20
_HOG_STEP_MIB = 256
_SWEEPS_QUEUED = 200
# In the first page, which no driver maps.
_BAD_ADDRESS = 8


@contextlib.contextmanager
def cuda_work() -> Iterator["CudaWork"]:
    cuda = Cuda()
    with cuda.context():
        yield CudaWork(cuda)


class CudaWork:
    """A fault is a generator of facts. One that goes on yields between batches of its work."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._kernels = cuda, Kernels(cuda)
        self._seeds = itertools.count(1)
        self._try_harmlessly()

    def step(self) -> bool:
        """Whether the GPU's answer is right. The seed changes, so that a stale one is not."""
        seed = next(self._seeds)
        return self._kernels.mixed_sum(seed, _STEP_ROUNDS) == expected_sum(seed, _STEP_ROUNDS)

    def faults(self) -> dict[str, Callable[[], Facts]]:
        return {
            "oom": self._allocate_too_much,
            "illegal_address": lambda: self._crash("write_to", ctypes.c_uint64(_BAD_ADDRESS)),
            "trap": lambda: self._crash("trap_if", ctypes.c_uint32(1)),
            "device_assert": lambda: self._crash("fail_assert_if", ctypes.c_uint32(1)),
            "kill_busy": self._keep_busy,
            "terminate_busy": self._keep_busy,
            "compute_hog": self._keep_busy,
            "memory_hog": self._hog_memory,
        }

    def _try_harmlessly(self) -> None:
        """So that a later error is the fault's, and not that of a kernel which cannot start."""
        self._kernels.launch("write_to", ctypes.c_uint64(self._kernels.scratch))
        self._kernels.launch("trap_if", ctypes.c_uint32(0))
        self._kernels.launch("fail_assert_if", ctypes.c_uint32(0))
        self._kernels.wait()

    def _allocate_too_much(self) -> Facts:
        size_mib = 2 * self._cuda.total_mib()
        yield {"asked_mib": size_mib}
        self._cuda.free(self._cuda.allocate(size_mib))

    def _crash(self, kernel: str, argument: ctypes.c_uint32 | ctypes.c_uint64) -> Facts:
        yield {}
        self._kernels.launch(kernel, argument)
        self._kernels.wait()

    def _keep_busy(self) -> Facts:
        started = time.monotonic()
        self.step()
        rounds = round(_STEP_ROUNDS * min(100, _BUSY_KERNEL_S / (time.monotonic() - started)))
        while True:
            for _ in range(_BUSY_KERNELS):
                self._kernels.mix(0, max(1, rounds))
            yield from self._await_batch()

    def _hog_memory(self) -> Facts:
        """Takes all the memory that it can get, and then its bandwidth."""
        blocks = []
        try:
            while True:
                blocks.append(self._cuda.allocate(_HOG_STEP_MIB))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY or not blocks:
                raise
        yield {"held_mib": len(blocks) * _HOG_STEP_MIB}
        in_turn = itertools.cycle(blocks)
        while True:
            for address in itertools.islice(in_turn, _SWEEPS_QUEUED):
                self._kernels.sweep(address, _HOG_STEP_MIB)
            yield from self._await_batch()

    def _await_batch(self) -> Facts:
        try:
            yield {"busy": self._kernels.is_busy()}
        finally:
            # Also when told to stop: leaving with kernels in flight is a fault of its own.
            self._kernels.wait()
        yield {"busy": False, "worked_ns": time.time_ns()}
