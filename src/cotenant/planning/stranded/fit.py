"""Of each node's idle GPUs, how much one pod could not use, and why.

Where a pod may go: its node selector, required node affinity and tolerations.

Why each pod that waits for GPUs fits on no node.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.stranded.cluster_state import Host
from cotenant.planning.stranded.devices import Ask, Device, placed
from cotenant.planning.stranded.objects import Node, PodSpec, Requirement, Taint, Term, Toleration
from cotenant.planning.stranded.offers import PRODUCT_LABELS
from cotenant.planning.stranded.pods import Tenant
from cotenant.planning.sweep import Row

_TYPE_LABELS = {
    *PRODUCT_LABELS,
    *(f"nvidia.com/gpu.{name}" for name in ("family", "memory", "compute.major", "compute.minor")),
    "karpenter.k8s.aws/instance-gpu-memory",
    "eks.amazonaws.com/instance-gpu-memory",
}
_ANY_NODE = (Term(),)


class NodeRules(NamedTuple):
    selector: tuple[Requirement, ...]
    # One of them must hold.
    terms: tuple[Term, ...]
    tolerations: tuple[Toleration, ...]

    @classmethod
    def of(cls, spec: PodSpec) -> Self:
        selector = (
            Requirement(key, "In", (value,)) for key, value in sorted(spec.node_selector.items())
        )
        affinity = spec.affinity.node_affinity if spec.affinity else None
        required = (
            affinity.required_during_scheduling_ignored_during_execution if affinity else None
        )
        # An empty term matches no node.
        terms = (
            tuple(each for each in required.node_selector_terms if each != Term())
            if required
            else _ANY_NODE
        )
        return cls(tuple(selector), terms, spec.tolerations)

    def allow_gpu_type(self, node: Node) -> bool:
        return self._hold(node, _TYPE_LABELS.__contains__)

    def allow(self, node: Node) -> bool:
        barring = (each for each in node.spec.taints if each.effect != "PreferNoSchedule")
        return self._hold(node, lambda _: True) and all(map(self._tolerate, barring))

    def _hold(self, node: Node, counts: Callable[[str], bool]) -> bool:
        labels, fields = node.metadata.labels, {"metadata.name": node.metadata.name}

        def all_hold(requirements: tuple[Requirement, ...], values: Mapping[str, str]) -> bool:
            return all(_holds(each, values) for each in requirements if counts(each.key))

        return all_hold(self.selector, labels) and any(
            all_hold(term.match_expressions, labels) and all_hold(term.match_fields, fields)
            for term in self.terms
        )

    def _tolerate(self, taint: Taint) -> bool:
        return any(
            each.key in ("", taint.key)
            and each.effect in ("", taint.effect)
            and (each.operator == "Exists" or each.value == taint.value)
            for each in self.tolerations
        )


def _holds(requirement: Requirement, values: Mapping[str, str]) -> bool:
    value = values.get(requirement.key)
    match requirement.operator, requirement.values:
        case "In", listed:
            return value in listed
        case "NotIn", listed:
            return value not in listed
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case "Gt" | "Lt" as operator, (bound,) if value and _is_whole(value) and _is_whole(bound):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False


def _is_whole(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", text))


# In the order in which they are tried. Those that the simulator has too are named as there.
CAUSES = {
    "node_unavailable": "the node is cordoned or not ready",
    "not_offered": "no plugin offers it: unhealthy, or in no MIG instance",
    "gpu_type": "pods ask for other models of GPU",
    "node_rules": "taints, node selectors or affinity keep pods away",
    "other_mode": "pods ask under another mode or MIG profile",
    "tenant_limit": "the GPU may hold no more pods",
    "cpu_short": "the node lacks the CPU",
    "memory_short": "the node lacks the memory",
    "other_short": "the node lacks pod slots, or another resource",
    "too_few_gpus": "the node has room on fewer GPUs than a pod needs",
    "slivers": "what is left of the GPU is less than a pod's share",
}
(
    _UNAVAILABLE,
    _NOT_OFFERED,
    _GPU_TYPE,
    _NODE_RULES,
    _OTHER_MODE,
    _TENANT_LIMIT,
    _CPU_SHORT,
    _MEMORY_SHORT,
    _OTHER_SHORT,
    _TOO_FEW_GPUS,
    _SLIVERS,
    USABLE,
) = range(len(CAUSES) + 1)
# A pod that gets as far as this cause may use the device, if only there is room.
FIRST_LACK = _TENANT_LIMIT
Codes = NDArray[np.int64]
Floats = NDArray[np.float64]


class Shape(NamedTuple):
    """All of a pod that decides where it fits."""

    asks: tuple[Ask, ...]
    rules: NodeRules
    requests: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, tenant: Tenant) -> Self:
        requests = tuple(sorted(tenant.requests.items()))
        return cls(tenant.asks, NodeRules.of(tenant.pod.spec), requests)


class Fit:
    """Over all the devices that are on offer, in one row: node by node."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        offers = [tuple(host.on_offer) for host in hosts]
        # Most nodes are like some other.
        kinds = {offer: number for number, offer in enumerate(dict.fromkeys(offers))}
        self._kinds, self._kind_of = list(kinds), [kinds[offer] for offer in offers]
        self.host_of = np.repeat(np.arange(len(hosts)), [len(offer) for offer in offers])
        # Each node once for each of its models of GPU, with its place among the nodes.
        self.parts = [(index, part) for index, host in enumerate(hosts) for part in host.by_model()]
        places = {
            (index, part.model): at for at, (index, part) in reversed([*enumerate(self.parts)])
        }
        self._part_of = np.array(
            [
                places[i, hosts[i].model_of(each)]
                for i, offer in enumerate(offers)
                for each in offer
            ],
            dtype=np.int64,
        )
        self.left = np.array([each.left for offer in offers for each in offer], dtype=np.float64)
        self._by_rules = lru_cache(maxsize=None)(self._judge_rules)
        self._by_asks = lru_cache(maxsize=256)(self._judge_asks)
        self._free = lru_cache(maxsize=None)(self._free_of)

    def lost(self, pods: Floats) -> Floats:
        """GPUs by part and cause, given how many pods each device is lost to for each cause."""
        lost = np.zeros((len(self.parts), USABLE))
        with np.errstate(invalid="ignore"):  # Without pods it is not known.
            shares = pods[:, :USABLE] / pods.sum(axis=1, keepdims=True)
            np.add.at(lost, self._part_of, shares * self.left[:, None])
        offered = np.bincount(self._part_of, self.left, len(self.parts))
        for index, (_, host) in enumerate(self.parts):
            lost[index, _UNAVAILABLE] = 0
            lost[index, _NOT_OFFERED] = max(host.idle - offered[index], 0)
            if not host.takes_pods:
                lost[index] = 0
                lost[index, _UNAVAILABLE] = host.idle
        return lost

    def of_devices(self, shape: Shape) -> Codes:
        """For each device, the first cause that applies, or USABLE."""
        return np.minimum(self.of_nodes(shape)[self.host_of], self._by_asks(shape.asks))

    def of_nodes(self, shape: Shape) -> Codes:
        """As far as the node is concerned, whatever its GPUs."""
        codes = self._by_rules(shape.rules)
        for name, amount in shape.requests:
            cause = {"cpu": _CPU_SHORT, "memory": _MEMORY_SHORT}.get(name, _OTHER_SHORT)
            codes = np.where(self._free(name) < amount, np.minimum(codes, cause), codes)
        return codes

    def _free_of(self, name: str) -> Floats:
        # A node that names no number of pods, as one written by hand, has no limit on them.
        return np.array(
            [
                host.free[name]
                if name != "pods" or name in host.node.status.allocatable
                else np.inf
                for host in self._hosts
            ],
            dtype=np.float64,
        )

    def _judge_rules(self, rules: NodeRules) -> Codes:
        return np.array([_against_rules(host, rules) for host in self._hosts], dtype=np.int64)

    def _judge_asks(self, asks: tuple[Ask, ...]) -> Codes:
        judged = [against_devices(devices, asks) for devices in self._kinds]
        return np.array([code for kind in self._kind_of for code in judged[kind]], dtype=np.int64)


