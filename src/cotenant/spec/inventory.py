"""What the driver says about a machine's GPUs, and the devices of a site that follow from it."""

import json
import math
from typing import Any, Literal

from cotenant.errors import CotenantError
from cotenant.paths import bundled_dir
from cotenant.spec.devices import MigProfile, card_of, known_cards
from cotenant.spec.validation import Model

MARK = "COTENANT_GPU_INVENTORY "
# One card's total differs by a few MiB between drivers. Cards with other profiles differ by 2%.
_SAME_MEMORY = 0.005

MigMode = Literal["enabled", "disabled", "unsupported"]


class GpuProcess(Model):
    pid: int
    kind: Literal["compute", "graphics", "mps"]
    memory_mib: int | None


class MigInstance(Model):
    uuid: str | None
    profile: str | None
    sms: int | None
    memory_mib: int | None
    memory_used_mib: int | None
    processes: list[GpuProcess] | None


class Gpu(Model):
    """One GPU. None means that the value could not be read."""

    index: int
    # The N of /dev/nvidiaN, which need not equal the index.
    minor: int | None
    uuid: str
    product: str
    compute_capability: str | None
    # Under MIG, the memory and the processes of the whole GPU need CAP_SYS_ADMIN.
    memory_mib: int | None
    memory_used_mib: int | None
    sms: int | None
    compute_mode: Literal["default", "exclusive_thread", "prohibited", "exclusive_process"] | None
    display_active: bool | None
    utilization_pct: int | None
    # Whether it is handed whole to a virtual machine, which may be unable to reset it.
    is_passed_through: bool | None = None
    mig_mode: MigMode | None
    pending_mig_mode: MigMode | None
    mig_profiles: list[MigProfile] | None
    # A container is shown only the instances that it was given.
    mig_instances: list[MigInstance] | None
    processes: list[GpuProcess] | None


class Inventory(Model):
    # Why GPUs may be missing from `gpus`.
    error: str | None
    driver: str | None
    # The newest CUDA that the driver supports, such as "13.1".
    cuda: str | None
    gpus: list[Gpu]


def inventory_program() -> str:
    """Return the source of the program that prints an inventory, for `python3 -c`."""
    return (bundled_dir() / "include" / "collectors" / "gpu_inventory.py").read_text()


def parse_inventory(output: str) -> Inventory:
    """Return the last inventory in a program's output. Other lines are ignored."""
    lines = output.splitlines()
    marked = [line.partition(MARK)[2] for line in lines if MARK in line]
    if not marked:
        ending = f"its last line is {lines[-1][:200]!r}" if lines else "it is empty"
        raise CotenantError(f"The output has no list of GPUs; {ending}")
    try:
        return Inventory.parse(json.loads(marked[-1]), "The list of GPUs")
    except json.JSONDecodeError as error:
        raise CotenantError(f"The list of GPUs is cut off or damaged: {error}") from None


def device_entry(gpu: Gpu) -> dict[str, Any]:
    """Return the item of a site's `devices` for this GPU.

    What the driver said comes first, and `cards.yaml` fills in the rest. A value that the card's
    entry already gives is left out, to keep the site file short.
    """
    cards, name = known_cards(), card_of(gpu.product)
    profiles = gpu.model_dump()["mig_profiles"]
    read = {"memory_mib": gpu.memory_mib, "sms": gpu.sms, "mig_profiles": profiles}
    read = {key: value for key, value in read.items() if value is not None}
    entry = {"name": f"gpu{gpu.index}", "uuid": gpu.uuid}
    if name:
        differing = {key: value for key, value in read.items() if value != cards[name].get(key, [])}
        return entry | {"card": name} | differing
    if missing := [key for key in ("memory_mib", "sms") if key not in read]:
        raise CotenantError(_why_unreadable(gpu, missing))
    facts = _facts_of_same_chip(gpu) | read
    return entry | {"kind": "gpu"} | {key: value for key, value in facts.items() if value}


def _facts_of_same_chip(gpu: Gpu) -> dict[str, Any]:
    """Return the MIG profiles and MPS chunk size of a listed card that differs only in name.

    The A800 and H800 are such cards. A run checks each instance's profile, memory and SMs, so a
    wrong match stops it and yields no result.
    """
    for card in known_cards().values():
        if (card["compute_capability"], card["sms"]) == (gpu.compute_capability, gpu.sms) and (
            math.isclose(card["memory_mib"], gpu.memory_mib or 0, rel_tol=_SAME_MEMORY)
        ):
            return {key: card[key] for key in ("sms_per_chunk", "mig_profiles") if key in card}
    return {}


def _why_unreadable(gpu: Gpu, missing: list[str]) -> str:
    keys = " and ".join(f"`{key}`" for key in missing)
    remedy = (
        "Under MIG, reading that takes the capability SYS_ADMIN. Grant it, turn MIG off, or write"
        if gpu.mig_mode == "enabled"
        else "Write"
    )
    return (
        f"The driver did not give the {keys} of {gpu.product} ({gpu.uuid}). "
        f"{remedy} the site's device by hand."
    )
