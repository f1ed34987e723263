"""Turns a tenant's GPU memory into the units in which Volcano's plugin counts it.

A unit is `gpuMemoryFactor` MiB, which shows only once the plugin runs on the node. So a plan asks
in MiB. Percentages are no way round that: no node advertises them, and since release 1.13 Volcano
finds no room for a pod that asks for them.
"""

from cotenant.cluster.api import Cluster
from cotenant.cluster.node_facts import NodeFacts, existing_node
from cotenant.errors import CotenantError
from cotenant.spec.expressions import merge
from cotenant.spec.site import Site
from cotenant.spec.tenant_plan import Tenant

_MEMORY = "volcano.sh/vgpu-memory"


def in_volcano_units(cluster: Cluster, site: Site, tenant: Tenant) -> Tenant:
    """Return the tenant with its memory in the node's units, if it asks Volcano for it in MiB."""
    asked_mib = tenant.container.get("resources", {}).get("limits", {}).get(_MEMORY)
    if asked_mib is None or asked_mib != tenant.grant.memory_limit_mib:
        return tenant
    offered = NodeFacts.of(existing_node(cluster, site.node)).resources.get(_MEMORY, 0)
    total_mib = sum(device.memory_mib for device in site.devices)
    # Rounded down, so that shares which fill a GPU still fit on it.
    if not (units := asked_mib * offered // total_mib):
        raise CotenantError(
            f"{site.node} offers {offered} units of {_MEMORY} for its {total_mib} MiB, so "
            f"{tenant.name} would get none for its {asked_mib} MiB. Check Volcano's plugin and its "
            "gpuMemoryFactor"
        )
    container = merge(tenant.container, {"resources": {"limits": {_MEMORY: units}}})
    return tenant.model_copy(update={"container": container})
