"""Detects other programs' work on a device during a point, which excludes the point.

Such work harms some sharing modes far more than others, so it cannot be corrected for.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from cotenant.benchmark.metrics.gpu_state import GpuProcess
from cotenant.warehouse import formulas

BUSY_HOST = "busy_host"
FOREIGN_PROCESS = "foreign_process"
# These flags are not caused by the configuration, so the point is worth measuring again.
OTHER_WORK_FLAGS = frozenset({BUSY_HOST, FOREIGN_PROCESS})

# The first words of the reason. A fault trial has no flags, so only its reason shows a busy host.
BUSY_HOST_REASON = "the machine was busy"

# The cores that cotenant itself may use: Airflow with Kubernetes, and each load generator.
_STACK_CORES = 0.5
_LOAD_CORES_PER_TENANT = 0.1
# On a large device, the node's daemons may take more than that and still do little harm.
_HARMLESS_FRACTION_OF_CORES = 0.05


def flag_other_work(
    samples: Sequence[Mapping[str, Any]],
    start: datetime,
    end: datetime,
    tenants: int,
    usable_cores: float | None,
) -> dict[str, str]:
    """Return a flag and its reason for each kind of other work between `start` and `end`.

    `samples` are rows of `device_samples` for the whole device, and may reach beyond the window.
    """
    inside = [each for each in samples if start <= each["sampled_at"] <= end]
    reasons = {
        BUSY_HOST: why_host_is_busy(formulas.other_cpu_cores(inside, start), tenants, usable_cores),
        FOREIGN_PROCESS: _why_gpu_is_shared(inside),
    }
    return {flag: reason for flag, reason in reasons.items() if reason}


def why_host_is_busy(
    other_cpu_cores: float | None, tenants: int, usable_cores: float | None
) -> str | None:
    """Return the reason to exclude a CPU point, if other work took too much of its cores."""
    allowed = max(
        _STACK_CORES + _LOAD_CORES_PER_TENANT * tenants,
        _HARMLESS_FRACTION_OF_CORES * (usable_cores or 0),
    )
    if other_cpu_cores is None or other_cpu_cores <= allowed:
        return None
    return (
        f"{BUSY_HOST_REASON}: other programs used {other_cpu_cores:.2f} of the measured cores, "
        f"and at most {allowed:.2f} are allowed; end them and measure again"
    )


def _why_gpu_is_shared(samples: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the reason to exclude a GPU point, if a sample lists another program's process."""
    # A process without a name has just ended, and may have been a tenant's.
    named = [
        GpuProcess(each["pid"], each["name"], each["tenant"])
        for sample in samples
        for each in (sample["details"] or {}).get("processes", [])
        if each.get("name")
    ]
    if foreign := [each for each in named if each.is_foreign]:
        return f"another program used the GPU: {foreign[0]}; end it and measure again"
    return None
