"""Reads the clock of a device's cores, and the hardware counters of the whole node."""

import ctypes
import os
import platform
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sources import Missing, Reading, Value

# Each event's `type` and `config` for perf_event_open.
_HARDWARE_EVENTS = {"cpu_cycles": (0, 0), "cpu_instructions": (0, 1), "cache_misses": (0, 3)}
_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_ATTRIBUTES_BYTES = 64
# A pinned counter counts all the time or not at all, and is never multiplexed with others.
_PINNED = 4
_EVERY_PROCESS = _NO_GROUP = -1


class CpuActivity:
    """Samples the CPU's clock, cycles, instructions and cache misses, for a power model."""

    def __init__(
        self,
        device: str,
        cores: Sequence[int],
        folder: str = "/sys/devices/system/cpu",
        events: Mapping[str, tuple[int, int]] = _HARDWARE_EVENTS,
    ) -> None:
        self._device = device
        self._clocks = [Path(folder, f"cpu{core}/cpufreq/scaling_cur_freq") for core in cores]
        lines = Path("/proc/stat").read_text().splitlines()
        names = (line.split()[0].removeprefix("cpu") for line in lines)
        self._online = [int(name) for name in names if name.isdecimal()]
        self._counters = {name: self._open(*event) for name, event in events.items()}

    def describe(self) -> dict[str, str]:
        return {"cpu_count": str(len(self._online))}

    def sample(self) -> Iterator[Reading]:
        counts = {name: _total(files) for name, files in self._counters.items()}
        yield Reading(self._device, None, {"cpu_clock_mhz": self._clock_mhz(), **counts})

    def _clock_mhz(self) -> Value:
        try:
            return sum(int(file.read_text()) for file in self._clocks) / len(self._clocks) / 1000
        except (OSError, ValueError):
            return Missing("the node has no cpufreq")

    def _open(self, kind: int, config: int) -> list[int] | Missing:
        """Open a perf event's counter on every online CPU, and return the file descriptors."""
        if (call := _PERF_EVENT_OPEN.get(platform.machine())) is None:
            return Missing(f"no counters are read on {platform.machine()}")
        fields = struct.pack("IIQQQQQ", kind, _ATTRIBUTES_BYTES, config, 0, 0, 0, _PINNED)
        attributes, files = fields.ljust(_ATTRIBUTES_BYTES, b"\0"), list[int]()
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        for cpu in self._online:
            numbers = map(ctypes.c_long, (_EVERY_PROCESS, cpu, _NO_GROUP, 0))
            buffer = ctypes.create_string_buffer(attributes)
            if (file := syscall(ctypes.c_long(call), buffer, *numbers)) < 0:
                reason = os.strerror(ctypes.get_errno())
                for each in files:
                    os.close(each)
                return Missing(f"perf_event_open: {reason}")
            files.append(file)
        return files


def _total(files: list[int] | Missing) -> Value:
    if isinstance(files, Missing):
        return files
    counts = [os.read(file, 8) for file in files]
    if not all(counts):
        return Missing("another program has taken the counter")
    return sum(int.from_bytes(count, "little") for count in counts)
