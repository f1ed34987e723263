"""Convert a real cluster into the simulator's nodes and pods, so that its pods are placed anew."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.config.devices import ROUNDING
from cotenant.config.quantities import MIB, Amounts
from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.model import MAX_GPUS_PER_NODE, Nodes, Pods
from cotenant.planning.stranded.analysis import NodeRules, require_gpus
from cotenant.planning.stranded.cluster_state import Host, Snapshot
from cotenant.planning.stranded.devices import GpuFilter, GpuRequest, abbreviate_names, whole_gpus
from cotenant.planning.stranded.files import is_snapshot, read_objects
from cotenant.planning.stranded.objects import Node, Pod
from cotenant.planning.stranded.pods import Tenant
from cotenant.planning.stranded.vgpu import VGPU_SCHEDULERS, recorded_shares

_LARGEST = 10**9


def current_cluster_files(nodes: InputFile, pods: Sequence[InputFile]) -> list[InputFile]:
    """Return the input files that together hold the cluster's nodes and its current pods.

    The list is empty if the inputs do not describe a real cluster with its pods.
    """
    if not is_snapshot(nodes):
        return []
    if _has_kind(nodes, Pod):
        return [nodes]
    for file in filter(is_snapshot, pods):
        if not _has_kind(file, Node):
            return [nodes, file]
    return []


def snapshot_of_nodes(nodes: InputFile, pods: Sequence[InputFile]) -> Snapshot:
    """Read the real cluster in the file `nodes`, with its current pods if any input has them."""
    objects = read_objects(current_cluster_files(nodes, pods) or [nodes])
    snapshot = Snapshot.of(objects, nodes.name, needs_pods=False)
    require_gpus(snapshot, nodes.name)
    return snapshot


def snapshot_of_pods(nodes: InputFile, pods: InputFile) -> Snapshot:
    """Read the cluster's pods in the file `pods`, with the nodes of `nodes` if it lists none.

    A request for a share of a GPU can be interpreted only against the nodes that it was made for.
    """
    objects = read_objects([pods])
    if is_snapshot(nodes) and not any(isinstance(item, Node) for item in objects):
        objects += [item for item in read_objects([nodes]) if not isinstance(item, Pod)]
    return Snapshot.of(objects, pods.name)


def simulated_nodes(snapshot: Snapshot, source: str) -> Nodes:
    """Convert a real cluster's schedulable GPU nodes into empty nodes for the simulator.

    Pods that are not placed anew, such as DaemonSets and pods without GPUs, keep their CPU and
    memory. A simulated node has one model of GPU, so a node with several is divided among them.
    """
    whole = {host.name: host for host in snapshot.hosts if host.takes_pods}
    hosts = [part for host in whole.values() for part in host.by_model() if _working_gpus(part)]
    if not hosts:
        raise InputError(f"{source}: no node is ready and offers GPUs, so nothing can be placed")
    if large := next((host for host in hosts if host.gpus > MAX_GPUS_PER_NODE), None):
        raise InputError(f"{source}: {large.name} is past the limit of {MAX_GPUS_PER_NODE} GPUs")

    def room(name: str, unit: int) -> list[int]:
        freed = (sum(t.requests[name] for t in host.tenants if t.is_in_mix) for host in hosts)
        rooms = (host.free[name] + more for host, more in zip(hosts, freed, strict=True))
        return [
            min(max(amount, 0) * host.gpus // whole[host.name].gpus // unit, _LARGEST)
            for host, amount in zip(hosts, rooms, strict=True)
        ]

    return Nodes(
        [host.name if host is whole[host.name] else f"{host.name}/{host.model}" for host in hosts],
        np.array(room("cpu", 1), dtype=np.int64),
        np.array(room("memory", MIB), dtype=np.int64),
        np.array([_working_gpus(host) for host in hosts], dtype=np.int64),
        [host.model for host in hosts],
    )


def simulated_pods(snapshot: Snapshot, nodes: Nodes, source: str) -> tuple[Pods, list[str]]:
    """Return the cluster's GPU pods for the simulator, and notes that name those left out."""
    parts = [part for host in snapshot.hosts for part in host.by_model()]
    share_of, spec_of = _share_reader(snapshot), _spec_reader(parts)

    @cache
    def fits(cpu: int, memory: int, gpus: int, spec: str) -> bool:
        has_room = (nodes.cpu_milli >= cpu) & (nodes.memory_mib >= memory) & (nodes.gpus >= gpus)
        return bool(np.any(has_room & (not spec or np.isin(nodes.models, spec.split("|")))))

    rows, unfit = [], []
    for tenant in snapshot.mix:
        share, spec = share_of(tenant), spec_of(NodeRules.of(tenant.pod.spec), tenant.gpu_requests)
        cpu, memory = _cpu_and_memory(tenant.requests)
        if share and spec is not None and fits(cpu, memory, share[0], spec):
            rows.append((tenant.name, cpu, memory, *share, spec))
        else:
            unfit.append(tenant.name)
    if not rows:
        raise InputError(
            f"{source}: no pod asks for GPUs that the nodes have, so none can be placed. "
            "`plan stranded` shows the cluster as it stands"
        )
    left_out = {
        "no node could take, even if empty": unfit,
        "ask for GPUs in a way that is not understood": [
            tenant.name for tenant in snapshot.tenants if tenant.problem or tenant.attached
        ],
    }
    notes = [
        f"{source}: the simulation leaves out pods that {why} ({abbreviate_names(names)})"
        for why, names in left_out.items()
        if names
    ]
    total, used = sum(host.gpus for host in snapshot.hosts), int(nodes.gpus.sum())
    if used != total:
        notes.append(f"{source}: the simulated nodes have {used} GPUs; the cluster has {total}")
    if mixed := [host.name for host in snapshot.hosts if host.by_model()[1:]]:
        notes.append(
            f"{source}: a node with several models of GPU is simulated as one node for each, "
            f"with its share of the CPUs and memory ({abbreviate_names(mixed)})"
        )
    names, *numbers, specs = zip(*rows, strict=True)
    cpu_milli, memory_mib, gpus, gpu_milli = np.array(numbers, dtype=np.int64)
    return Pods(list(names), cpu_milli, memory_mib, gpus, gpu_milli, list(specs)), notes


