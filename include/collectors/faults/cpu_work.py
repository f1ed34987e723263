"""The CPU code of a fault trial: the faults to inject, and a victim's self-checking work."""

import ctypes
import hashlib
import mmap
import os
import resource
import threading
import time
from collections.abc import Callable

from pod_server import Facts, Message

_MIB = 2**20
_STEP_MIB = 4
_CHUNK_MIB = 32
# Our own cap lies this far above the container's limit, so that the kernel's OOM killer acts first
# wherever that limit is enforced.
_BACKSTOP_MIB = 128
_HOG_PART_OF_CAP = 0.75
_REPORT_EVERY_S = 0.25


def cap_memory(cap_mib: int) -> None:
    """Limit this process's address space, which holds even if the node ignores cgroup limits."""
    limit = (cap_mib + _BACKSTOP_MIB) * _MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # Each thread's stack counts toward that limit, and a core dump would fill the host's disk.
    threading.stack_size(256 * 1024)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class CpuWork:
    """The faults that can be injected on a CPU, and the self-checking work that a victim repeats.

    Each fault is a generator of progress reports. A lasting one yields between batches of work.
    """

    def __init__(self, cap_mib: int = 0, hog_threads: int = 1) -> None:
        self._cap_mib, self._hog_threads = cap_mib, hog_threads
        self._data = os.urandom(_STEP_MIB * _MIB)
        self._digest = hashlib.sha256(self._data).digest()

    def step(self) -> bool:
        """Hash a fixed buffer, and tell whether the digest is right. Hashing releases the GIL."""
        return hashlib.sha256(self._data).digest() == self._digest

    def faults(self) -> dict[str, Callable[[], Facts]]:
        return {
            "oom": self._exceed_memory_cap,
            "illegal_address": self._write_to_bad_address,
            "kill_busy": lambda: self._keep_busy(self.step),
            "compute_hog": lambda: self._keep_busy(self.step),
            "memory_hog": self._hog_memory,
        }

    def _exceed_memory_cap(self) -> Facts:
        chunks: list[mmap.mmap] = []
        while (held_mib := len(chunks) * _CHUNK_MIB) < 2 * (self._cap_mib + _BACKSTOP_MIB):
            yield {"held_mib": held_mib}
            chunks.append(_resident(_CHUNK_MIB))

    def _write_to_bad_address(self) -> Facts:
        yield {}
        ctypes.memset(8, 1, 1)

    def _hog_memory(self) -> Facts:
        """Saturate memory bandwidth by copying between two buffers that are too large to cache.

        Together they take most of the memory cap.
        """
        half_mib = max(1, int(self._cap_mib * _HOG_PART_OF_CAP) // 2)
        halves = [_resident(half_mib), _resident(half_mib)]
        source, target = (ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in halves)
        yield {"held_mib": 2 * half_mib}
        # The threads hold on to `halves`, or they would outlive the memory that they copy.
        yield from self._keep_busy(lambda: (ctypes.memmove(target, source, len(halves[0])),))

    def _keep_busy(self, work: Callable[[], object]) -> Facts:
        def forever() -> None:
            while True:
                work()
                done.set()

        done, start_s = threading.Event(), time.process_time()
        for _ in range(self._hog_threads):
            threading.Thread(target=forever, daemon=True).start()
        while True:
            time.sleep(_REPORT_EVERY_S)
            facts: Message = {"busy": True, "cpu_s": round(time.process_time() - start_s, 2)}
            if done.is_set():
                done.clear()
                facts["worked_ns"] = time.time_ns()
            yield facts


def _resident(size_mib: int) -> mmap.mmap:
    """Return anonymous memory whose pages are all in RAM."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    return mmap.mmap(-1, size_mib * _MIB, flags)
