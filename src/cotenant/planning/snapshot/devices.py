"""What a node offers and a pod asks for, in one form for every way of sharing."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from cotenant.spec.devices import ROUNDING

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
