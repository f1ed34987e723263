"""Gives each tenant of a MIG run its instance.

NVIDIA's device plugin ignores an instance's parent GPU when it allocates, under every policy. So a
mode names the instance by UUID. That is known only once the layout is in place, and until then the
tenant's manifest holds a placeholder.
"""

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.tenant_plan import Tenant

# A mode writes this as the value of a variable in its `container.env`.
INSTANCE_PLACEHOLDER = "MIG-of-this-tenant"


def needs_instance(tenant: Tenant) -> bool:
    """Tell whether the tenant's container still lacks the UUID of its instance."""
    return any(
        each.get("value") == INSTANCE_PLACEHOLDER for each in tenant.container.get("env", [])
    )


def on_instance(tenant: Tenant, uuid: str) -> Tenant:
    """Return the tenant with its instance's UUID in place of the placeholder."""
    env = [
        each | {"value": uuid} if each.get("value") == INSTANCE_PLACEHOLDER else each
        for each in tenant.container.get("env", [])
    ]
    return tenant.model_copy(update={"container": tenant.container | {"env": env}})


def instance_spread_gaps(plan: RunPlan) -> list[str]:
    """Return why the device plugin could spread the run's instances over the wrong GPUs.

    It cannot where one GPU is partitioned, or where the run takes every instance of the node.
    """
    profiles = plan.node.mig_profiles
    if not profiles or needs_instance(plan.tenants[0]):
        return []
    stated = (plan.mode.stack | plan.site.stack).get("mig_gpus", "")
    partitioned = int(stated) if stated.isdecimal() and int(stated) else len(plan.site.devices)
    per_gpu = {each.name: each.per_gpu for each in plan.site.device.mig_profiles}
    # A layout of unlike profiles is the site's own, and holds just those instances.
    fills_gpu = len(set(profiles)) > 1 or len(profiles) == per_gpu.get(profiles[0])
    if partitioned == 1 or (partitioned == plan.params.gpus and fills_gpu):
        return []
    return [
        f"the device plugin may put its tenants on any of {partitioned} partitioned GPUs, even "
        "when it is set to pack: use attach=uuid, fill every instance of the node, or give a "
        "layout that partitions one GPU and set mig_gpus to 1 in the site's `stack`"
    ]
