"""Read HAMi's and Volcano's annotations: the GPUs that a node registers, and those a pod got."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cotenant.config.quantities import is_sidecar
from cotenant.planning.stranded.devices import (
    GPU,
    HAMI,
    VOLCANO,
    Device,
    GpuRequest,
    NotUnderstoodError,
)
from cotenant.planning.stranded.objects import Node, Pod


class VgpuScheduler(NamedTuple):
    """The names of the annotations and resources that HAMi or Volcano uses."""

    mechanism: str
    # The annotations that list a node's GPUs, and the shares that a pod was given.
    register: str
    record: str
    # The resources for the number of GPUs, and for the memory and cores of each.
    number: str
    memory: str
    memory_pct: str
    cores: str
    # The fields of one GPU in the older, comma-separated form of the node's annotation.
    fields: tuple[str, ...]

    @property
    def resources(self) -> tuple[str, ...]:
        return self.number, self.memory, self.memory_pct, self.cores


HAMI_SCHEDULER = VgpuScheduler(
    HAMI,
    "hami.io/node-nvidia-register",
    "hami.io/vgpu-devices-allocated",
    GPU,
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode"),
)
VOLCANO_SCHEDULER = VgpuScheduler(
    VOLCANO,
    "volcano.sh/node-vgpu-register",
    "volcano.sh/vgpu-ids-new",
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
    ("id", "count", "devmem", "type", "health", "mode"),
)
VGPU_SCHEDULERS = (HAMI_SCHEDULER, VOLCANO_SCHEDULER)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def registered_devices(node: Node, scheduler: VgpuScheduler) -> list[Device]:
    """Return the GPUs in a node's HAMi or Volcano annotation, or raise NotUnderstoodError."""
    text = node.metadata.annotations.get(scheduler.register, "").strip()
    try:
        devices = [_device(card, scheduler) for card in _cards(text, scheduler)]
        return list({device.id: device for device in devices}.values())
    except _UNREADABLE:
        raise NotUnderstoodError(f"the annotation {scheduler.register} cannot be read") from None


def registered_gpus(node: Node, scheduler: VgpuScheduler) -> int:
    """Return how many GPUs a node's HAMi or Volcano annotation lists, or 0 if it is unreadable.

    GPUs in a mode that the analysis does not support are counted too.
    """
    try:
        cards = _cards(node.metadata.annotations.get(scheduler.register, "").strip(), scheduler)
        return len({card["id"] for card in cards if int(card["devmem"]) > 0})
    except _UNREADABLE:
        return 0


def _cards(text: str, scheduler: VgpuScheduler) -> list[dict[str, Any]]:
    """Parse a node's annotation, in its JSON or its older text form, into a dict for each GPU."""
    if text.startswith("["):
        # The annotation's JSON omits fields that are false, so no `health` means unhealthy.
        return [{"health": False} | card for card in json.loads(text)]
    entries = (entry.split(",") for entry in text.split(":") if entry)
    return [dict(zip(scheduler.fields, entry, strict=False)) for entry in entries]


def _device(card: dict[str, Any], scheduler: VgpuScheduler) -> Device:
    if card.get("mode", "") not in ("", "hami-core", "mps"):
        raise NotUnderstoodError(f"{scheduler.mechanism} in its {card['mode']!s:.40} mode")
    memory, cores = int(card["devmem"]), int(card.get("devcore", 100))
    if min(memory, cores) <= 0:
        raise ValueError
    return Device(
        mechanisms=(scheduler.mechanism, scheduler.number),
        id=str(card["id"]),
        product=str(card["type"]),
        memory=float(memory),
        cores_pct=float(cores),
        most_tenants=int(card["count"]),
        is_healthy=str(card["health"]).lower() == "true",
    )


def recorded_shares(pod: Pod, scheduler: VgpuScheduler) -> list[tuple[str, GpuRequest]]:
    """Return the GPU shares that HAMi or Volcano gave a pod, each with the id of its GPU.

    An init container counts only for what it takes beyond the containers that run after it.
    """
    sections = pod.metadata.annotations.get(scheduler.record, "").removesuffix(";").split(";")
    init_containers = pod.spec.init_containers
    try:
        grants = [list(_grants(section, scheduler)) for section in sections]
    except ValueError:
        raise NotUnderstoodError(f"the annotation {scheduler.record} cannot be read") from None
    # Newer releases list init containers first.
    if len(grants) != len(init_containers) + len(pod.spec.containers):
        return [grant for section in grants for grant in section]
    transient = [index for index, item in enumerate(init_containers) if not is_sidecar(item)]
    lasting = [
        item
        for position, section in enumerate(grants)
        if position not in transient
        for item in section
    ]
    for gpu, request in (item for index in transient for item in grants[index]):
        held = [item for name, item in lasting if name == gpu]
        memory = max(0, request.memory - sum(item.memory for item in held))
        cores = max(0, request.cores_pct - sum(item.cores_pct for item in held))
        if memory or cores:
            lasting.append((gpu, request._replace(memory=memory, cores_pct=cores)))
    return lasting


def _grants(section: str, scheduler: VgpuScheduler) -> Iterator[tuple[str, GpuRequest]]:
    """Parse one container's section of a pod's annotation into GPU ids and shares."""
    for entry in filter(None, section.split(":")):
        if not (found := re.fullmatch(r"([^,]*),[^,]*,(\d{1,12}),(\d{1,6})(,.*)?", entry.strip())):
            raise ValueError
        # A container without a GPU may have an entry without an id.
        if found[1]:
            yield (
                found[1],
                GpuRequest(
                    scheduler.mechanism, fraction=0, memory=int(found[2]), cores_pct=int(found[3])
                ),
            )
