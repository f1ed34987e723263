"""Nodes, pods and what is free. 1000 is one core or one GPU.

Shuffles a pod list, and grows or thins it to 130% of the cluster's GPUs.

The classes of pod by which fragmentation is judged.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.behaviour import WHOLE

MAX_NODES = 100_000
MAX_PODS = 1_000_000
MAX_GPUS_PER_NODE = 64

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Nodes:
    names: Sequence[str]
    cpu_milli: Ints
    memory_mib: Ints
    # May be 0.
    gpus: Ints
    # Of the GPUs. Empty if there are none, or it is not known.
    models: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def capacity_milli(self) -> int:
        return int(self.gpus.sum()) * WHOLE

    def numbered_models(self) -> tuple[list[str], Ints]:
        """Each model once, and each node's place among them."""
        places = {model: place for place, model in enumerate(dict.fromkeys(self.models))}
        return list(places), np.array([places[model] for model in self.models], dtype=np.int64)


@dataclass(frozen=True)
class Pods:
    names: Sequence[str]
    cpu_milli: Ints
    memory_mib: Ints
    # A pod needs `gpu_milli` on each of `gpus` GPUs of one node. Both are 0, or neither is.
    gpus: Ints
    gpu_milli: Ints
    # The models that it accepts, joined by `|`. Empty accepts any.
    gpu_specs: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def demand_milli(self) -> Ints:
        return self.gpus * self.gpu_milli

    def take(self, rows: Ints) -> Self:
        return type(self)(
            [self.names[row] for row in rows],
            self.cpu_milli[rows],
            self.memory_mib[rows],
            self.gpus[rows],
            self.gpu_milli[rows],
            [self.gpu_specs[row] for row in rows],
        )


class ClusterState(NamedTuple):
    """By node. The last two are by node and GPU, and 0 past a node's own GPUs."""

    free_cpu_milli: Ints
    free_memory_mib: Ints
    free_gpu_milli: Ints
    tenants: Ints

    @classmethod
    def empty(cls, nodes: Nodes) -> Self:
        exists = np.arange(max(int(nodes.gpus.max()), 1)) < nodes.gpus[:, None]
        free = np.where(exists, WHOLE, 0).astype(np.int64)
        return cls(nodes.cpu_milli.copy(), nodes.memory_mib.copy(), free, np.zeros_like(free))


def accepted_models(gpu_specs: Sequence[str], models: Sequence[str]) -> Flags:
    """By spec and model."""
    rows = {}
    for spec in set(gpu_specs):
        listed = {name.strip() for name in spec.split("|")} - {""}
        rows[spec] = np.array([not listed or model in listed for model in models], dtype=np.bool_)
    return np.array([rows[spec] for spec in gpu_specs], np.bool_).reshape(-1, len(models))


TARGET_PCT = 130


def draw_arrivals(pods: Pods, capacity_milli: int, generator: np.random.Generator) -> Ints:
    """Rows of `pods`, of which one at least wants a GPU."""
    target, demand = capacity_milli * TARGET_PCT // 100, pods.demand_milli
    rows = generator.permutation(len(pods))
    total = int(demand.sum())
    if total >= target:
        # The order is random already, so cutting its end deletes uniformly chosen pods.
        return rows[: np.searchsorted(demand[rows].cumsum(), target, side="right")]
    parts = [rows]
    while True:
        drawn = generator.integers(len(pods), size=int((target - total) / demand.mean()) + 100)
        before = total + demand[drawn].cumsum() - demand[drawn]
        # As published, a pod of several GPUs is judged by the share of one.
        too_many = np.flatnonzero(before + pods.gpu_milli[drawn] > target)
        if len(too_many):
            return np.concatenate([*parts, drawn[: too_many[0]]])
        parts.append(drawn)
        total = min(total + int(demand[drawn].sum()), target + 1)


def expected_arrivals(pods: Pods, capacity_milli: int) -> float:
    return capacity_milli * TARGET_PCT / 100 / float(pods.demand_milli.mean())


COVERED_PCT = 95


class TypicalPods(NamedTuple):
    """By class, commonest first. A class weighs its share of `counts`."""

    cpu_milli: Ints
    gpu_milli: Ints
    gpus: Ints
    gpu_specs: list[str]
    counts: Ints


def typical_pods(pods: Pods, covered_pct: int = COVERED_PCT) -> TypicalPods:
    """The fewest classes that cover so many of the pods, of which there must be one."""
    columns = (pods.cpu_milli.tolist(), pods.gpu_milli.tolist(), pods.gpus.tolist())
    classes = Counter(zip(*columns, pods.gpu_specs, strict=True))
    ranked = sorted(((count, key) for key, count in classes.items()), reverse=True)
    counts = np.array([count for count, _ in ranked], dtype=np.int64)
    kept = int(np.searchsorted(100 * counts.cumsum(), covered_pct * len(pods))) + 1
    *numbers, specs = zip(*(key for _, key in ranked[:kept]), strict=True)
    cpu_milli, gpu_milli, gpus = np.array(numbers, dtype=np.int64)
    return TypicalPods(cpu_milli, gpu_milli, gpus, list(specs), counts[:kept])
