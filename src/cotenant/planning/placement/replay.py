"""A cluster as the placement simulator's nodes and pods, to place its own pods afresh."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.config.devices import ROUNDING
from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.model import MAX_GPUS_PER_NODE, Nodes, Pods
from cotenant.planning.stranded.analysis import require_gpus
from cotenant.planning.stranded.cluster_state import Host, Snapshot
from cotenant.planning.stranded.devices import Ask, Choice, some_of, whole_gpus
from cotenant.planning.stranded.files import is_snapshot, read_objects
from cotenant.planning.stranded.fit import NodeRules
from cotenant.planning.stranded.objects import MIB, Amounts, Node, Pod
from cotenant.planning.stranded.pods import Tenant
from cotenant.planning.stranded.vgpu import STACKS, recorded

_LARGEST = 10**9


def as_it_stands(nodes: InputFile, pods: Sequence[InputFile]) -> list[InputFile]:
    """The files, if any, that have these nodes with the pods that are on them now."""
    if not is_snapshot(nodes):
        return []
    if _has(nodes, Pod):
        return [nodes]
    for file in filter(is_snapshot, pods):
        if not _has(file, Node):
            return [nodes, file]
    return []


def snapshot_of_nodes(nodes: InputFile, pods: Sequence[InputFile]) -> Snapshot:
    objects = read_objects(as_it_stands(nodes, pods) or [nodes])
    snapshot = Snapshot.of(objects, nodes.name, needs_pods=False)
    require_gpus(snapshot, nodes.name)
    return snapshot


def snapshot_of_pods(nodes: InputFile, pods: InputFile) -> Snapshot:
    """A share can be read only against the nodes that it was asked of."""
    objects = read_objects([pods])
    if is_snapshot(nodes) and not any(isinstance(each, Node) for each in objects):
        objects += [each for each in read_objects([nodes]) if not isinstance(each, Pod)]
    return Snapshot.of(objects, pods.name)


def simulated_nodes(snapshot: Snapshot, source: str) -> Nodes:
    """Return the schedulable nodes, less the CPU and memory of the pods that stay on them.

    A simulated node has one model of GPU, so a node with several is divided among them.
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
            min(max(each, 0) * host.gpus // whole[host.name].gpus // unit, _LARGEST)
            for host, each in zip(hosts, rooms, strict=True)
        ]

    return Nodes(
        [host.name if host is whole[host.name] else f"{host.name}/{host.model}" for host in hosts],
        np.array(room("cpu", 1), dtype=np.int64),
        np.array(room("memory", MIB), dtype=np.int64),
        np.array([_working_gpus(host) for host in hosts], dtype=np.int64),
        [host.model for host in hosts],
    )


def simulated_pods(snapshot: Snapshot, nodes: Nodes, source: str) -> tuple[Pods, list[str]]:
    """Its GPU pods, and sentences that name those which are left out."""
    parts = [part for host in snapshot.hosts for part in host.by_model()]
    share_of, spec_of = _share_reader(snapshot), _spec_reader(parts)

    @cache
    def fits(cpu: int, memory: int, gpus: int, spec: str) -> bool:
        has_room = (nodes.cpu_milli >= cpu) & (nodes.memory_mib >= memory) & (nodes.gpus >= gpus)
        return bool(np.any(has_room & (not spec or np.isin(nodes.models, spec.split("|")))))

    rows, unfit = [], []
    for tenant in snapshot.mix:
        share, spec = share_of(tenant), spec_of(NodeRules.of(tenant.pod.spec), tenant.asks)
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
            each.name for each in snapshot.tenants if each.trouble or each.attached
        ],
    }
    notes = [
        f"{source}: the simulation leaves out pods that {why} ({some_of(names)})"
        for why, names in left_out.items()
        if names
    ]
    total, used = sum(host.gpus for host in snapshot.hosts), int(nodes.gpus.sum())
    if used != total:
        notes.append(f"{source}: the simulated nodes have {used} GPUs; the cluster has {total}")
    if mixed := [host.name for host in snapshot.hosts if host.by_model()[1:]]:
        notes.append(
            f"{source}: a node with several models of GPU is simulated as one node for each, "
            f"with its share of the CPUs and memory ({some_of(mixed)})"
        )
    names, *numbers, specs = zip(*rows, strict=True)
    cpu_milli, memory_mib, gpus, gpu_milli = np.array(numbers, dtype=np.int64)
    return Pods(list(names), cpu_milli, memory_mib, gpus, gpu_milli, list(specs)), notes


