"""What the collector asks of a source of telemetry, whatever the device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Missing:
    """A reading that could not be taken. It is stored as NULL with this reason, never as 0."""

    reason: str


Value = float | Missing


@dataclass(frozen=True)
class Reading:
    """Values by warehouse column. With no tenant, they are of the whole device."""

    device: str
    tenant: str | None
    values: dict[str, Value]


class Source(Protocol):
    def describe(self) -> dict[str, str]:
        """Facts about the hardware that are kept with the run."""

    def sample(self) -> Iterable[Reading]: ...