def _against_rules(host: Host, rules: NodeRules) -> int:
    if not host.takes_pods:
        return _UNAVAILABLE
    if rules.allow(host.node):
        return USABLE
    return _NODE_RULES if rules.allow_gpu_type(host.node) else _GPU_TYPE


def against_devices(devices: Sequence[Device], asks: Sequence[Ask]) -> list[int]:
    """Of one node's devices."""
    codes = [max(_against_device(each, ask) for ask in asks) for each in devices]
    usable = codes.count(USABLE)
    if not usable:
        return codes
    fits = usable >= asks[0].devices if len(asks) == 1 else placed(devices, asks) is not None
    return codes if fits else [min(code, _TOO_FEW_GPUS) for code in codes]


def _against_device(device: Device, ask: Ask) -> int:
    if not device.serves(ask):
        return _OTHER_MODE
    if not ask.choice.allows(device):
        return _NODE_RULES if ask.choice.allows_product(device.product) else _GPU_TYPE
    if device.tenants >= device.most_tenants:
        return _TENANT_LIMIT
    return USABLE if device.has_room(ask) else _SLIVERS


PENDING_COLUMNS = ("pod", "asks", "cause", "why", "scheduler_says")
_NAMES = (*CAUSES, "fits")
# From the furthest that a node can be from taking the pod, to the nearest.
_NEARNESS = (*_NAMES[:5], "gpus_taken", *_NAMES[5:-1], "not_understood", "fits")


