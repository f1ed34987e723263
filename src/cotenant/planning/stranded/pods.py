"""A pod, as what it takes and where it may go.

Reads a pod's way of asking for GPUs.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from cotenant.planning.stranded.devices import (
    GPU,
    GPUSHARE,
    KAI,
    Ask,
    Choice,
    Notes,
    NotUnderstoodError,
    is_gpu_resource,
)
from cotenant.planning.stranded.dra import IMPLICIT_RESOURCES, Dra, has_unread_selectors
from cotenant.planning.stranded.objects import (
    GPU_GROUP_LABEL,
    MIB,
    ONE,
    Amounts,
    Pod,
    container_requests,
    lasting_containers,
    pod_requests,
    thousandths,
)
from cotenant.planning.stranded.offers import (
    GPUSHARE_COUNT,
    GPUSHARE_MEMORY,
    PLUGIN_RESOURCE,
    is_understood,
)
from cotenant.planning.stranded.vgpu import HAMI_STACK, VOLCANO_STACK, Stack

_RESERVATION_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_KAI_MEMORY = re.compile(r"(nvidia\.com/container\..*\.gpu-memory)\.(request|limit)")


def read_asks(pod: Pod, requests: Amounts) -> tuple[Ask, ...]:
    """Other than by DRA. `requests` are the pod's own."""
    gpu_like = [name for name in requests if is_gpu_resource(name)]
    if foreign := [name for name in gpu_like if not is_understood(name) or name == GPUSHARE_COUNT]:
        raise NotUnderstoodError(f"the resource {foreign[0]}")
    if not gpu_like:
        return tuple(_of_kai(pod))
    by_hami = _is_hamis(pod, requests)
    asks = [
        Ask(IMPLICIT_RESOURCES.get(name, name), math.ceil(requests[name] / ONE))
        for name in gpu_like
        if (PLUGIN_RESOURCE.fullmatch(name) or name in IMPLICIT_RESOURCES)
        and not (name == GPU and by_hami)
    ]
    if GPUSHARE_MEMORY in requests:
        asks.append(Ask(GPUSHARE, memory=requests[GPUSHARE_MEMORY] / ONE))
    asks += _of_vgpus(pod, HAMI_STACK) if by_hami else []
    return (*asks, *_of_vgpus(pod, VOLCANO_STACK))


def gpu_groups(pod: Pod) -> list[str]:
    """KAI's names for the GPUs that a pod shares."""
    labels = pod.metadata.labels.items()
    return sorted({value for key, value in labels if key.partition("/")[0] == GPU_GROUP_LABEL})


def is_reservation(pod: Pod, requests: Amounts) -> bool:
    """KAI's pod that keeps a shared GPU from other schedulers, and runs nothing on it."""
    is_marked = pod.metadata.namespace in _RESERVATION_NAMESPACES or bool(gpu_groups(pod))
    return is_marked and GPU in requests


def attached_devices(pod: Pod) -> set[str]:
    """Those that it takes by NVIDIA_VISIBLE_DEVICES, of which no scheduler knows."""
    values = (each.value for container in lasting_containers(pod.spec) for each in container.env)
    return {name for value in values for name in value.split(",")} - {"", "none", "void"}


def _is_hamis(pod: Pod, requests: Amounts) -> bool:
    """A bare nvidia.com/gpu is a whole GPU under HAMi too, but may also go to other nodes."""
    has_share = any(name in requests for name in HAMI_STACK.resources if name != GPU)
    return has_share or pod.spec.scheduler_name == "hami-scheduler"


def _of_vgpus(pod: Pod, stack: Stack) -> list[Ask]:
    """Each container is given GPUs by itself."""
    choice = _choice(pod.metadata.annotations)

    def ask(requests: Amounts) -> Ask:
        count, memory, percent, cores = (requests[name] / ONE for name in stack.resources)
        return Ask(stack.way, math.ceil(count) or 1, percent / 100 or 1, memory, cores, choice)

    for containers in (lasting_containers(pod.spec), pod.spec.init_containers):
        requests = map(container_requests, containers)
        if asks := [ask(each) for each in requests if not each.keys().isdisjoint(stack.resources)]:
            return asks if containers is not pod.spec.init_containers else [max(asks)]
    return []


def _choice(annotations: Mapping[str, str]) -> Choice:
    def listed(*keys: str) -> tuple[str, ...]:
        names = (name.strip() for key in keys for name in annotations.get(key, "").split(","))
        return tuple(filter(None, names))

    return Choice(
        listed("nvidia.com/use-gpuuuid", "volcano.sh/vgpu-use-gpuuuid"),
        listed("nvidia.com/nouse-gpuuuid"),
        listed("nvidia.com/use-gputype"),
        listed("nvidia.com/nouse-gputype"),
    )


