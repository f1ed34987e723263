"""The state of the nodes during a placement run, and the kernels that put a pod on a node.

The decorators that compile all the placement kernels with Numba are here too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from numba import njit

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.model import ClusterState, Flags, Floats, Ints, Nodes
from cotenant.planning.sweep import package_checksum

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The kernels allocate nothing, so Numba's runtime is off. It would count references to the arrays
# that they pass each other, which costs more than their arithmetic.
_NUMBA_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_INNER_OPTIONS: dict[str, Any] = _NUMBA_OPTIONS | {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

# An entry point has this as an argument's default, which makes it part of the cache's key.
SOURCES = package_checksum(__file__)


def entry_point(function: _Function) -> _Function:
    """Decorate a function as a Numba kernel that is cached on disk and callable from Python.

    Kernels made with this module's other decorators can be called only by kernels.
    """
    return cast(_Function, njit(cache=True, **_NUMBA_OPTIONS)(function))


def kernel(function: _Function) -> _Function:
    """Compile a kernel that only other kernels call."""
    return cast(_Function, njit(**_INNER_OPTIONS)(function))


def inlined(function: _Function) -> _Function:
    """Compile a kernel that LLVM always inlines into its callers."""
    return cast(_Function, njit(forceinline=True, **_INNER_OPTIONS)(function))


def inlined_early(function: _Function) -> _Function:
    """Compile a kernel that Numba inlines before typing.

    This saves compile time, since the functions that it calls are not optimised again for it.
    """
    return cast(_Function, njit(inline="always", **_INNER_OPTIONS)(function))


class Pod(NamedTuple):
    """One pod's requests, as the kernels take them."""

    cpu_milli: int
    memory_mib: int
    gpus: int
    # The share of each GPU that the sharing mode grants, which may exceed the request.
    gpu_milli: int
    # The row of `Fleet.accepts` for the GPU models that the pod accepts.
    spec: int


class Fleet(NamedTuple):
    """The resources left on each node during a run. Nodes are in the order that breaks ties."""

    gpus: Ints
    model: Ints
    free_cpu: Ints
    free_memory: Ints
    # These two are by node and GPU. A GPU at its limit of tenants has no share available.
    available_milli: Ints
    tenants: Ints
    # Whether each node hosts a pod of each kind (see `kind_of`).
    hosted: Flags
    # Each node's value under the FGD and leastwaste policies.
    worth: Floats
    # Whether each GPU spec accepts each GPU model.
    accepts: Flags
    most_tenants: int
    # Scratch space: the GPUs picked for the current pod, and the shares that it would leave.
    picked: Ints
    left: Ints

    @classmethod
    def empty(
        cls, nodes: Nodes, model_of: Ints, order: Ints, accepts: Flags, most_tenants: int
    ) -> Self:
        """Return the fleet with no pods on it, and with its nodes in the given order."""
        cpu, memory, free, tenants = (column[order] for column in ClusterState.empty(nodes))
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
    """Tell whether the pod asks for a fraction of one GPU."""
    return pod.gpus == 1 and pod.gpu_milli < WHOLE


@inlined
def kind_of(pod: Pod) -> int:
    """Return the group in which the clustering policy puts a pod.

    That is 0 for a pod that asks for a fraction of one GPU, and otherwise its number of GPUs.
    """
    return 0 if is_sharing(pod) else pod.gpus


@inlined
def count_fitting(fleet: Fleet, node: int, milli: int) -> int:
    """Return how many of a node's GPUs have at least `milli` thousandths available."""
    count = 0
    for gpu in range(fleet.gpus[node]):
        count += fleet.available_milli[node, gpu] >= milli
    return count


@inlined
def available_total(fleet: Fleet, node: int) -> int:
    """Return the thousandths of a GPU that are available on the whole node."""
    total = 0
    for gpu in range(fleet.gpus[node]):
        total += fleet.available_milli[node, gpu]
    return total


@inlined
def is_feasible(fleet: Fleet, node: int, pod: Pod) -> bool:
    """Tell whether the node has the CPU, memory, GPU model and GPU shares that the pod needs."""
    if fleet.free_cpu[node] < pod.cpu_milli or fleet.free_memory[node] < pod.memory_mib:
        return False
    if not fleet.accepts[pod.spec, fleet.model[node]]:
        return False
    return count_fitting(fleet, node, pod.gpu_milli) >= pod.gpus


@inlined
def pick_tightest(fleet: Fleet, node: int, pod: Pod) -> None:
    """Pick the node's fullest GPUs that fit the pod, into `fleet.picked`.

    Ties go to the lowest index, so pods that need whole GPUs take the first unused ones.
    """
    gpus = fleet.gpus[node]
    floor = pod.gpu_milli * gpus
    for index in range(pod.gpus):
        least = (WHOLE + 1) * gpus
        for gpu in range(gpus):
            key = fleet.available_milli[node, gpu] * gpus + gpu
            if floor <= key < least:
                least, fleet.picked[index] = key, gpu
        floor = least + 1


@kernel
def pick_any(fleet: Fleet, node: int, pod: Pod, draw: float) -> None:
    """Pick a random GPU that fits the pod, into `fleet.picked`. `draw` is from 0 up to 1."""
    to_skip = int(draw * count_fitting(fleet, node, pod.gpu_milli))
    for gpu in range(fleet.gpus[node]):
        if fleet.available_milli[node, gpu] >= pod.gpu_milli:
            if to_skip == 0:
                fleet.picked[0] = gpu
            to_skip -= 1


@inlined
def list_shares_left(fleet: Fleet, node: int, pod: Pod) -> int:
    """List each GPU's free share if the pod were put on the node's GPUs in `fleet.picked`.

    The shares above 0 are written to `fleet.left`, in thousandths and in descending order. Their
    count is returned.
    """
    left, count, milli = fleet.left, 0, pod.gpu_milli
    for gpu in range(fleet.gpus[node]):
        left[gpu] = fleet.available_milli[node, gpu]
    for index in range(pod.gpus):
        gpu = fleet.picked[index]
        left[gpu] = left[gpu] - milli if fleet.tenants[node, gpu] + 1 < fleet.most_tenants else 0
    for gpu in range(fleet.gpus[node]):
        share, index = left[gpu], count
        if share:
            while index and left[index - 1] < share:
                left[index] = left[index - 1]
                index -= 1
            left[index] = share
            count += 1
    return count


@kernel
def bind_pod(fleet: Fleet, node: int, pod: Pod) -> int:
    """Put the pod on the node's GPUs in `fleet.picked`, and subtract its requests from the node.

    Return the free thousandths of a GPU that become unusable because of the limit on tenants.
    """
    fleet.free_cpu[node] -= pod.cpu_milli
    fleet.free_memory[node] -= pod.memory_mib
    blocked = 0
    for index in range(pod.gpus):
        gpu = fleet.picked[index]
        fleet.hosted[node, kind_of(pod)] = True
        fleet.available_milli[node, gpu] -= pod.gpu_milli
        fleet.tenants[node, gpu] += 1
        if fleet.tenants[node, gpu] == fleet.most_tenants:
            blocked += fleet.available_milli[node, gpu]
            fleet.available_milli[node, gpu] = 0
    return blocked
