"""Fragmentation: how much of a node's free GPU capacity the typical pods could not use, and why.

The typical pods are the workload's commonest classes, where a class is the pods with equal CPU and
GPU requests. The free capacity that they could use is called usable. Policies ask for it millions
of times, so it is looked up in a table instead of being summed over the classes.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.fleet import entry_point, inlined, kernel
from cotenant.planning.placement.model import (
    Flags,
    Ints,
    TypicalPods,
    accepted_models,
)

# What is free on a GPU that may hold no more tenants is lost to `tenant_limit`. The rest is lost,
# class by class, to the first of the other causes that applies.
CAUSES = ("no_gpu_wanted", "gpu_type", "cpu_short", "too_few_gpus", "slivers", "tenant_limit")
_NO_GPU_WANTED, _GPU_TYPE, _CPU_SHORT, _TOO_FEW_GPUS, _SLIVERS, TENANT_LIMIT = range(len(CAUSES))

MAX_CELLS = 2**22


class Classes(NamedTuple):
    """The workload's commonest pod requests and their counts, as arrays sorted by CPU request.

    A class is the pods with equal CPU and GPU requests. This is `TypicalPods` as the kernels take
    it.
    """

    cpu_milli: Ints
    gpu_milli: Ints
    gpus: Ints
    counts: Ints
    # Whether each class accepts a GPU model, by model and class.
    accepts: Flags

    @classmethod
    def of(cls, typical: TypicalPods, models: list[str]) -> Self:
        order = np.argsort(typical.cpu_milli, kind="stable")
        accepts = accepted_models(typical.gpu_specs, models)[order].T.copy()
        columns = (typical.cpu_milli, typical.gpu_milli, typical.gpus, typical.counts)
        cpu_milli, gpu_milli, gpus, counts = (column[order] for column in columns)
        return cls(cpu_milli, gpu_milli, gpus, counts, accepts)


def counted_losses(classes: Classes, model_of: Ints, free_cpu: Ints, available_milli: Ints) -> Ints:
    """Return the free GPU capacity that the workload's pods could not use, by node and cause.

    The amounts are thousandths of a GPU, summed over the pods in `classes`. They are not averaged,
    so that they stay exact integers.
    """
    lost = np.zeros((len(model_of), len(CAUSES)), np.int64)
    _count_all(classes, model_of, free_cpu, available_milli, lost)
    return lost


@entry_point
def _count_all(
    classes: Classes, model_of: Ints, free_cpu: Ints, available_milli: Ints, lost: Ints
) -> None:
    for node in range(len(model_of)):
        count_losses(classes, model_of[node], free_cpu[node], available_milli[node], lost[node])


@kernel
def count_losses(classes: Classes, model: int, free_cpu: int, shares: Ints, lost: Ints) -> None:
    """Write into `lost`, by cause, the free GPU capacity of one node that pods could not use.

    The amounts are thousandths of a GPU, summed over the pods in `classes`. The entry for
    `TENANT_LIMIT` is left unchanged.
    """
    free = 0
    for share in shares:
        free += share
    for cause in range(TENANT_LIMIT):
        lost[cause] = 0
    for pod_class in range(len(classes.counts) if free else 0):
        cause, amount = _SLIVERS, free
        if classes.gpus[pod_class] == 0:
            cause = _NO_GPU_WANTED
        elif not classes.accepts[model, pod_class]:
            cause = _GPU_TYPE
        elif classes.cpu_milli[pod_class] > free_cpu:
            cause = _CPU_SHORT
        else:
            fitting, slivers = 0, 0
            for share in shares:
                fitting += share >= classes.gpu_milli[pod_class]
                slivers += share * (share < classes.gpu_milli[pod_class])
            is_too_few = 0 < fitting < classes.gpus[pod_class]
            cause, amount = (_TOO_FEW_GPUS, free) if is_too_few else (_SLIVERS, slivers)
        lost[cause] += classes.counts[pod_class] * amount


class UsableTable(NamedTuple):
    """Cumulative counts of the workload's pods by GPU model, CPU request, GPU count and share.

    `usable` looks up in them how many pods fit a node.
    """

    # The classes that ask for a GPU.
    classes: Classes
    # The distinct numbers of GPUs that they ask for, in ascending order.
    sizes: Ints
    # For each free share, how many of the distinct requested shares fit into it.
    share_rank: Ints
    # The number of classes per row. It is above 1 if a row for each would exceed MAX_CELLS.
    stride: int
    # The number of pods that fit among the first `row * stride` classes, by model, row, size and
    # share rank.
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
    """Return how many of the workload's distinct GPU pod requests fit a node's free CPU.

    `free_cpu` is in thousandths of a core.
    """
    low, high = 0, len(table.classes.cpu_milli)
    while low < high:
        middle = (low + high) >> 1
        is_within = table.classes.cpu_milli[middle] <= free_cpu
        low, high = (middle + 1, high) if is_within else (low, middle)
    return low


@inlined
def usable(table: UsableTable, model: int, within: int, shares: Ints) -> int:
    """Return the thousandths of a GPU that a pod could use on a node, summed over typical pods.

    Those are the workload's commonest pods. `within` is how many of their distinct requests fit the
    node's CPU, and `shares` are its GPUs' free thousandths in descending order. A pod that needs n
    GPUs can use a GPU if its share fits both that GPU and the nth freest.
    """
    total, row = 0, within // table.stride
    for size_index, size in enumerate(table.sizes):
        if size > len(shares):
            break
        for share in shares:
            rank = table.share_rank[min(share, shares[size - 1])]
            total += share * table.pods_within[model, row, size_index, rank]
    classes = table.classes
    for pod_class in range(row * table.stride, within):
        if classes.accepts[model, pod_class] and classes.gpus[pod_class] <= len(shares):
            for share in shares:
                fits = (
                    min(share, shares[classes.gpus[pod_class] - 1]) >= classes.gpu_milli[pod_class]
                )
                total += share * classes.counts[pod_class] * fits
    return total
