"""One tenant of a plan, and the helpers that fill in a mode's and an engine's templates for it."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pydantic import Field

from cotenant.benchmark.plan.serving import Serving
from cotenant.benchmark.plan.shares import Grant
from cotenant.common.errors import InputError
from cotenant.config.expressions import fill
from cotenant.config.templates import (
    Check,
    CheckName,
    CpuCheck,
    FilledTemplate,
    GpuCheck,
    Mode,
    Patch,
    Requirement,
)

# No GPU mode can leave these out. A mode's own checks add the sharing layer that it relies on.
_EVERY_GPU_MODE: list[CheckName] = [
    "running",
    "alone",
    "idle_at_start",
    "no_foreign_process",
    "same_gpu",
    "memory_seen",
    "sms_seen",
    "memory_cap",
]
# A sharing layer that a mode does not claim must be shown to be absent, by the check on the right.
_UNLESS_CLAIMED: dict[CheckName, CheckName] = {
    "hami_library": "no_hami_library",
    "mps_client": "no_mps",
}


class Tenant(FilledTemplate):
    """One model server, with its mode's and its engine's templates filled in."""

    name: str
    # Which of the run's devices it is meant for, and its place among that device's tenants.
    slot: int = 0
    index: int = 0
    share: float
    grant: Grant
    serving: Serving | None = None
    # The value that `command` gives to each of the engine's `pinned` flags.
    pinned: dict[str, str] = Field(default_factory=dict)
    # The mode's words before the program, with which `command` begins.
    launcher: list[str] = Field(default_factory=list)
    command: list[str]
    env: dict[str, str]
    pod: dict[str, Any]
    container: dict[str, Any]
    objects: list[dict[str, Any]] = Field(default_factory=list)
    evidence: list[Check]

    def checks(self, name: CheckName) -> bool:
        """Tell whether the tenant's evidence includes this check."""
        return any(check.check == name for check in self.evidence)


def require(requirements: Sequence[Requirement], names: Mapping[str, object], source: str) -> None:
    """Raise `InputError`, with the template's own message, for the first unmet requirement."""
    for requirement in requirements:
        if not _is_true(requirement.that, names, source):
            raise InputError(f"{source}: {fill(requirement.otherwise, names, source)}")


def fill_entries(entries: Sequence[Patch], names: Mapping[str, object], source: str) -> list[Patch]:
    """Fill in a template's list of entries, leaving out any whose `when` is false."""
    return [
        fill({key: value for key, value in entry.items() if key != "when"}, names, source)
        for entry in entries
        if _is_true(entry.get("when", True), names, source)
    ]


def fill_words(words: list[str], names: Mapping[str, object], source: str) -> list[object]:
    """Fill in a command's words. An expression may yield a list, so that a flag can be optional."""
    filled = fill(words, names, source)
    return [word for item in filled for word in (item if isinstance(item, list) else [item])]


def evidence_for(mode: Mode, grant: Grant, names: Mapping[str, object]) -> list[Check]:
    """Return a tenant's checks: the mode's own, and those that every GPU mode must pass.

    Raise `InputError` if the mode grants a limit that none of its checks would verify.
    """
    source = f"mode {mode.name}"
    checks = [Check.parse(each, source) for each in fill_entries(mode.evidence, names, source)]
    listed = {check.check for check in checks}
    of_this_kind = {
        "running",
        "alone",
        *get_args(GpuCheck if mode.device_kind == "gpu" else CpuCheck),
    }
    if foreign := sorted(listed - of_this_kind):
        raise InputError(f"{source}: {', '.join(foreign)} cannot check a {mode.device_kind} mode")
    promised: dict[CheckName, object]
    if mode.device_kind == "gpu":
        absences = [absent for layer, absent in _UNLESS_CLAIMED.items() if layer not in listed]
        if "no_mps_in_nvml" in listed:
            absences = [name for name in absences if name != "no_mps"]
        implied = [name for name in (*_EVERY_GPU_MODE, *absences) if name not in listed]
        checks = [*(Check(check=name) for name in implied), *checks]
        promised = {
            "compute_cap": grant.compute_limit_pct,
            "own_partition": grant.sm_chunks,
            "mig_instance": grant.memory_limit_covers == "instance",
        }
    else:
        promised = {
            "running": True,
            "cores": grant.cores,
            "cpu_limit": grant.cpu_limit_cores,
            "memory_limit": grant.memory_limit_mib,
        }
    if unproven := [name for name, value in promised.items() if value and name not in listed]:
        raise InputError(f"{source}: its evidence lacks the checks {', '.join(unproven)}")
    return checks


def _is_true(condition: object, names: Mapping[str, object], source: str) -> bool:
    met = fill(condition, names, source)
    if not isinstance(met, bool):
        raise InputError(
            f"{source}: {condition!r} is neither true nor false; "
            "put the whole condition inside {{ }}"
        )
    return met