def _has(file: InputFile, kind: type) -> bool:
    return any(isinstance(each, kind) for each in read_objects([file]))


def _working_gpus(host: Host) -> int:
    unhealthy = sum(each.size for each in host.devices if not each.is_healthy)
    is_offered = any(each.is_healthy for each in host.devices)
    return host.gpus - math.floor(unhealthy + ROUNDING) if is_offered else 0


def _cpu_and_memory(requests: Amounts) -> tuple[int, int]:
    # Memory rounds down, as a node's does, so that pods which fit together still do.
    return min(requests["cpu"], _LARGEST + 1), min(requests["memory"] // MIB, _LARGEST + 1)


def _share_reader(snapshot: Snapshot) -> Callable[[Tenant], tuple[int, int] | None]:
    """How many GPUs a pod takes, and how many thousandths of each."""
    hosts = {host.name: host for host in snapshot.hosts}
    mixed = {host.name for host in snapshot.hosts if host.by_model()[1:] and not host.is_in_doubt}
    sharers = Counter(name for tenant in snapshot.mix for name in tenant.claims)

    @cache
    def part_of(ask: Ask, node: str, rules: NodeRules) -> tuple[float, int] | None:
        """On its own node, or else on the first that could take it. With the GPUs that it spans."""
        near = (
            [hosts[node]] if node in hosts else [h for h in hosts.values() if rules.allow(h.node)]
        )
        for device in (each for host in near for each in host.devices):
            if device.serves(ask._replace(compute_mode="")) and ask.choice.allows(device):
                part = max(device.parts_for(ask))
                if part <= 1 + ROUNDING:
                    return ask.devices * part * device.size, ask.devices * (device.size == 1)
        return None

    def share_of(tenant: Tenant) -> tuple[int, int] | None:
        asks = [(ask, 1) for ask in tenant.own_asks]
        asks += [(ask, sharers[name]) for name, asked in tenant.claims.items() for ask in asked]
        total, gpus, rules = 0.0, 1, NodeRules.of(tenant.pod.spec)
        # A share in MiB is another part of each of a node's unlike GPUs.
        is_mixed = tenant.node in mixed
        ids = (
            [gpu for stack in STACKS for gpu, _ in recorded(tenant.pod, stack)] if is_mixed else []
        )
        for ask, among in asks:
            held = ask._replace(choice=Choice(ids=tuple(ids))) if ids else ask
            if (found := part_of(held, tenant.node, rules)) is None:
                return None
            total, gpus = total + found[0] / among, max(gpus, found[1])
        gpus = max(gpus, whole_gpus(total))
        # Down, so that three thirds are one GPU.
        return gpus, max(math.floor(WHOLE * total / gpus + WHOLE * ROUNDING), 1)

    return share_of


def _spec_reader(hosts: Sequence[Host]) -> Callable[[NodeRules, tuple[Ask, ...]], str | None]:
    """The models that a pod accepts. Empty for any, and None for none."""
    models = {host.model for host in hosts}

    @cache
    def spec_of(rules: NodeRules, asks: tuple[Ask, ...]) -> str | None:
        accepted = {
            host.model
            for host in hosts
            if rules.allow_gpu_type(host.node)
            and all(ask.choice.allows_product(_product(host)) for ask in asks)
        }
        if accepted == models:
            return ""
        return "|".join(sorted(accepted - {""})) or ("" if accepted else None)

    return spec_of


def _product(host: Host) -> str:
    return next((each.product for each in host.devices if each.product), host.model)
