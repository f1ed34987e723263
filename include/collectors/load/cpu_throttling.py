"""Reads how often the CPU limit of this process's cgroup has throttled it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Periods(NamedTuple):
    """The scheduler's periods in which the cgroup ran under a limit, and those that hit it."""

    limited: int
    throttled: int

    def throttled_pct_since(self, earlier: Periods) -> float:
        limited = self.limited - earlier.limited
        return round(100 * (self.throttled - earlier.throttled) / limited, 1) if limited else 0.0


def read_periods(root: Path = Path("/")) -> Periods | None:
    """Return the counts so far, or None where the cgroup's files cannot be read."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        # A container sees either the whole hierarchy or its own cgroup alone.
        for file in (mount / path.lstrip("/") / "cpu.stat", mount / "cpu.stat"):
            try:
                counts = dict(line.split() for line in file.read_text().splitlines())
            except OSError:
                continue
            return Periods(int(counts.get("nr_periods", 0)), int(counts.get("nr_throttled", 0)))
    return None
