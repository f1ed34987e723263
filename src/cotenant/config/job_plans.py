"""The protocols through which `kube` reads any job's plan, and the base of a node job's plan.

A node job holds a node as a benchmark run does, but measures no sharing mode. It is a power run or
a set of probes.
"""

from typing import Any, Literal, Protocol

from cotenant.common.validation import Model
from cotenant.config.devices import Device
from cotenant.config.identity import POWER_DAG_ID, PROBE_DAG_ID
from cotenant.config.site import Site
from cotenant.config.templates import NodeTarget

# An API version and a kind, such as ("resource.k8s.io/v1", "ResourceClaim").
ObjectKind = tuple[str, str]
JobKind = Literal["power", "probe"]
JOB_KINDS: dict[str, JobKind] = {POWER_DAG_ID: "power", PROBE_DAG_ID: "probe"}


class PodPlan(Protocol):
    """The fields of a plan that are needed to build a job's pods and to delete its objects."""

    @property
    def site(self) -> Site: ...
    @property
    def on_gpu(self) -> bool: ...
    @property
    def time_limit_s(self) -> int: ...

    @property
    def object_kinds(self) -> list[ObjectKind]:
        """The kinds of object that the plan creates, apart from pods and ConfigMaps."""


class ModePlan(PodPlan, Protocol):
    """What `cotenant.kube` needs to know of a plan that deploys tenants under a sharing mode."""

    @property
    def node(self) -> NodeTarget:
        """The settings that the mode needs on the node."""

    @property
    def possible_devices(self) -> list[Device]:
        """The devices that the tenants may get."""

    @property
    def allows_exclusive_process(self) -> bool:
        """Whether the tenants can run on a GPU whose compute mode admits only one process."""

    @property
    def shared_kinds(self) -> set[str]:
        """The kinds of Kubernetes object that a device's tenants share, such as ResourceClaim."""


class JobPlan(Model):
    """The base of the plans of power runs and probes."""

    site: Site
    # The params as they were resolved. Triggering with them does the same again.
    settings: dict[str, Any]
    # The longest that the job's pods may live.
    time_limit_s: int
    # This is false for a job that works from stored data, and so takes no lease.
    needs_node: bool = True

    @property
    def on_gpu(self) -> bool:
        return self.site.device.kind == "gpu"

    @property
    def object_kinds(self) -> list[ObjectKind]:
        return []

    def preview(self) -> list[dict[str, Any]]:
        """Return the rows that `run --dry-run` prints."""
        raise NotImplementedError

    def notes(self) -> list[str]:
        """Return the lines that `run` prints before it starts, such as the expected device time."""
        return []
