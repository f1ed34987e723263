"""The nodes and pods of a placement simulation, the order of arrival, and the commonest pods.

Amounts named `_milli` are thousandths of a core or of a GPU.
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

TARGET_PCT = 130

_COVERED_PCT = 95


@dataclass(frozen=True)
class Nodes:
    """A cluster's nodes, as one array or list for each attribute."""

    names: Sequence[str]
    cpu_milli: Ints
    memory_mib: Ints
    # A node may have no GPUs.
    gpus: Ints
    # Each node's GPU model. It is empty if the node has no GPUs or the model is unknown.
    models: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def capacity_milli(self) -> int:
        """The cluster's total GPU capacity, in thousandths of a GPU."""
        return int(self.gpus.sum()) * WHOLE

    def numbered_models(self) -> tuple[list[str], Ints]:
        """Return the distinct GPU models, and each node's index into them."""
        indexes = {model: index for index, model in enumerate(dict.fromkeys(self.models))}
        return list(indexes), np.array([indexes[model] for model in self.models], dtype=np.int64)


@dataclass(frozen=True)
class Pods:
    """A list of pods, as one array or list for each attribute."""

    names: Sequence[str]
    cpu_milli: Ints
    memory_mib: Ints
    # A pod needs `gpu_milli` on each of `gpus` GPUs of one node. Both are 0, or neither is.
    gpus: Ints
    gpu_milli: Ints
    # The GPU models that each pod accepts, joined by `|`. An empty spec accepts any.
    gpu_specs: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def demand_milli(self) -> Ints:
        """Return each pod's total GPU request, in thousandths of a GPU."""
        return self.gpus * self.gpu_milli

    def take(self, rows: Ints) -> Self:
        """Return the pods at these row indexes."""
        return type(self)(
            [self.names[row] for row in rows],
            self.cpu_milli[rows],
            self.memory_mib[rows],
            self.gpus[rows],
            self.gpu_milli[rows],
            [self.gpu_specs[row] for row in rows],
        )


class ClusterState(NamedTuple):
    """The free resources of each node, and the number of tenants on each GPU.

    The last two arrays are by node and GPU, and hold 0 where a node has no such GPU.
    """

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
    """Return a matrix that tells whether each GPU spec (row) accepts each GPU model (column).

    A spec is the models that a pod may run on, joined by `|`. An empty one accepts any.
    """
    rows = {}
    for spec in set(gpu_specs):
        listed = {name.strip() for name in spec.split("|")} - {""}
        rows[spec] = np.array([not listed or model in listed for model in models], dtype=np.bool_)
    return np.array([rows[spec] for spec in gpu_specs], np.bool_).reshape(-1, len(models))


def draw_arrivals(pods: Pods, capacity_milli: int, generator: np.random.Generator) -> Ints:
    """Return the rows of `pods` in a random order of arrival, up to `TARGET_PCT` of the capacity.

    A list that asks for more is thinned, and one that asks for less is grown by drawing from it
    again. At least one pod must ask for a GPU.
    """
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
        # As in FGD's published simulator, only one GPU of a multi-GPU pod counts in this test.
        too_many = np.flatnonzero(before + pods.gpu_milli[drawn] > target)
        if len(too_many):
            return np.concatenate([*parts, drawn[: too_many[0]]])
        parts.append(drawn)
        total = min(total + int(demand[drawn].sum()), target + 1)


def expected_arrivals(pods: Pods, capacity_milli: int) -> float:
    """Return how many pods arrive, on average, until they ask for `TARGET_PCT`% of all GPUs."""
    return capacity_milli * TARGET_PCT / 100 / float(pods.demand_milli.mean())


class TypicalPods(NamedTuple):
    """The workload's commonest pod requests, against which fragmentation is measured.

    Pods with equal CPU and GPU requests form a class. Each field has an entry per class, commonest
    first. A class's weight is its share of `counts`.
    """

    cpu_milli: Ints
    gpu_milli: Ints
    gpus: Ints
    gpu_specs: list[str]
    counts: Ints


def typical_pods(pods: Pods, covered_pct: int = _COVERED_PCT) -> TypicalPods:
    """Return the commonest CPU and GPU requests, enough to cover `covered_pct`% of the pods.

    `pods` must not be empty.
    """
    columns = (pods.cpu_milli.tolist(), pods.gpu_milli.tolist(), pods.gpus.tolist())
    classes = Counter(zip(*columns, pods.gpu_specs, strict=True))
    ranked = sorted(((count, key) for key, count in classes.items()), reverse=True)
    counts = np.array([count for count, _ in ranked], dtype=np.int64)
    kept = int(np.searchsorted(100 * counts.cumsum(), covered_pct * len(pods))) + 1
    *numbers, specs = zip(*(key for _, key in ranked[:kept]), strict=True)
    cpu_milli, gpu_milli, gpus = np.array(numbers, dtype=np.int64)
    return TypicalPods(cpu_milli, gpu_milli, gpus, list(specs), counts[:kept])
