"""The names and labels of a job's objects. Every object can be found again by its labels."""

from dataclasses import dataclass
from uuid import UUID

RUN_LABEL = "cotenant/run"
ATTEMPT_LABEL = "cotenant/attempt"
NODE_LABEL = "cotenant/node"
ROLE_LABEL = "cotenant/role"
PART_LABEL = "cotenant/part"
HOSTNAME_LABEL = "kubernetes.io/hostname"
# The taint that keeps others' pods off a node while a run uses it.
HELD_TAINT = "cotenant/held"
CONTAINER = "main"
# The parts of an attempt other than its tenants. A part's name ends the name of its pod.
COLLECTOR = "collector"
LOAD = "load"
MPS = "mps"
WATCHER = "watcher"
CANARY = "canary"


def frontend_of(tenant: str) -> str:
    """Return the part that takes a tenant's requests, where its engine runs as two pods."""
    return f"{tenant}-frontend"


@dataclass(frozen=True)
class AttemptId:
    """The identity of one attempt of a job.

    Its number is in every object's name, so no pod of an earlier attempt is ever reused.
    """

    run_id: UUID
    number: int

    def name(self, part: str) -> str:
        """Return the name of the Kubernetes object for one part of the attempt."""
        return f"cotenant-{self.run_id.hex[:12]}-{self.number}-{part}"

    @property
    def labels(self) -> dict[str, str]:
        return {RUN_LABEL: str(self.run_id), ATTEMPT_LABEL: str(self.number)}

    def marker(self, tenant: str) -> str:
        """Return the mount point by which the collector recognises a tenant's processes."""
        return f"/cotenant/{self.name(tenant)}"
