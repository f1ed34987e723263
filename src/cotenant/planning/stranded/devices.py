"""Common types for GPU devices and for requests for them, whatever mechanism shares the GPU.

The module also sizes MIG instances, and collects the notes that tell the user how a cluster was
interpreted.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from cotenant.config.devices import ROUNDING, known_cards
from cotenant.planning.sweep import Row

# The mechanisms through which pods request GPUs. A device plugin's is its resource's name.
GPU = "nvidia.com/gpu"
HAMI, VOLCANO, GPUSHARE, KAI, DRA = "HAMi", "Volcano", "gpushare", "KAI", "DRA"

_GPU_LIKE = re.compile(
    r"(?=.*/)(?!.*(rdma|infiniband))"
    r"(nvidia\.com/|.*(gpu|cuda|mig-|ascend|gaudi|neuron|/tpu|/v?npu|mlu|/dcu))",
    re.IGNORECASE,
)
# These NVIDIA resources are not GPUs: HAMi's task priority, and network cards.
_NO_GPU = re.compile(r"nvidia\.com/(priority|hostdev|mlnx|sriov|roce|ib|bf_)")

Kind = Literal["warning", "not_understood", "assumed"]
_ORDER = ("warning", "not_understood", "assumed")
_NAMES_SHOWN = 10

# A MIG profile, which may have a compute instance in front or media engines behind: 1c.3g.20gb,
# 1g.10gb+me.
MIG_PROFILE = r"(?:\d+c\.)?\d+g\.\d+gb(?:[.+_-]me(?:\.all)?|[.+_]gfx)?"
# The number of compute slices of each GPU family, from NVIDIA's MIG user guide.
_SLICES = {r"A30|RTX.PRO.6000": 4, r"[AH][18]00|G?H200?|G?B[23]00": 7}


class NotUnderstoodError(Exception):
    """A node or pod uses GPUs in a way that the analysis cannot interpret.

    The message names no object, so that all objects with the same problem share one note.
    """


def is_gpu_resource(name: str) -> bool:
    """Tell whether a resource name looks like an accelerator of any maker, understood or not."""
    return bool(_GPU_LIKE.match(name)) and not _NO_GPU.match(name)


def whole_gpus(size: float) -> int:
    """Round an amount of GPUs up to a whole number, ignoring rounding errors."""
    return math.ceil(size - ROUNDING)


def model_name(product: str) -> str:
    """Return a GPU's product name as a node label spells it.

    HAMi and Volcano may put the maker in front of NVML's name, and that prefix is removed.
    """
    return re.sub(r"^NVIDIA-(?=NVIDIA|Tesla|GeForce|Quadro)", "", product).replace(" ", "-")


class GpuFilter(NamedTuple):
    """The GPU ids and products that a pod's HAMi or Volcano annotations allow or forbid.

    An empty list rules nothing out.
    """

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
        is_named = not self.products or any(part.upper() in name for part in self.products)
        return is_named and not any(part.upper() in name for part in self.not_products)


class GpuRequest(NamedTuple):
    """A pod's request for some GPU devices, or for a share of each.

    `mechanism` is how it asks: by a device plugin's resource, or through HAMi, DRA or the like.
    """

    mechanism: str
    # The number of devices. Of each it takes `memory` in the device's unit, or else `fraction`.
    devices: int = 1
    fraction: float = 1.0
    memory: float = 0
    cores_pct: float = 0
    gpu_filter: GpuFilter = GpuFilter()
    # NVIDIA's GPU Fractioning never mixes different compute modes on one GPU.
    compute_mode: str = ""
    # Beside `memory`, the fraction of a device that it takes if that is more.
    least_fraction: float = 0

    def __str__(self) -> str:
        unit = "units" if self.mechanism == GPUSHARE else "MiB"
        parts = [f"{self.memory:g} {unit}"] if self.memory else []
        parts += [f"{self.fraction:g} GPU"] if self.fraction < 1 and not self.memory else []
        parts += [f"at least {self.least_fraction:g} GPU"] if self.least_fraction else []
        parts += [f"{self.cores_pct:g}% of cores"] if self.cores_pct else []
        return f"{self.devices} x {self.mechanism}" + (f" ({', '.join(parts)})" if parts else "")


@dataclass(frozen=True, slots=True)
class Device:
    """One unit that a scheduler hands out: a GPU, a replica of a GPU, or a MIG instance."""

    mechanisms: tuple[str, ...]
    # The fraction of a GPU that the device is.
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
    # These two are fractions of the device's own memory and cores.
    memory_taken: float = 0
    cores_taken: float = 0
    compute_mode: str = ""
    # Something may be using what is left, and it is not known how much.
    is_usage_unknown: bool = False

    @property
    def allocated(self) -> float:
        """The allocated part of the device in GPUs, by the larger of its memory and core shares."""
        taken = max(self.memory_taken, self.cores_taken)
        return self.size * (1 if taken > 1 - ROUNDING else taken)

    @property
    def left(self) -> float:
        """The unallocated part of the device, in GPUs."""
        return self.size - self.allocated

    @property
    def is_overbooked(self) -> bool:
        return max(self.memory_taken, self.cores_taken) > 1 + ROUNDING

    @property
    def is_idle(self) -> bool:
        """Whether some of the device is known to be free."""
        return self.left > 0 and not self.is_usage_unknown

    def serves(self, request: GpuRequest) -> bool:
        """Tell whether the device is of the kind that a request needs, however full it is."""
        return (
            request.mechanism in self.mechanisms
            and (self.memory is not None or not request.memory)
            and self.compute_mode in ("", request.compute_mode or self.compute_mode)
        )

    def has_room(self, request: GpuRequest) -> bool:
        """Tell whether the device has the memory, cores and tenant slot for a request."""
        memory, cores = self.fractions_for(request)
        if max(memory, cores) > 1 - ROUNDING and self.tenants:
            return False
        most = max(self.memory_taken + memory, self.cores_taken + cores)
        return most <= 1 + ROUNDING and self.left > 0 and self.tenants < self.most_tenants

    def fractions_for(self, request: GpuRequest) -> tuple[float, float]:
        """Return the fractions of the device's memory and of its cores that a request takes."""
        memory = (
            request.memory / self.memory if request.memory and self.memory else request.fraction
        )
        return max(memory, request.least_fraction), request.cores_pct / self.cores_pct

    def with_tenant(self, request: GpuRequest) -> Self:
        """Return a copy of the device with one more tenant, and that request's share taken."""
        memory, cores = self.fractions_for(request)
        return replace(
            self,
            tenants=self.tenants + 1,
            memory_taken=self.memory_taken + memory,
            cores_taken=self.cores_taken + cores,
            compute_mode=request.compute_mode or self.compute_mode,
        )


