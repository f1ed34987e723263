"""The nodes during a run, and how a pod is seated on one.

How the placement kernels are compiled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from numba import njit

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.model import ClusterState, Flags, Floats, Ints, Nodes
from cotenant.planning.sweep import checksum_beside

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The kernels allocate nothing. Without Numba's runtime they count no references to the arrays
# that they hand each other, which would cost more than their arithmetic.
_LEAN: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_INNER: dict[str, Any] = _LEAN | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# As an argument's default, this is part of the cache's key.
SOURCES = checksum_beside(__file__)


def entry(function: _Function) -> _Function:
    """The only kind that Python can call."""
    return cast(_Function, njit(cache=True, **_LEAN)(function))


def kernel(function: _Function) -> _Function:
    return cast(_Function, njit(**_INNER)(function))


def inlined(function: _Function) -> _Function:
    return cast(_Function, njit(forceinline=True, **_INNER)(function))


def spliced(function: _Function) -> _Function:
    """Inlined before typing, so that all that it calls is not optimised once more for it."""
    return cast(_Function, njit(inline="always", **_INNER)(function))


class Pod(NamedTuple):
    cpu_milli: int
    memory_mib: int
    gpus: int
    # As granted.
    gpu_milli: int
    spec: int


class Fleet(NamedTuple):
    """By node, in the order that breaks ties."""

    gpus: Ints
    model: Ints
    free_cpu: Ints
    free_memory: Ints
    # By node and GPU. Nothing is open on one that may hold no more tenants.
    open_milli: Ints
    tenants: Ints
    # By node and `kind_of` pod.
    hosted: Flags
    # To the policy, if it weighs nodes.
    worth: Floats
    # By spec and model.
    accepts: Flags
    most_tenants: int
    # The GPUs picked for the pod in hand, and room for what they would leave.
    picked: Ints
    left: Ints

    @classmethod
    def empty(
        cls, nodes: Nodes, model_of: Ints, order: Ints, accepts: Flags, most_tenants: int
    ) -> Self:
        cpu, memory, free, tenants = (each[order] for each in ClusterState.empty(nodes))
        widest = free.shape[1]
        return cls(
            nodes.gpus[order],
            model_of[order],
            cpu,
            memory,
            free,
            tenants,
            np.zeros((len(nodes), widest + 1), np.bool_),
            np.zeros(len(nodes)),
            accepts,
            most_tenants,
            np.zeros(widest, np.int64),
            np.zeros(widest, np.int64),
        )


@inlined
def is_sharing(pod: Pod) -> bool:
    return pod.gpus == 1 and pod.gpu_milli < WHOLE


@inlined
def kind_of(pod: Pod) -> int:
    return 0 if is_sharing(pod) else pod.gpus


@inlined
def count_fitting(fleet: Fleet, node: int, milli: int) -> int:
    count = 0
    for gpu in range(fleet.gpus[node]):
        count += fleet.open_milli[node, gpu] >= milli
    return count


@inlined
def open_total(fleet: Fleet, node: int) -> int:
    total = 0
    for gpu in range(fleet.gpus[node]):
        total += fleet.open_milli[node, gpu]
    return total


@inlined
def is_feasible(fleet: Fleet, node: int, pod: Pod) -> bool:
    if fleet.free_cpu[node] < pod.cpu_milli or fleet.free_memory[node] < pod.memory_mib:
        return False
    if not fleet.accepts[pod.spec, fleet.model[node]]:
        return False
    return count_fitting(fleet, node, pod.gpu_milli) >= pod.gpus


@inlined
def pick_tightest(fleet: Fleet, node: int, pod: Pod) -> None:
    """Ties go to the lowest index, so whole pods take the first untouched GPUs."""
    gpus = fleet.gpus[node]
    floor = pod.gpu_milli * gpus
    for place in range(pod.gpus):
        least = (WHOLE + 1) * gpus
        for gpu in range(gpus):
            key = fleet.open_milli[node, gpu] * gpus + gpu
            if floor <= key < least:
                least, fleet.picked[place] = key, gpu
        floor = least + 1


@kernel
def pick_any(fleet: Fleet, node: int, pod: Pod, draw: float) -> None:
    to_skip = int(draw * count_fitting(fleet, node, pod.gpu_milli))
    for gpu in range(fleet.gpus[node]):
        if fleet.open_milli[node, gpu] >= pod.gpu_milli:
            if to_skip == 0:
                fleet.picked[0] = gpu
            to_skip -= 1


@inlined
def list_left(fleet: Fleet, node: int, pod: Pod) -> int:
    """Puts what the pod would leave open into `fleet.left`, falling, and counts those above 0."""
    left, count, milli = fleet.left, 0, pod.gpu_milli
    for gpu in range(fleet.gpus[node]):
        left[gpu] = fleet.open_milli[node, gpu]
    for place in range(pod.gpus):
        gpu = fleet.picked[place]
        left[gpu] = left[gpu] - milli if fleet.tenants[node, gpu] + 1 < fleet.most_tenants else 0
    for gpu in range(fleet.gpus[node]):
        share, place = left[gpu], count
        if share:
            while place and left[place - 1] < share:
                left[place] = left[place - 1]
                place -= 1
            left[place] = share
            count += 1
    return count


@kernel
def seat(fleet: Fleet, node: int, pod: Pod) -> int:
    """On the picked GPUs. Returns the free share that the limit on tenants now shuts away."""
    fleet.free_cpu[node] -= pod.cpu_milli
    fleet.free_memory[node] -= pod.memory_mib
    shut = 0
    for place in range(pod.gpus):
        gpu = fleet.picked[place]
        fleet.hosted[node, kind_of(pod)] = True
        fleet.open_milli[node, gpu] -= pod.gpu_milli
        fleet.tenants[node, gpu] += 1
        if fleet.tenants[node, gpu] == fleet.most_tenants:
            shut += fleet.open_milli[node, gpu]
            fleet.open_milli[node, gpu] = 0
    return shut
