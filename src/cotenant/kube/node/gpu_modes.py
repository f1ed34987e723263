"""Checks the GPU settings that outlast a run: the compute mode and the MIG mode."""

from collections.abc import Iterator, Mapping, Sequence

from cotenant.config.devices import Gpu
from cotenant.config.job_plans import ModePlan
from cotenant.kube.node.facts import (
    SHARING_LABEL,
    NodeFacts,
)
from cotenant.kube.node.settings import plan_switch

_SETTINGS = ("compute_mode", "mig_mode", "pending_mig_mode")


# Each GPU's settings by its UUID. A setting that could not be read is None.
GpuSettings = Mapping[str, Mapping[str, str | None]]


def unfit_gpus_at_rest(plan: ModePlan, node: NodeFacts, gpus: Sequence[Gpu]) -> list[str]:
    """Return why the node may not be switched for the plan, or would be unfit even afterwards."""
    unfit = _pending_mig_changes(gpus) if sets_compute_mode(node) else unfit_gpus(plan, gpus)
    return [*unfit, *_resets_without_consent(plan, node, gpus)]


def unfit_gpus(plan: ModePlan, gpus: Sequence[Gpu]) -> list[str]:
    """Return why the plan's tenants may not start on these GPUs, each with the remedy."""
    return [*_pending_mig_changes(gpus), *_wrong_compute_modes(plan, gpus)]


def sets_compute_mode(node: NodeFacts) -> bool:
    """Tell whether the plugin's MPS daemon runs, which resets the compute mode when it stops."""
    return node.labels.get(SHARING_LABEL) == "mps"


def settings_of(gpus: Sequence[Gpu]) -> GpuSettings:
    """Return the compute mode, MIG mode and pending MIG mode of each GPU."""
    return {gpu.uuid: {name: getattr(gpu, name) for name in _SETTINGS} for gpu in gpus}


def differences(before: GpuSettings, gpus: Sequence[Gpu]) -> Iterator[str]:
    """Yield how the GPUs differ from before, each with the command that mends it."""
    after = settings_of(gpus)
    for uuid, old in before.items():
        if uuid not in after:
            yield f"{uuid} is no longer listed by the driver: reset it, or reboot the node"
            continue
        new = after[uuid]
        changed = {name for name in _SETTINGS if old[name] and new[name] and old[name] != new[name]}
        if "compute_mode" in changed:
            mode = old["compute_mode"]
            yield (
                f"the compute mode of {uuid} is {new['compute_mode']}, and was {mode}: on the node "
                f"run {_compute_command(uuid, mode)}"
            )
        if "mig_mode" in changed:
            yield (
                f"MIG is {new['mig_mode']} on {uuid}, and was {old['mig_mode']}: on the node run "
                f"{_mig_command(uuid, old['mig_mode'])}"
            )
        elif "pending_mig_mode" in changed:
            yield (
                f"MIG would be {new['pending_mig_mode']} on {uuid} after the next reboot: on the "
                f"node run {_mig_command(uuid, old['pending_mig_mode'])}"
            )


def _pending_mig_changes(gpus: Sequence[Gpu]) -> list[str]:
    """Return the GPUs whose MIG mode would change at their next reset, each with the remedy."""
    return [
        f"MIG is {gpu.mig_mode} on {gpu.uuid}, but would be {gpu.pending_mig_mode} after its next "
        f"reset: reset the GPU, or on the node run {_mig_command(gpu.uuid, gpu.mig_mode)}"
        for gpu in gpus
        if gpu.mig_mode and gpu.pending_mig_mode and gpu.mig_mode != gpu.pending_mig_mode
    ]


def _wrong_compute_modes(plan: ModePlan, gpus: Sequence[Gpu]) -> list[str]:
    """Return the GPUs whose compute mode would shut a tenant out, each with the remedy."""
    allowed = {None, "default"}
    if plan.allows_exclusive_process:
        allowed.add("exclusive_process")
    used = {device.uuid for device in plan.possible_devices}
    return [
        f"the compute mode of {gpu.uuid} is {gpu.compute_mode}, which would shut tenants out: on "
        f"the node run {_compute_command(gpu.uuid, 'default')}"
        for gpu in gpus
        if gpu.uuid in used and gpu.compute_mode not in allowed
    ]


def _resets_without_consent(plan: ModePlan, node: NodeFacts, gpus: Sequence[Gpu]) -> list[str]:
    """Return why the MIG mode may not change: the request could stay pending until a reboot."""
    unwanted = "disabled" if plan.node.mig_profiles else "enabled"
    # Later generations change their MIG mode without a reset.
    stuck = [
        gpu.product
        for gpu in gpus
        if gpu.is_passed_through and (gpu.compute_capability, gpu.mig_mode) == ("8.0", unwanted)
    ]
    if not stuck or "reboot" in plan.site.may_change:
        return []
    if not any(
        each.setting == "mig_layout" for each in plan_switch(plan.node, node, plan.site).changes
    ):
        return []
    return [
        f"the {stuck[0]} is in a virtual machine, where a change of MIG mode may need a reboot: "
        "set the layout yourself, or add reboot to the site's `may_change` and, unless the machine "
        "can reset its GPUs, give the MIG manager WITH_REBOOT=true"
    ]


def _compute_command(uuid: str, mode: str | None) -> str:
    return f"`nvidia-smi -i {uuid} -c {str(mode).upper()}`"


def _mig_command(uuid: str, mode: str | None) -> str:
    return f"`nvidia-smi -i {uuid} -mig {int(mode == 'enabled')}`"
