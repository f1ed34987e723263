"""Of each node's idle GPUs, how much one pod could not use, and why."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.snapshot.devices import Ask, Device, placed
from cotenant.planning.snapshot.hosts import Host
from cotenant.planning.snapshot.node_rules import NodeRules
from cotenant.planning.snapshot.tenants import Tenant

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
