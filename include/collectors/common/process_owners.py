"""Which tenant a process belongs to, from the node's /proc."""

import os
from pathlib import Path

# A container's process is seen before its mounts are in place, so a miss is not final at once.
_LOOKS_BEFORE_GIVING_UP = 5


class ProcessOwners:
    """Knows a tenant's processes by a mount point that only its container has.

    That works with any container runtime, with or without cgroups, and needs no privilege.
    """

    def __init__(self, markers: dict[str, str], proc: Path = Path("/proc")) -> None:
        self._markers, self._proc = markers, proc
        self._owners: dict[str, str] = {}
        self._misses: dict[str, int] = {}

    def owner(self, pid: int | str) -> str | None:
        """Looks afresh. A process that is absent or has no marker is nobody's."""
        mounts = self.read(pid, "mountinfo")
        return next((name for name, mark in self._markers.items() if f" {mark} " in mounts), None)

    def scan(self) -> dict[str, str]:
        """The tenant of every living process that has one, by PID."""
        if not self._markers:
            return {}
        alive = {entry.name for entry in os.scandir(self._proc) if entry.name.isdigit()}
        self._owners = {pid: owner for pid, owner in self._owners.items() if pid in alive}
        self._misses = {pid: count for pid, count in self._misses.items() if pid in alive}
        for pid in alive - self._owners.keys():
            if self._misses.get(pid, 0) >= _LOOKS_BEFORE_GIVING_UP:
                continue
            if owner := self.owner(pid):
                self._owners[pid] = owner
            else:
                self._misses[pid] = self._misses.get(pid, 0) + 1
        return self._owners

    def program_name(self, pid: int) -> str | None:
        return self.read(pid, "cmdline").partition("\0")[0].rpartition("/")[2] or None

    def read(self, pid: int | str, name: str) -> str:
        try:
            return (self._proc / f"{pid}/{name}").read_bytes().decode(errors="replace")
        except OSError:  # The process has just ended.
            return ""
