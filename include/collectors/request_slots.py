"""The slots of a closed loop, shared by the processes of one AIPerf.

AIPerf takes milliseconds to replace a request that has ended, during which its slot is empty. So
it is allowed a few more requests than there are slots, and those wait here, ready to be sent.
"""

from __future__ import annotations

import asyncio
import mmap
import os
import time
from collections import deque
from collections.abc import Callable


class Slots:
    """A semaphore in the kernel. Create it before the processes are forked."""

    def __init__(self) -> None:
        self._free = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_watching = False
        # When this process freed each slot that it has not filled again.
        self._freed_s: deque[float] = deque()
        # Shared without a lock: a lost update only makes the estimate a little low.
        self._empty_s = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._cleared_s = memoryview(mmap.mmap(-1, 8)).cast("d")

    @property
    def empty_s(self) -> float:
        """An estimate of how long slots have been empty in this phase, added up over the slots."""
        return self._empty_s[0]

    def clear(self) -> None:
        """Remove all free slots. Call it between phases."""
        while self._take():
            pass
        self._empty_s[0], self._cleared_s[0] = 0, time.monotonic()

    def add(self, count: int) -> None:
        os.eventfd_write(self._free, count)

    def acquire(self, granted: Callable[[], None]) -> None:
        """Call `granted` as soon as a slot is its own."""
        self._waiting.append(granted)
        self._grant()

    def withdraw(self, granted: Callable[[], None]) -> None:
        if granted in self._waiting:
            self._waiting.remove(granted)

    def release(self) -> None:
        self._freed_s.append(time.monotonic())
        self.add(1)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self._take():
            while self._freed_s and self._freed_s[0] < self._cleared_s[0]:
                self._freed_s.popleft()
            if self._freed_s:
                self._empty_s[0] += time.monotonic() - self._freed_s.popleft()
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
