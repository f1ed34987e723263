"""What a node offers and a pod asks for, in one form for every way of sharing.

How much of a GPU a MIG instance is, and how many GPUs some instances must lie on.

What the reader of an answer must know about how it was reached.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from cotenant.config.devices import ROUNDING, known_cards
from cotenant.planning.sweep import Row

# The ways of asking. A device plugin's own is the name of its resource.
GPU = "nvidia.com/gpu"
HAMI, VOLCANO, GPUSHARE, KAI, DRA = "HAMi", "Volcano", "gpushare", "KAI", "DRA"

_GPU_LIKE = re.compile(
    r"(?=.*/)(?!.*(rdma|infiniband))"
    r"(nvidia\.com/|.*(gpu|cuda|mig-|ascend|gaudi|neuron|/tpu|/v?npu|mlu|/dcu))",
    re.IGNORECASE,
)
# HAMi's rank of a task, and network cards of NVIDIA's.
_NO_GPU = re.compile(r"nvidia\.com/(priority|hostdev|mlnx|sriov|roce|ib|bf_)")


class NotUnderstoodError(Exception):
    """The message says what, in words that hold for every object with the same trouble."""


def is_gpu_resource(name: str) -> bool:
    """Of any maker, and whether it is understood or not."""
    return bool(_GPU_LIKE.match(name)) and not _NO_GPU.match(name)


def whole_gpus(size: float) -> int:
    return math.ceil(size - ROUNDING)


def model_name(product: str) -> str:
    """Return the name as a label has it. HAMi and Volcano may put the maker before NVML's."""
    return re.sub(r"^NVIDIA-(?=NVIDIA|Tesla|GeForce|Quadro)", "", product).replace(" ", "-")


class Choice(NamedTuple):
    """Of GPUs, by HAMi's and Volcano's annotations. An empty list rules nothing out."""

    ids: tuple[str, ...] = ()
    not_ids: tuple[str, ...] = ()
    products: tuple[str, ...] = ()
    not_products: tuple[str, ...] = ()

    def allows(self, device: "Device") -> bool:
        if not any(self):
            return True
        is_named = not self.ids or device.id in self.ids
        return is_named and device.id not in self.not_ids and self.allows_product(device.product)

    def allows_product(self, product: str) -> bool:
        name = product.upper()
        is_named = not self.products or any(each.upper() in name for each in self.products)
        return is_named and not any(each.upper() in name for each in self.not_products)


class Ask(NamedTuple):
    way: str
    # So many devices, and of each either `memory` in the device's own unit, or else `fraction`.
    devices: int = 1
    fraction: float = 1.0
    memory: float = 0
    cores_pct: float = 0
    choice: Choice = Choice()
    # GPU Fractioning never mixes these on one GPU.
    compute_mode: str = ""

    def __str__(self) -> str:
        unit = "units" if self.way == GPUSHARE else "MiB"
        parts = [f"{self.memory:g} {unit}"] if self.memory else []
        parts += [f"{self.fraction:g} GPU"] if self.fraction < 1 and not self.memory else []
        parts += [f"{self.cores_pct:g}% of cores"] if self.cores_pct else []
        return f"{self.devices} x {self.way}" + (f" ({', '.join(parts)})" if parts else "")


@dataclass(frozen=True, slots=True)
class Device:
    """One thing that a scheduler hands out: a GPU, a replica of one, or a MIG instance."""

    ways: tuple[str, ...]
    # The part of a GPU that it is.
    size: float = 1.0
    id: str = ""
    # The id of the GPU that a MIG instance lies on, where that is known.
    parent: str = ""
    product: str = ""
    memory: float | None = None
    cores_pct: float = 100
    most_tenants: float = math.inf
    is_healthy: bool = True

    tenants: int = 0
    # As parts of the device's own.
    memory_taken: float = 0
    cores_taken: float = 0
    compute_mode: str = ""
    # Something may be using what is left, and it is not known how much.
    is_in_doubt: bool = False

    @property
    def allocated(self) -> float:
        """By whichever of memory and cores has less left."""
        taken = max(self.memory_taken, self.cores_taken)
        return self.size * (1 if taken > 1 - ROUNDING else taken)

    @property
    def left(self) -> float:
        return self.size - self.allocated

    @property
    def is_overbooked(self) -> bool:
        return max(self.memory_taken, self.cores_taken) > 1 + ROUNDING

    @property
    def is_idle(self) -> bool:
        return self.left > 0 and not self.is_in_doubt

    def serves(self, ask: Ask) -> bool:
        return (
            ask.way in self.ways
            and (self.memory is not None or not ask.memory)
            and self.compute_mode in ("", ask.compute_mode or self.compute_mode)
        )

    def has_room(self, ask: Ask) -> bool:
        memory, cores = self.parts_for(ask)
        if max(memory, cores) > 1 - ROUNDING and self.tenants:
            return False
        most = max(self.memory_taken + memory, self.cores_taken + cores)
        return most <= 1 + ROUNDING and self.left > 0 and self.tenants < self.most_tenants

    def parts_for(self, ask: Ask) -> tuple[float, float]:
        """Of its memory, and of its cores."""
        memory = ask.memory / self.memory if ask.memory and self.memory else ask.fraction
        return memory, ask.cores_pct / self.cores_pct

    def with_tenant(self, ask: Ask) -> Self:
        memory, cores = self.parts_for(ask)
        return replace(
            self,
            tenants=self.tenants + 1,
            memory_taken=self.memory_taken + memory,
            cores_taken=self.cores_taken + cores,
            compute_mode=ask.compute_mode or self.compute_mode,
        )


