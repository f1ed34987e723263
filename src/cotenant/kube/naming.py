"""The names and labels of a run's objects. Every object can be found again by its labels."""

from dataclasses import dataclass
from uuid import UUID

RUN_LABEL = "cotenant/run"
ATTEMPT_LABEL = "cotenant/attempt"
NODE_LABEL = "cotenant/node"
ROLE_LABEL = "cotenant/role"
PART_LABEL = "cotenant/part"
HOSTNAME_LABEL = "kubernetes.io/hostname"
HELD_TAINT = "cotenant/held"
CONTAINER = "main"
COLLECTOR = "collector"
LOAD = "load"
MPS = "mps"
WATCHER = "watcher"
CANARY = "canary"


def frontend_of(tenant: str) -> str:
    """The part that takes a tenant's requests, where its engine runs as two pods."""
    return f"{tenant}-frontend"


@dataclass(frozen=True)
class AttemptId:
    """One try at a run. Its number is in every name, so no pod of an earlier try is ever reused."""

    run_id: UUID
    number: int

    def name(self, part: str) -> str:
        return f"cotenant-{self.run_id.hex[:12]}-{self.number}-{part}"

    @property
    def labels(self) -> dict[str, str]:
        return {RUN_LABEL: str(self.run_id), ATTEMPT_LABEL: str(self.number)}

    def marker(self, tenant: str) -> str:
        """A mount point by which the collector knows a tenant's processes."""
        return f"/cotenant/{self.name(tenant)}"
