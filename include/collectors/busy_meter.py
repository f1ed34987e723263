"""How much of one core the busiest of a load generator's processes uses while it sends."""

import threading
import time
from contextlib import suppress

import psutil


class BusyMeter:
    def __init__(self, pid: int) -> None:
        root = psutil.Process(pid)
        self._processes = [root, *root.children(recursive=True)]
        self._ended = threading.Event()
        self._busy_pct: float | None = None

    def start(self, for_s: float | None, ignored_pid: int | None) -> None:
        """Only `for_s`, since the wait for the last replies would thin the figure out."""
        self._thread = threading.Thread(target=self._watch, args=(for_s, ignored_pid), daemon=True)
        self._thread.start()

    def busy_pct(self) -> float | None:
        self._ended.set()
        self._thread.join()
        return self._busy_pct

    def _watch(self, for_s: float | None, ignored_pid: int | None) -> None:
        start_s, before = time.monotonic(), self._cpu_s()
        self._ended.wait(for_s)
        after, elapsed_s = self._cpu_s(), time.monotonic() - start_s
        used = [after[pid] - before[pid] for pid in after.keys() & before if pid != ignored_pid]
        self._busy_pct = round(100 * max(used) / elapsed_s, 1) if used else None

    def _cpu_s(self) -> dict[int, float]:
        used = {}
        for process in self._processes:
            with suppress(psutil.Error):
                times = process.cpu_times()
                used[process.pid] = times.user + times.system
        return used
