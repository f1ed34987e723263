"""Tells the workers of one AIPerf when a request may be sent.

AIPerf takes milliseconds to prepare a request, so it is told to prepare them early. A request
then waits, ready to be sent, for a free slot in a closed loop or for its time in an open one.
"""

from __future__ import annotations

import asyncio
import mmap
import os
import time
from collections import deque
from collections.abc import Callable

# The size of the ring of due times. Far fewer requests are ever prepared and not yet sent.
_DUE_TIMES = 2**18


class Slots:
    """Limits one AIPerf's requests in flight, and holds the time at which each is due.

    A slot is the right to have one request in flight. All workers share the slots, so create this
    before the processes are forked.
    """

    def __init__(self) -> None:
        self._free = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_watching = False
        # When this process freed each slot that it has not filled again.
        self._freed_ns: deque[int] = deque()
        # The processes share these without a lock. A lost update only makes `empty_s` a little low.
        self._empty_s = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._cleared_ns = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._due_ns = memoryview(mmap.mmap(-1, 8 * _DUE_TIMES)).cast("q")

    @property
    def empty_s(self) -> float:
        """The estimated seconds in this phase for which a request could have been sent but was not.

        It is the time for which each concurrency slot stood empty, added up over the slots.
        """
        return self._empty_s[0]

    def clear(self) -> None:
        """Reset the free request slots, the due times and the idle time. Call it between phases."""
        while self._take():
            pass
        self._empty_s[0], self._cleared_ns[0] = 0, time.perf_counter_ns()

    def set_due(self, number: int, due_ns: int) -> None:
        """Hold the phase's request `number` until `due_ns`, a time of `time.perf_counter_ns`."""
        self._due_ns[number % _DUE_TIMES] = due_ns

    def due_ns(self, number: int) -> int:
        """Return the `perf_counter_ns` at which request `number` is due, or 0 for at once."""
        due_ns = self._due_ns[number % _DUE_TIMES]
        return due_ns if due_ns > self._cleared_ns[0] else 0

    def add(self, count: int) -> None:
        """Allow `count` more requests to be in flight."""
        os.eventfd_write(self._free, count)

    def acquire(self, granted: Callable[[], None]) -> None:
        """Queue for the right to send a request, and call `granted` on getting it, in order."""
        self._waiting.append(granted)
        self._grant()

    def withdraw(self, granted: Callable[[], None]) -> None:
        """Take the callback `granted` out of the queue for a request slot, if it still waits."""
        if granted in self._waiting:
            self._waiting.remove(granted)

    def release(self) -> None:
        self._freed_ns.append(time.perf_counter_ns())
        self.add(1)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self._take():
            while self._freed_ns and self._freed_ns[0] < self._cleared_ns[0]:
                self._freed_ns.popleft()
            if self._freed_ns:
                self._empty_s[0] += (time.perf_counter_ns() - self._freed_ns.popleft()) / 1e9
            self._waiting.popleft()()
        if self._waiting and not self._is_watching:
            asyncio.get_running_loop().add_reader(self._free, self._grant)
        elif self._is_watching and not self._waiting:
            asyncio.get_running_loop().remove_reader(self._free)
        self._is_watching = bool(self._waiting)

    def _take(self) -> bool:
        try:
            os.eventfd_read(self._free)
        except BlockingIOError:
            return False
        return True
