"""HAMi's and Volcano's annotations: the GPUs that a node registers, and those that a pod got."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cotenant.planning.stranded.devices import GPU, HAMI, VOLCANO, Ask, Device, NotUnderstoodError
from cotenant.planning.stranded.objects import Node, Pod, is_sidecar


class Stack(NamedTuple):
    way: str
    register: str
    record: str
    number: str
    memory: str
    memory_pct: str
    cores: str
    # Of a GPU in the register's older form, which is text.
    fields: tuple[str, ...]

    @property
    def resources(self) -> tuple[str, ...]:
        return self.number, self.memory, self.memory_pct, self.cores


HAMI_STACK = Stack(
    HAMI,
    "hami.io/node-nvidia-register",
    "hami.io/vgpu-devices-allocated",
    GPU,
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode"),
)
VOLCANO_STACK = Stack(
    VOLCANO,
    "volcano.sh/node-vgpu-register",
    "volcano.sh/vgpu-ids-new",
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
    ("id", "count", "devmem", "type", "health", "mode"),
)
STACKS = (HAMI_STACK, VOLCANO_STACK)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def registered(node: Node, stack: Stack) -> list[Device]:
    text = node.metadata.annotations.get(stack.register, "").strip()
    try:
        devices = [_device(card, stack) for card in _cards(text, stack)]
        return list({each.id: each for each in devices}.values())
    except _UNREADABLE:
        raise NotUnderstoodError(f"the annotation {stack.register} cannot be read") from None


def registered_gpus(node: Node, stack: Stack) -> int:
    """Return the number of GPUs in the register, in whatever mode. 0 if it cannot be read."""
    try:
        cards = _cards(node.metadata.annotations.get(stack.register, "").strip(), stack)
        return len({card["id"] for card in cards if int(card["devmem"]) > 0})
    except _UNREADABLE:
        return 0


def _cards(text: str, stack: Stack) -> list[dict[str, Any]]:
    if text.startswith("["):
        # Go leaves out a field that is false.
        return [{"health": False} | card for card in json.loads(text)]
    entries = (entry.split(",") for entry in text.split(":") if entry)
    return [dict(zip(stack.fields, entry, strict=False)) for entry in entries]


def _device(card: dict[str, Any], stack: Stack) -> Device:
    if card.get("mode", "") not in ("", "hami-core", "mps"):
        raise NotUnderstoodError(f"{stack.way} in its {card['mode']!s:.40} mode")
    memory, cores = int(card["devmem"]), int(card.get("devcore", 100))
    if min(memory, cores) <= 0:
        raise ValueError
    return Device(
        ways=(stack.way, stack.number),
        id=str(card["id"]),
        product=str(card["type"]),
        memory=float(memory),
        cores_pct=float(cores),
        most_tenants=int(card["count"]),
        is_healthy=str(card["health"]).lower() == "true",
    )


def recorded(pod: Pod, stack: Stack) -> list[tuple[str, Ask]]:
    """What the scheduler gave it, by the GPU's id."""
    sections = pod.metadata.annotations.get(stack.record, "").removesuffix(";").split(";")
    first = pod.spec.init_containers
    try:
        grants = [list(_grants(section, stack)) for section in sections]
    except ValueError:
        raise NotUnderstoodError(f"the annotation {stack.record} cannot be read") from None
    # Newer releases list init containers first.
    if len(grants) != len(first) + len(pod.spec.containers):
        return [grant for section in grants for grant in section]
    brief = [index for index, each in enumerate(first) if not is_sidecar(each)]
    lasting = [each for at, section in enumerate(grants) if at not in brief for each in section]
    for gpu, ask in (each for index in brief for each in grants[index]):
        held = [each for name, each in lasting if name == gpu]
        memory = max(0, ask.memory - sum(each.memory for each in held))
        cores = max(0, ask.cores_pct - sum(each.cores_pct for each in held))
        if memory or cores:
            lasting.append((gpu, ask._replace(memory=memory, cores_pct=cores)))
    return lasting


def _grants(section: str, stack: Stack) -> Iterator[tuple[str, Ask]]:
    for entry in filter(None, section.split(":")):
        if not (found := re.fullmatch(r"([^,]*),[^,]*,(\d{1,12}),(\d{1,6})(,.*)?", entry.strip())):
            raise ValueError
        # A container without a GPU may have an entry without an id.
        if found[1]:
            yield (
                found[1],
                Ask(stack.way, fraction=0, memory=int(found[2]), cores_pct=int(found[3])),
            )
