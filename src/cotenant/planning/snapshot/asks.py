"""Reads a pod's way of asking for GPUs."""

import math
import re
from collections.abc import Iterator, Mapping

from cotenant.planning.snapshot.devices import (
    GPU,
    GPUSHARE,
    KAI,
    Ask,
    Choice,
    NotUnderstoodError,
    is_gpu_resource,
)
from cotenant.planning.snapshot.dra import IMPLICIT_RESOURCES
from cotenant.planning.snapshot.objects import GPU_GROUP_LABEL, Pod
from cotenant.planning.snapshot.offers import (
    GPUSHARE_COUNT,
    GPUSHARE_MEMORY,
    PLUGIN_RESOURCE,
    is_understood,
)
from cotenant.planning.snapshot.quantities import (
    MIB,
    ONE,
    Amounts,
    container_requests,
    lasting_containers,
    thousandths,
)
from cotenant.planning.snapshot.vgpu import HAMI_STACK, VOLCANO_STACK, Stack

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
