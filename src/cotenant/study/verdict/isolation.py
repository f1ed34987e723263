"""TODO."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cotenant.config.faults import HOGS
from cotenant.study.verdict.arms import Arm

_CRASHES = {
    "cpu": ("oom", "illegal_address", "kill_busy"),
    "gpu": ("oom", "illegal_address", "trap", "kill_busy"),
}


_HARMED = ("fatal", "disturbed")


_UNHARMED = ("slowed", "survived", "isolated")


# For the frontier, the weakest first.
LEVELS = ("exposed", "untested", "survives_crashes", "isolated")


class Finding(NamedTuple):
    """`holds` is None where the trials do not tell."""

    holds: bool | None
    reason: str


class Isolation(NamedTuple):
    crashes: Finding
    slowdowns: Finding

    @property
    def level(self) -> str:
        if self.slowdowns.holds:
            return "isolated"
        return {True: "survives_crashes", None: "untested", False: "exposed"}[self.crashes.holds]

    @property
    def reason(self) -> str:
        return "; ".join(
            dict.fromkeys(each.reason for each in self[: 2 if self.crashes.holds else 1])
        )


def isolation_of(arm: Arm) -> Isolation:
    if arm.tenants == 1:
        alone = Finding(True, "it has no neighbour")
        return Isolation(alone, alone)
    needed = _CRASHES[arm.example.device_kind]
    crashes = _finding(arm, needed, _HARMED, _UNHARMED, "harmed")
    hogs = _finding(arm, HOGS, ("slowed",), ("isolated",), "slowed")
    if crashes.holds is False or (crashes.holds is None and hogs.holds is not False):
        return Isolation(crashes, crashes)
    return Isolation(crashes, hogs)


def _finding(
    arm: Arm, needed: Sequence[str], bad: Collection[str], good: Collection[str], harm: str
) -> Finding:
    if failed := sorted({cell.fault for cell in arm.faults if cell.verdict in bad}):
        return Finding(False, f"a neighbour was {harm} by {', '.join(failed)}")
    passed = {cell.fault for cell in arm.faults if cell.verdict in good}
    if untried := [fault for fault in needed if fault not in passed]:
        return Finding(None, f"no conclusive trial of {', '.join(untried)}")
    return Finding(True, f"no neighbour was {harm} by {', '.join(sorted(passed))}")