def _has_kind(file: InputFile, kind: type) -> bool:
    return any(isinstance(item, kind) for item in read_objects([file]))


def _working_gpus(host: Host) -> int:
    """Return how many of a node's GPUs are healthy, or 0 if it offers no healthy device."""
    unhealthy = sum(device.size for device in host.devices if not device.is_healthy)
    is_offered = any(device.is_healthy for device in host.devices)
    return host.gpus - math.floor(unhealthy + ROUNDING) if is_offered else 0


def _cpu_and_memory(requests: Amounts) -> tuple[int, int]:
    """Return a pod's CPU request in thousandths of a core, and its memory request in MiB."""
    # Memory rounds down, as a node's does, so that pods which fit together still do.
    return min(requests["cpu"], _LARGEST + 1), min(requests["memory"] // MIB, _LARGEST + 1)


def _share_reader(snapshot: Snapshot) -> Callable[[Tenant], tuple[int, int] | None]:
    """Return a function that gives a pod's GPU count and its thousandths of each GPU.

    That function returns None for a pod that no device can serve.
    """
    hosts = {host.name: host for host in snapshot.hosts}
    mixed = {
        host.name for host in snapshot.hosts if host.by_model()[1:] and not host.is_usage_unknown
    }
    sharers = Counter(name for tenant in snapshot.mix for name in tenant.claims)

    @cache
    def part_of(request: GpuRequest, node: str, rules: NodeRules) -> tuple[float, int] | None:
        """Return a request's size in GPUs, and the number of physical GPUs that it spans.

        It is measured on the pod's own node, or else on the first node that could take the pod.
        """
        candidates = (
            [hosts[node]] if node in hosts else [h for h in hosts.values() if rules.allow(h.node)]
        )
        for device in (device for host in candidates for device in host.devices):
            is_served = device.serves(request._replace(compute_mode=""))
            if is_served and request.gpu_filter.allows(device):
                part = max(device.fractions_for(request))
                if part <= 1 + ROUNDING:
                    spanned = request.devices * (device.size == 1)
                    return request.devices * part * device.size, spanned
        return None

    def share_of(tenant: Tenant) -> tuple[int, int] | None:
        gpu_requests = [(request, 1) for request in tenant.direct_requests]
        gpu_requests += [
            (request, sharers[name]) for name, asked in tenant.claims.items() for request in asked
        ]
        total, gpus, rules = 0.0, 1, NodeRules.of(tenant.pod.spec)
        # On a node with mixed GPUs, a share in MiB is a different fraction of each model.
        is_mixed = tenant.node in mixed
        ids = (
            [
                gpu
                for scheduler in VGPU_SCHEDULERS
                for gpu, _ in recorded_shares(tenant.pod, scheduler)
            ]
            if is_mixed
            else []
        )
        for request, claim_sharers in gpu_requests:
            held = request._replace(gpu_filter=GpuFilter(ids=tuple(ids))) if ids else request
            if (found := part_of(held, tenant.node, rules)) is None:
                return None
            total, gpus = total + found[0] / claim_sharers, max(gpus, found[1])
        gpus = max(gpus, whole_gpus(total))
        # Round down, so that three thirds fit on one GPU.
        return gpus, max(math.floor(WHOLE * total / gpus + WHOLE * ROUNDING), 1)

    return share_of


def _spec_reader(
    hosts: Sequence[Host],
) -> Callable[[NodeRules, tuple[GpuRequest, ...]], str | None]:
    """Return a function that gives the GPU models that a pod accepts, joined by `|`.

    That function returns an empty string if the pod accepts any model, and None if it accepts none.
    """
    models = {host.model for host in hosts}

    @cache
    def spec_of(rules: NodeRules, gpu_requests: tuple[GpuRequest, ...]) -> str | None:
        accepted = {
            host.model
            for host in hosts
            if rules.allow_gpu_type(host.node)
            and all(request.gpu_filter.allows_product(_product(host)) for request in gpu_requests)
        }
        if accepted == models:
            return ""
        return "|".join(sorted(accepted - {""})) or ("" if accepted else None)

    return spec_of


def _product(host: Host) -> str:
    return next((device.product for device in host.devices if device.product), host.model)