def _of_kai(pod: Pod) -> list[Ask]:
    annotations = pod.metadata.annotations
    try:
        shares = list(_kai_shares(annotations))
        count = int(annotations.get("gpu-fraction-num-devices", 1))
        is_valid = all(0 < part <= 1 and 0 <= memory < math.inf for part, memory in shares)
    except ValueError:
        shares, count, is_valid = [], 0, False
    if not is_valid or count < 1:
        raise NotUnderstoodError("a KAI annotation that is no share of a GPU")
    if shares and pod.spec.scheduler_name == "default-scheduler":
        raise NotUnderstoodError("a KAI annotation on a pod of the default scheduler")
    modes = (text for key, text in annotations.items() if key.endswith(".gpu-compute.mode"))
    mode = next(modes, "time-slicing")
    return [Ask(KAI, count, part, memory, compute_mode=mode) for part, memory in shares]


def _kai_shares(annotations: Mapping[str, str]) -> Iterator[tuple[float, float]]:
    """Each as a fraction, and as MiB where it is given so."""
    if "gpu-fraction" in annotations:
        yield float(annotations["gpu-fraction"]), 0
    elif "gpu-memory" in annotations:
        yield 1, float(annotations["gpu-memory"])
    else:
        # Sorted, so that a container's request replaces its limit.
        found = filter(None, map(_KAI_MEMORY.fullmatch, sorted(annotations)))
        sizes = {each[1]: thousandths(annotations[each[0]]) / MIB for each in found}
        yield from ((1, size) for size in sizes.values())


@dataclass
class Tenant:
    pod: Pod
    # Of all but GPUs.
    requests: Amounts
    is_reservation: bool = False
    own_asks: tuple[Ask, ...] = ()
    # Those of `own_asks` that no DRA claim accounts for.
    asks_to_book: tuple[Ask, ...] = ()
    # By the claim's name, since pods can share one.
    claims: dict[str, list[Ask]] = field(default_factory=dict)
    # Where those claims already hold GPUs.
    claimed_node: str = ""
    attached: set[str] = field(default_factory=set)
    # Why it is not known what it takes of the GPUs.
    trouble: str = ""

    @classmethod
    def of(cls, pod: Pod, dra: Dra, notes: Notes) -> Self:
        requests = pod_requests(pod.spec)
        others = Amounts({key: n for key, n in requests.items() if not is_gpu_resource(key)})
        tenant = cls(pod, others, is_reservation(pod, requests))
        try:
            tenant.own_asks = read_asks(pod, requests)
            held = {IMPLICIT_RESOURCES.get(each, each) for each in dra.resources_held_by_claim(pod)}
            tenant.asks_to_book = tuple(ask for ask in tenant.own_asks if ask.way not in held)
            tenant._read_claims(dra, notes)
        except NotUnderstoodError as error:
            tenant.trouble = str(error)
        # Plugins and exporters see every GPU in this way too, but run nothing on them.
        if not (tenant.asks or tenant.is_daemon):
            tenant.attached = attached_devices(pod)
        return tenant

    @property
    def name(self) -> str:
        return self.pod.metadata.full_name

    @property
    def node(self) -> str:
        return self.pod.spec.node_name

    @property
    def asks(self) -> tuple[Ask, ...]:
        return (*self.own_asks, *(ask for asks in self.claims.values() for ask in asks))

    @property
    def is_daemon(self) -> bool:
        """A DaemonSet's, or a static pod."""
        owners = self.pod.metadata.owner_references
        return any(each.kind in ("DaemonSet", "Node") for each in owners)

    @property
    def is_terminating(self) -> bool:
        return self.pod.metadata.deletion_timestamp is not None

    @property
    def is_in_mix(self) -> bool:
        """Whether it stands for the work that may come."""
        is_apart = self.is_daemon or self.is_reservation or self.is_terminating or self.trouble
        return bool(self.asks) and not is_apart

    def _read_claims(self, dra: Dra, notes: Notes) -> None:
        try:
            claims = dra.claims_of(self.pod)
        except NotUnderstoodError:
            if not self.own_asks:
                raise
            text = "a pod that asks for GPUs by resource has its claims for other devices"
            notes.add("assumed", text, self.name)
            return
        for claim in claims:
            if asks := dra.asks(claim):
                self.claims[claim.metadata.full_name] = asks
                self.claimed_node = self.claimed_node or dra.node_of(claim)
            if has_unread_selectors(claim):
                text = "any GPU of its class suits a claim, as its CEL selectors are not evaluated"
                notes.add("assumed", text, self.name)