def book_requests(
    devices: Sequence[Device], gpu_requests: Sequence[GpuRequest]
) -> list[Device] | None:
    """Return copies of the devices with all the requests allocated, or None if one does not fit.

    Each request goes to the fullest devices that have room, healthy ones first.
    """
    after = list(devices)
    for request in sorted(
        gpu_requests, key=lambda item: (item.memory, item.fraction), reverse=True
    ):
        fitting = [
            index
            for index, item in enumerate(after)
            if item.serves(request) and request.gpu_filter.allows(item) and item.has_room(request)
        ]
        if len(fitting) < request.devices:
            return None
        fitting.sort(key=lambda index: (not after[index].is_healthy, after[index].left))
        for index in fitting[: request.devices]:
            after[index] = after[index].with_tenant(request)
    return after


class Notes:
    """Warnings and assumptions for the user, each with the objects that it concerns."""

    def __init__(self) -> None:
        self._names: dict[tuple[Kind, str], dict[str, None]] = defaultdict(dict)

    def add(self, kind: Kind, text: str, *names: str) -> None:
        self._names[kind, text].update(dict.fromkeys(names))

    def rows(self) -> list[Row]:
        """Return each note as its kind, text and names, with warnings first."""
        ordered = sorted(self._names, key=lambda key: _ORDER.index(key[0]))
        return [
            {"kind": kind, "text": text, "names": list(self._names[kind, text])}
            for kind, text in ordered
        ]


def describe_note(note: Row) -> str:
    """Return a row of `Notes.rows` as a sentence."""
    listed = f" ({abbreviate_names(note['names'])})" * bool(note["names"])
    return f"{note['kind'].replace('_', ' ').capitalize()}: {note['text']}{listed}."


def abbreviate_names(names: Sequence[str]) -> str:
    """Join the first few names with commas, and say how many more there are."""
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(names[:_NAMES_SHOWN]) + more


def instance_size(profile: str, product: str) -> float:
    """Return the fraction of a GPU that a MIG instance is, by its compute slices.

    Unlike memory, slices add up to the whole GPU in every full layout.
    """
    for names, slices in _SLICES.items():
        if re.search(rf"(?<![a-z0-9])({names})(?![0-9])", product, re.IGNORECASE):
            return int(re.split("[cg]", profile)[0]) / slices
    raise NotUnderstoodError(f"MIG on a GPU whose slices are not known ({product or 'unnamed'})")


def gpus_for_instances(instances: Mapping[str, float], product: str) -> int:
    """Return the fewest GPUs that can hold the given number of instances of each MIG profile."""
    by_slices = sum(count * instance_size(name, product) for name, count in instances.items())
    by_profile = [count / _per_gpu(name, product) for name, count in instances.items()]
    return whole_gpus(max([by_slices, *by_profile]))


def _per_gpu(profile: str, product: str) -> int:
    """Return how many instances of a MIG profile fit on one GPU.

    A known card's table of profiles is preferred to counting compute slices, since memory may run
    out before slices do.
    """
    for card in known_cards().values():
        if product in (name.replace(" ", "-") for name in card["products"]):
            for known in card.get("mig_profiles", []):
                if known["name"] == profile:
                    return int(known["per_gpu"])
    size = instance_size(profile, product)
    if not 0 < size <= 1:
        raise NotUnderstoodError(f"the MIG profile {profile}, which {product} cannot have")
    return round(1 / size) if size < 1 / 6 else int(1 / size)
