"""What the collector asks of a source of telemetry, whatever the device."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Missing:
    """A reading that could not be taken. It is stored as NULL with this reason, never as 0."""

    reason: str


Value = float | Missing

# A GPU's columns, each with a bound that no working card reaches beyond.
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
# A card does overshoot its power limit for a moment.
_POWER_OVERSHOOT = 2


def at_most(ceiling: float, value: Value) -> Value:
    if isinstance(value, Missing) or 0 <= value <= ceiling:
        return value
    return Missing(f"impossible reading: {value}")


def plausible(gpu_values: dict[str, Value], power_limit_w: Value) -> dict[str, Value]:
    checked = {name: at_most(GPU_CEILINGS[name], value) for name, value in gpu_values.items()}
    if not isinstance(power_limit_w, Missing) and power_limit_w > 0:
        checked["power_w"] = at_most(_POWER_OVERSHOOT * power_limit_w, checked["power_w"])
    return checked


@dataclass(frozen=True)
class Reading:
    """Values by warehouse column. With no tenant, they are of the whole device."""

    device: str
    tenant: str | None
    values: dict[str, Value]
    time_ns: int = field(default_factory=time.time_ns)
    details: dict[str, Any] = field(default_factory=dict)


class Source(Protocol):
    def describe(self) -> dict[str, str]:
        """Facts about the hardware that are kept with the run."""

    def sample(self) -> Iterable[Reading]: ...
