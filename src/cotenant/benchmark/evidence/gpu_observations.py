"""Everything that was observed of a GPU run at one stage, and one tenant's view of it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from cotenant.benchmark.evidence.checks import Observation
from cotenant.benchmark.metrics.gpu_state import (
    ContainerView,
    Gpu,
    GpuProcess,
    HostView,
    MpsClients,
    parse_container_view,
    parse_host_view,
)
from cotenant.benchmark.plan.run_plan import RunPlan, Tenant
from cotenant.config.devices import Device


class SmReading(NamedTuple):
    """One reading of a tenant's GPU use, in percent, `at_s` seconds into a stretch of load."""

    at_s: float
    pct: float


# One tenant's readings during one stretch of load, in order.
SmUse = list[SmReading]


@dataclass(frozen=True)
class GpuObservations:
    """What the tenants, the collector and the MPS daemon reported for one check of a GPU mode.

    A run is checked before the load, after it, and in each fault trial.
    """

    plan: RunPlan
    observations: Mapping[str, Observation]
    # The answers of the collector and of the run's own MPS daemon, as they came.
    inspection: Mapping[str, Any]
    mps_answer: Mapping[str, Any] | None = None
    # Each tenant's SM use in each stretch of load, alone or with all the others.
    sm_use: Mapping[str, list[SmUse]] | None = None
    loaded_alone: bool = False

    @cached_property
    def outside(self) -> HostView:
        """The GPUs' state as the collector pod sees it from the host, outside the tenants."""
        return parse_host_view(self.inspection)

    @cached_property
    def mps(self) -> MpsClients:
        """The clients and partitions that the run's own MPS daemon lists."""
        return msgspec.convert(self.mps_answer or {}, MpsClients)

    @cached_property
    def views(self) -> list["TenantView"]:
        return [TenantView(self, tenant) for tenant in self.plan.tenants]


@dataclass(frozen=True)
class TenantView:
    """The GPU observations about one tenant, from inside its container and from the host."""

    observed: GpuObservations
    tenant: Tenant

    @property
    def plan(self) -> RunPlan:
        return self.observed.plan

    @property
    def printed(self) -> str:
        return self.observed.observations[self.tenant.name].printed

    @cached_property
    def inside(self) -> ContainerView:
        """What the probe saw from inside the tenant's container, parsed."""
        return parse_container_view(self.printed)

    @property
    def uuid(self) -> str | None:
        """The UUID of the tenant's GPU, or None unless it sees exactly one."""
        uuids = self.inside.gpu_uuids
        return uuids[0] if len(uuids) == 1 else None

    @property
    def device(self) -> Device | None:
        """The site's device that the tenant is on, or None if it is on none of them."""
        return next(
            (each for each in self.observed.plan.site.devices if each.uuid == self.uuid), None
        )

    @property
    def gpu(self) -> Gpu | None:
        """The tenant's GPU as the collector sees it now."""
        return self.observed.outside.now.gpu(self.uuid)

    @property
    def processes(self) -> list[GpuProcess]:
        """The tenant's processes on its GPU, as the collector lists them."""
        listed = self.gpu.processes if self.gpu else None
        return [each for each in listed or [] if each.tenant == self.tenant.name]

    @property
    def others(self) -> list["TenantView"]:
        """The observations about each of the run's other tenants."""
        return [view for view in self.observed.views if view.tenant.name != self.tenant.name]

    def gpu_at(self, snapshot: str) -> Gpu | None:
        """Return the tenant's GPU as it was in the collector's earlier snapshot of this name."""
        inspection = self.observed.outside.marks.get(snapshot)
        return inspection.gpu(self.uuid) if inspection else None

    @property
    def sm_use(self) -> list[SmUse]:
        return (self.observed.sm_use or {}).get(self.tenant.name, [])

    def raw(self, snapshot: str | None = None, with_sm_use: bool = False) -> str:
        """Return as JSON the raw observations of this tenant, to be stored with a check's verdict.

        `snapshot` names an earlier snapshot of the GPUs to include.
        """
        inspection = self.observed.inspection
        parts = {
            "inside": self.printed,
            "outside": inspection["now"],
            f"outside at {snapshot}": inspection["marks"].get(snapshot),
            "mps": self.observed.mps_answer,
            "sm use": self.sm_use if with_sm_use else None,
        }
        return json.dumps({name: part for name, part in parts.items() if part is not None})
