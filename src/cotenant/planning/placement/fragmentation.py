"""How much of a node's free GPU the typical pods could not use, and why.

What the typical pods could use of a node: all that is free, less its fragmentation.

A policy asks this millions of times, so it is looked up, not summed over the classes.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.fleet import entry, inlined, kernel
from cotenant.planning.placement.model import (
    ClusterState,
    Flags,
    Floats,
    Ints,
    Nodes,
    TypicalPods,
    accepted_models,
)

# What is free on a GPU that may hold no more tenants is lost to `tenant_limit`. The rest is lost,
# class by class, to the first of the other causes that applies.
CAUSES = ("no_gpu_wanted", "gpu_type", "cpu_short", "too_few_gpus", "slivers", "tenant_limit")
_NO_GPU_WANTED, _GPU_TYPE, _CPU_SHORT, _TOO_FEW_GPUS, _SLIVERS, TENANT_LIMIT = range(len(CAUSES))


class Classes(NamedTuple):
    """The typical pods as the kernels take them, by rising CPU."""

    cpu_milli: Ints
    gpu_milli: Ints
    gpus: Ints
    counts: Ints
    # By model and class.
    accepts: Flags

    @classmethod
    def of(cls, typical: TypicalPods, models: list[str]) -> Self:
        order = np.argsort(typical.cpu_milli, kind="stable")
        accepts = accepted_models(typical.gpu_specs, models)[order].T.copy()
        columns = (typical.cpu_milli, typical.gpu_milli, typical.gpus, typical.counts)
        cpu_milli, gpu_milli, gpus, counts = (column[order] for column in columns)
        return cls(cpu_milli, gpu_milli, gpus, counts, accepts)


def fragmentation_by_cause(
    nodes: Nodes, state: ClusterState, typical: TypicalPods, most_tenants: int | None = None
) -> Floats:
    """In thousandths of a GPU, by node and by each of `CAUSES`. A row adds up to the node's."""
    models, model_of = nodes.numbered_models()
    open_milli = np.where(state.tenants < (most_tenants or np.inf), state.free_gpu_milli, 0)
    counted = counted_losses(
        Classes.of(typical, models), model_of, state.free_cpu_milli, open_milli
    )
    lost: Floats = counted / typical.counts.sum()
    lost[:, TENANT_LIMIT] = (state.free_gpu_milli - open_milli).sum(axis=1)
    return lost


def counted_losses(classes: Classes, model_of: Ints, free_cpu: Ints, open_milli: Ints) -> Ints:
    """By node and cause, with each class weighing its count, so that sums are exact."""
    lost = np.zeros((len(model_of), len(CAUSES)), np.int64)
    _count_all(classes, model_of, free_cpu, open_milli, lost)
    return lost


@entry
def _count_all(
    classes: Classes, model_of: Ints, free_cpu: Ints, open_milli: Ints, lost: Ints
) -> None:
    for node in range(len(model_of)):
        count_losses(classes, model_of[node], free_cpu[node], open_milli[node], lost[node])


@kernel
def count_losses(classes: Classes, model: int, free_cpu: int, shares: Ints, lost: Ints) -> None:
    """Of one node, into `lost`, whose `TENANT_LIMIT` stays as it is."""
    free = 0
    for share in shares:
        free += share
    for cause in range(TENANT_LIMIT):
        lost[cause] = 0
    for each in range(len(classes.counts) if free else 0):
        cause, amount = _SLIVERS, free
        if classes.gpus[each] == 0:
            cause = _NO_GPU_WANTED
        elif not classes.accepts[model, each]:
            cause = _GPU_TYPE
        elif classes.cpu_milli[each] > free_cpu:
            cause = _CPU_SHORT
        else:
            fitting, slivers = 0, 0
            for share in shares:
                fitting += share >= classes.gpu_milli[each]
                slivers += share * (share < classes.gpu_milli[each])
            is_too_few = 0 < fitting < classes.gpus[each]
            cause, amount = (_TOO_FEW_GPUS, free) if is_too_few else (_SLIVERS, slivers)
        lost[cause] += classes.counts[each] * amount


MAX_CELLS = 2**22


class UsableTable(NamedTuple):
    # Only those that want a GPU.
    classes: Classes
    # The numbers of GPUs that they want, rising.
    sizes: Ints
    # By free share: how many of the shares that they want are no larger.
    share_rank: Ints
    # Only every so many classes have a row, if all would not fit into MAX_CELLS.
    stride: int
    # By model, row, size and share rank: the pods of the first row * stride classes that fit.
    pods_within: NDArray[np.int32]

    @classmethod
    def of(cls, classes: Classes) -> Self:
        kept = np.flatnonzero(classes.gpus)
        cpu_milli, gpu_milli, gpus, counts = (column[kept] for column in classes[:4])
        accepts = classes.accepts[:, kept].copy()
        sizes, size_of = np.unique(gpus, return_inverse=True)
        share_rank = np.searchsorted(np.unique(gpu_milli), np.arange(WHOLE + 1), side="right")
        ranks = share_rank[-1] + 1
        stride = int(len(accepts) * len(kept) * len(sizes) * ranks // MAX_CELLS) + 1
        table = np.zeros((len(accepts), len(kept) // stride + 2, len(sizes), ranks), np.int32)
        cells = (np.arange(len(kept)) // stride + 1, size_of, share_rank[gpu_milli])
        for of_model, accepted in zip(table, accepts, strict=True):
            np.add.at(of_model, cells, counts * accepted)
        for axis in (1, 3):
            table.cumsum(axis, out=table)
        return cls(
            Classes(cpu_milli, gpu_milli, gpus, counts, accepts), sizes, share_rank, stride, table
        )


@inlined
def classes_within(table: UsableTable, free_cpu: int) -> int:
    low, high = 0, len(table.classes.cpu_milli)
    while low < high:
        middle = (low + high) >> 1
        is_within = table.classes.cpu_milli[middle] <= free_cpu
        low, high = (middle + 1, high) if is_within else (low, middle)
    return low


@inlined
def usable(table: UsableTable, model: int, within: int, shares: Ints) -> int:
    """Each class weighs its count. `within` is by `classes_within`, and `shares` fall.

    A class of n GPUs can use a GPU if its share fits both that one and the nth freest.
    """
    total, row = 0, within // table.stride
    for place, size in enumerate(table.sizes):
        if size > len(shares):
            break
        for share in shares:
            rank = table.share_rank[min(share, shares[size - 1])]
            total += share * table.pods_within[model, row, place, rank]
    classes = table.classes
    for each in range(row * table.stride, within):
        if classes.accepts[model, each] and classes.gpus[each] <= len(shares):
            for share in shares:
                fits = min(share, shares[classes.gpus[each] - 1]) >= classes.gpu_milli[each]
                total += share * classes.counts[each] * fits
    return total
