"""Measures the CPU use of a load generator's busiest process, and its pod's throttling."""

import threading
import time
from contextlib import suppress

import psutil
from cpu_throttling import read_periods


class BusyMeter:
    def __init__(self, pid: int) -> None:
        root = psutil.Process(pid)
        self._processes = [root, *root.children(recursive=True)]
        self._ended = threading.Event()
        self._busy_pct: float | None = None
        # Known once `busy_pct` has returned.
        self.throttled_pct: float | None = None

    def start(self, for_s: float | None) -> None:
        """Measure for `for_s` only, since the wait for the last replies would lower the result."""
        self._thread = threading.Thread(target=self._watch, args=(for_s,), daemon=True)
        self._thread.start()

    def busy_pct(self) -> float | None:
        self._ended.set()
        self._thread.join()
        return self._busy_pct

    def _watch(self, for_s: float | None) -> None:
        start_s, before, periods = time.monotonic(), self._cpu_s(), read_periods()
        self._ended.wait(for_s)
        after, elapsed_s = self._cpu_s(), time.monotonic() - start_s
        used = [after[pid] - before[pid] for pid in after.keys() & before]
        self._busy_pct = round(100 * max(used) / elapsed_s, 1) if used else None
        if periods and (now := read_periods()):
            self.throttled_pct = now.throttled_pct_since(periods)

    def _cpu_s(self) -> dict[int, float]:
        used = {}
        for process in self._processes:
            with suppress(psutil.Error):
                times = process.cpu_times()
                used[process.pid] = times.user + times.system
        return used
