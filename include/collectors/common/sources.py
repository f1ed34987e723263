"""What all sources of telemetry share: readings, their plausible ranges, and process owners."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

# A container's process appears before its mounts are in place, so a process without a marker is
# checked this many times.
_MAX_MARKER_CHECKS = 5


@dataclass(frozen=True)
class Missing:
    """A reading that could not be taken. It is stored as NULL with this reason, never as 0."""

    reason: str


Value = float | Missing

# The columns of a GPU's sample, each with a value that no working card exceeds.
GPU_CEILINGS: dict[str, float] = {
    "utilization_pct": 100,
    "memory_utilization_pct": 100,
    "gpu_memory_used_mib": 2**22,
    "power_w": 5000,
    "energy_j": 1e12,
    "sm_clock_mhz": 10_000,
    "memory_clock_mhz": 50_000,
    "temperature_c": 150,
    "clock_event_mask": 2**30,
}
# A card can briefly exceed its power limit, so readings up to this multiple of it are accepted.
_POWER_OVERSHOOT = 2


def at_most(ceiling: float, value: Value) -> Value:
    """Return the value, or a `Missing` if it is negative or above `ceiling`."""
    if isinstance(value, Missing) or 0 <= value <= ceiling:
        return value
    return Missing(f"impossible reading: {value}")


def plausible(gpu_values: dict[str, Value], power_limit_w: Value) -> dict[str, Value]:
    """Return a GPU's readings, with each impossible one replaced by a `Missing`."""
    checked = {name: at_most(GPU_CEILINGS[name], value) for name, value in gpu_values.items()}
    if not isinstance(power_limit_w, Missing) and power_limit_w > 0:
        checked["power_w"] = at_most(_POWER_OVERSHOOT * power_limit_w, checked["power_w"])
    return checked


@dataclass(frozen=True)
class Reading:
    """One sample's values, by warehouse column. Without a tenant, it covers the whole device."""

    device: str
    tenant: str | None
    values: dict[str, Value]
    time_ns: int = field(default_factory=time.time_ns)
    details: dict[str, Any] = field(default_factory=dict)


class Source(Protocol):
    """Something that the collector samples at a steady rate, such as NVML or /proc."""

    def describe(self) -> dict[str, str]:
        """Return facts about the hardware, which are stored with the run."""

    def sample(self) -> Iterable[Reading]:
        """Return the current readings."""


class ProcessOwners:
    """Finds the tenant of a process by its marker, a mount point unique to its container.

    That works with any container runtime, with or without cgroups, and needs no privilege.
    """

    def __init__(self, markers: dict[str, str], proc: Path = Path("/proc")) -> None:
        self._markers, self._proc = markers, proc
        self._owners: dict[str, str] = {}
        self._misses: dict[str, int] = {}

    def owner(self, pid: int | str) -> str | None:
        """Return the tenant whose container a process runs in, or None if none or it has ended."""
        mounts = self.read(pid, "mountinfo")
        return next((name for name, path in self._markers.items() if f" {path} " in mounts), None)

    def scan(self) -> dict[str, str]:
        """Return the tenant of each running process that has one, by PID. Owners are cached."""
        if not self._markers:
            return {}
        alive = {entry.name for entry in os.scandir(self._proc) if entry.name.isdigit()}
        self._owners = {pid: owner for pid, owner in self._owners.items() if pid in alive}
        self._misses = {pid: count for pid, count in self._misses.items() if pid in alive}
        for pid in alive - self._owners.keys():
            if self._misses.get(pid, 0) >= _MAX_MARKER_CHECKS:
                continue
            if owner := self.owner(pid):
                self._owners[pid] = owner
            else:
                self._misses[pid] = self._misses.get(pid, 0) + 1
        return self._owners

    def program_name(self, pid: int) -> str | None:
        """Return the file name of a process's program, without its folder or arguments."""
        return self.read(pid, "cmdline").partition("\0")[0].rpartition("/")[2] or None

    def read(self, pid: int | str, name: str) -> str:
        """Return the text of /proc/PID/NAME, or an empty string if the process has ended."""
        try:
            return (self._proc / f"{pid}/{name}").read_bytes().decode(errors="replace")
        except OSError:  # The process has just ended.
            return ""
