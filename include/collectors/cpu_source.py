"""CPU and memory of each tenant, and the load on the device's cores, from the node's /proc."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sources import Missing, Reading, Value

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / 2**20
# A container's process is seen before its mounts are in place, so a miss is not final at once.
_LOOKS_BEFORE_GIVING_UP = 5
_FIRST = Missing("a rate needs an earlier reading")


class CpuSource:
    """Knows a tenant's processes by a mount point that only its container has.

    That works with any container runtime, with or without cgroups, and needs no privilege.
    """

    def __init__(
        self,
        device: str,
        cores: Sequence[int],
        markers: dict[str, str],
        proc: Path = Path("/proc"),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._device, self._cores, self._markers = device, cores, markers
        self._proc, self._clock = proc, clock
        self._owners: dict[str, str] = {}
        self._misses: dict[str, int] = {}
        self._tenant_ticks: dict[str, tuple[float, dict[str, int]]] = {}
        self._core_ticks: tuple[int, int] | None = None

    def describe(self) -> dict[str, str]:
        found = re.search(r"^model name\s*: (.+)$", (self._proc / "cpuinfo").read_text(), re.M)
        return {"cpu_model": found[1]} if found else {}

    def sample(self) -> Iterator[Reading]:
        self._find_owners()
        busy_pct = self._utilization_pct()
        tenants = {tenant: self._tenant_values(tenant) for tenant in self._markers}
        whole = {"utilization_pct": busy_pct, "other_cpu_cores": self._others(busy_pct, tenants)}
        yield Reading(self._device, None, whole)
        for tenant, values in tenants.items():
            yield Reading(self._device, tenant, values)

    def _others(self, busy_pct: Value, tenants: dict[str, dict[str, Value]]) -> Value:
        """The busy cores that the tenants do not account for."""
        used = [values["cpu_used_cores"] for values in tenants.values()]
        if isinstance(busy_pct, Missing) or _FIRST in used:
            return busy_pct if isinstance(busy_pct, Missing) else _FIRST
        by_tenants = sum(cores for cores in used if not isinstance(cores, Missing))
        # The two counts tick apart, so that a quiet machine can come out just under zero.
        return max(0.0, busy_pct / 100 * len(self._cores) - by_tenants)

    def _utilization_pct(self) -> Value:
        wanted = {f"cpu{core}" for core in self._cores}
        rows = [line.split() for line in (self._proc / "stat").read_text().splitlines()]
        ticks = [[int(value) for value in row[1:9]] for row in rows if row[0] in wanted]
        if len(ticks) < len(wanted):
            return Missing("the node does not have all of the device's cores")
        total, idle = sum(map(sum, ticks)), sum(row[3] + row[4] for row in ticks)
        earlier, self._core_ticks = self._core_ticks, (total, idle)
        if earlier is None or total == earlier[0]:
            return _FIRST
        return 100 * (1 - (idle - earlier[1]) / (total - earlier[0]))

    def _find_owners(self) -> None:
        alive = {entry.name for entry in os.scandir(self._proc) if entry.name.isdigit()}
        self._owners = {pid: owner for pid, owner in self._owners.items() if pid in alive}
        self._misses = {pid: count for pid, count in self._misses.items() if pid in alive}
        for pid in alive - self._owners.keys():
            if self._misses.get(pid, 0) >= _LOOKS_BEFORE_GIVING_UP:
                continue
            mounts = self._read(pid, "mountinfo")
            owner = next(
                (name for name, mark in self._markers.items() if f" {mark} " in mounts), None
            )
            if owner:
                self._owners[pid] = owner
            else:
                self._misses[pid] = self._misses.get(pid, 0) + 1

    def _tenant_values(self, tenant: str) -> dict[str, Value]:
        now, ticks, pages = self._clock(), {}, 0
        for pid in (pid for pid, owner in self._owners.items() if owner == tenant):
            # The command's name, in brackets, may hold spaces.
            if fields := self._read(pid, "stat").rpartition(")")[2].split():
                ticks[pid] = int(fields[11]) + int(fields[12])
                pages += int(fields[21])
        earlier = self._tenant_ticks.pop(tenant, None)
        if not ticks:
            gone = Missing("the tenant has no process")
            return {"cpu_used_cores": gone, "memory_used_mib": gone}
        self._tenant_ticks[tenant] = (now, ticks)
        cores: Value = _FIRST
        if earlier:
            then, before = earlier
            used = sum(count - before.get(pid, 0) for pid, count in ticks.items())
            cores = used / _TICKS_PER_S / (now - then)
        return {"cpu_used_cores": cores, "memory_used_mib": pages * _PAGE_MIB}

    def _read(self, pid: str, name: str) -> str:
        try:
            return (self._proc / pid / name).read_text(errors="replace")
        except OSError:  # The process has just ended.
            return ""
