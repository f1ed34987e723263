"""Assigns the MIG instances that the collector has found to a run's tenants."""

import math

from cotenant.analysis.gpu_limits import TOTAL_TOLERANCE
from cotenant.analysis.gpu_state import Gpu, Inspection
from cotenant.errors import CotenantError
from cotenant.spec.plan import RunPlan


def assign_instances(plan: RunPlan, inspection: Inspection) -> dict[str, str]:
    """Return the UUID of each tenant's instance, by the tenant's name.

    The tenants of one device get instances of one GPU. The run takes the first of the site's GPUs
    that have the instances, since a layout may partition only some of them.
    """
    found = [gpu for device in plan.site.devices if (gpu := inspection.gpu(device.uuid))]
    usable = [uuids for gpu in found if (uuids := _instances_on(plan, gpu))]
    if len(usable) < plan.params.gpus:
        listed = "; ".join(f"{gpu.uuid} has {_described(gpu)}" for gpu in found)
        raise CotenantError(
            f"The run needs the MIG instances {', '.join(plan.node.mig_profiles)} on "
            f"{plan.params.gpus} GPU(s), but {inspection.error or listed or 'NVML shows no GPU'}. "
            "Check the layout in the MIG manager's ConfigMap, and `mig_layouts` in the site"
        )
    return {tenant.name: usable[tenant.slot][tenant.index] for tenant in plan.tenants}


def _instances_on(plan: RunPlan, gpu: Gpu) -> list[str] | None:
    """Return one instance for each of a device's tenants, or None if the GPU lacks any."""
    profiles = {each.name: each for each in plan.site.device.mig_profiles}
    chosen: list[str] = []
    for profile in (profiles[name] for name in plan.node.mig_profiles):
        fitting = [
            each.uuid
            for each in gpu.mig_instances
            if each.uuid not in chosen
            and each.sms == profile.sms
            and math.isclose(each.memory_mib or 0, profile.memory_mib, rel_tol=TOTAL_TOLERANCE)
        ]
        if not fitting:
            return None
        chosen.append(fitting[0])
    return chosen


def _described(gpu: Gpu) -> str:
    sizes = [f"{each.sms} SMs with {each.memory_mib or 0:.0f} MiB" for each in gpu.mig_instances]
    return ", ".join(sizes) or "none"