def pending_rows(tenants: Sequence[Tenant], hosts: Sequence[Host], fit: Fit) -> Iterator[Row]:
    """Each is judged as if it were the only one."""
    ways = [{way for device in host.devices for way in device.ways} for host in hosts]

    @cache
    def explain(shape: Shape, claimed_node: str) -> tuple[str, str]:
        causes = _by_node(shape, hosts, ways, fit)
        if claimed_node:
            # Its claim holds the GPUs already, so only that node counts, and not its GPUs.
            names = (_NAMES[code] for code in fit.of_nodes(shape))
            pairs = zip(hosts, names, strict=True)
            causes = {host.name: name for host, name in pairs if host.name == claimed_node}
        return _in_words(causes)

    for tenant in tenants:
        if tenant.node or tenant.is_terminating or not (tenant.asks or tenant.trouble):
            continue
        if tenant.trouble:
            cause, why = "not_understood", tenant.trouble
        elif gates := tenant.pod.spec.scheduling_gates:
            cause, why = "gated", f"held back by {', '.join(each.name for each in gates)}"
        else:
            cause, why = explain(Shape.of(tenant), tenant.claimed_node)
        said = next((each.message for each in tenant.pod.status.conditions), "")
        asks = ", ".join(map(str, tenant.asks))
        values = (tenant.name, asks or None, cause, why, said or None)
        yield dict(zip(PENDING_COLUMNS, values, strict=True))


def _by_node(
    shape: Shape, hosts: Sequence[Host], ways: Sequence[set[str]], fit: Fit
) -> dict[str, str]:
    nearest = np.full(len(hosts), -1)
    np.maximum.at(nearest, fit.host_of, fit.of_devices(shape))
    other_mode, asked = _NAMES.index("other_mode"), {ask.way for ask in shape.asks}
    causes = {}
    for host, offered, by_node, by_device in zip(
        hosts, ways, fit.of_nodes(shape).tolist(), nearest.tolist(), strict=True
    ):
        if by_node < other_mode:
            causes[host.name] = _NAMES[by_node]
        elif host.is_in_doubt or (by_device != USABLE and host.unknown):
            causes[host.name] = "not_understood"
        elif not asked <= offered:
            causes[host.name] = "other_mode" if offered else "not_offered"
        else:
            causes[host.name] = "gpus_taken" if by_device in (-1, other_mode) else _NAMES[by_device]
    return causes


def _in_words(causes: dict[str, str]) -> tuple[str, str]:
    if not causes:
        return "not_offered", "no node has GPUs"
    counts = Counter(causes.values())
    ranked = sorted(counts, key=_NEARNESS.index, reverse=True)
    if ranked[0] == "fits":
        node = next(name for name, cause in causes.items() if cause == "fits")
        return "fits", f"{node} has room: look to queues, quotas, gangs, volumes or pod affinity"
    return ranked[0], ", ".join(f"{cause} on {counts[cause]}" for cause in ranked)