def placed(devices: Sequence[Device], asks: Sequence[Ask]) -> list[Device] | None:
    """With each ask on the fullest devices that have room, healthy ones first. None if none has."""
    after = list(devices)
    for ask in sorted(asks, key=lambda each: (each.memory, each.fraction), reverse=True):
        fitting = [
            index
            for index, each in enumerate(after)
            if each.serves(ask) and ask.choice.allows(each) and each.has_room(ask)
        ]
        if len(fitting) < ask.devices:
            return None
        fitting.sort(key=lambda index: (not after[index].is_healthy, after[index].left))
        for index in fitting[: ask.devices]:
            after[index] = after[index].with_tenant(ask)
    return after


Kind = Literal["warning", "not_understood", "assumed"]
_ORDER = ("warning", "not_understood", "assumed")
_NAMES_SHOWN = 10


class Notes:
    def __init__(self) -> None:
        self._names: dict[tuple[Kind, str], dict[str, None]] = defaultdict(dict)

    def add(self, kind: Kind, text: str, *names: str) -> None:
        self._names[kind, text].update(dict.fromkeys(names))

    def rows(self) -> list[Row]:
        ordered = sorted(self._names, key=lambda key: _ORDER.index(key[0]))
        return [
            {"kind": kind, "text": text, "names": list(self._names[kind, text])}
            for kind, text in ordered
        ]


def in_words(note: Row) -> str:
    listed = f" ({some_of(note['names'])})" * bool(note["names"])
    return f"{note['kind'].replace('_', ' ').capitalize()}: {note['text']}{listed}."


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(names[:_NAMES_SHOWN]) + more


# With a compute instance before it, or media engines after it: 1c.3g.20gb, 1g.10gb+me.
PROFILE = r"(?:\d+c\.)?\d+g\.\d+gb(?:[.+_-]me(?:\.all)?|[.+_]gfx)?"
# Compute slices, from NVIDIA's MIG user guide.
_SLICES = {r"A30|RTX.PRO.6000": 4, r"[AH][18]00|G?H200?|G?B[23]00": 7}


def instance_size(profile: str, product: str) -> float:
    """By compute slices, which unlike memory add up to the whole GPU in every full layout."""
    for names, slices in _SLICES.items():
        if re.search(rf"(?<![a-z0-9])({names})(?![0-9])", product, re.IGNORECASE):
            return int(re.split("[cg]", profile)[0]) / slices
    raise NotUnderstoodError(f"MIG on a GPU whose slices are not known ({product or 'unnamed'})")


def gpus_under(instances: Mapping[str, float], product: str) -> int:
    """The fewest that can hold so many of each profile."""
    by_slices = sum(count * instance_size(name, product) for name, count in instances.items())
    by_profile = [count / _per_gpu(name, product) for name, count in instances.items()]
    return whole_gpus(max([by_slices, *by_profile]))


def _per_gpu(profile: str, product: str) -> int:
    """Memory may run out before slices do."""
    for card in known_cards().values():
        if product in (name.replace(" ", "-") for name in card["products"]):
            for each in card.get("mig_profiles", []):
                if each["name"] == profile:
                    return int(each["per_gpu"])
    size = instance_size(profile, product)
    if not 0 < size <= 1:
        raise NotUnderstoodError(f"the MIG profile {profile}, which {product} cannot have")
    return round(1 / size) if size < 1 / 6 else int(1 / size)
