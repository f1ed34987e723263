"""Run one queue simulation: work out each job's needs, build the kernel's state, run the loop.

A job needs either whole GPUs on one or more nodes, or a share of one GPU. The waiting policy
decides how long it may wait, and the queue order decides where it queues.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import event

from cotenant.common.errors import InputError
from cotenant.planning.behaviour import WHOLE, Behaviour
from cotenant.planning.queueing.jobs import Flags, Floats, GridPoint, Ints, Jobs, hourly_price
from cotenant.planning.queueing.kernel import state as kernel_state
from cotenant.planning.queueing.kernel.events import advance
from cotenant.planning.queueing.kernel.state import NONE, Records, State
from cotenant.planning.queueing.options import MAX_GPUS_PER_NODE, MAX_HOURS, OFF, PACKING_RULES
from cotenant.planning.queueing.workloads import Stream
from cotenant.planning.sweep import stop_if_abandoned

FILTER_CPU = "_filter_cpu"
# This is the default clip time. A job that may wait this long is taken to wait forever.
UNLIMITED_HOURS = 1e9
_POLICIES: dict[str, Callable[[float, Jobs], Floats]] = {
    "zero": lambda factor, jobs: np.zeros(len(jobs)),
    "infinite": lambda factor, jobs: np.full(len(jobs), MAX_HOURS),
    "constant": lambda factor, jobs: np.full(len(jobs), float(factor)),
    "linear_runtime": lambda factor, jobs: factor * jobs.runtime,
    "linear_cost": lambda factor, jobs: factor * jobs.cost,
    "linear_capacity": lambda factor, jobs: factor * jobs.whole_gpus,
    "quad_capacity": lambda factor, jobs: factor * jobs.whole_gpus**2,
    "log_capacity": lambda factor, jobs: factor * (1 + np.log2(jobs.whole_gpus.clip(0.5))),
    "linear_runtime_cap": lambda factor, jobs: ((factor - 1) * jobs.runtime).clip(1 / 12, 48),
    "linear_runtime_filter_cpu": lambda factor, jobs: (factor - 1) * jobs.runtime,
    "linear_cost_filter_cpu": lambda factor, jobs: factor * jobs.cost,
    "linear_capacity_filter_cpu": lambda factor, jobs: factor * jobs.whole_gpus,
}
_DESCENDING = {"lifo": "fifo", "ljf": "sjf", "lvjf": "svjf", "ldf": "edf", "lwf": "swf"}

# CPUs are counted in whole millionths, so that giving them back leaves no rounding behind.
CPU_PARTS = 10**6
# The compiled kernel cannot handle signals, so it returns to Python about this often.
_KERNEL_CALL_S = 0.05


class _QueueEntries(NamedTuple):
    """When each job enters the queue, and when it times out and goes to the cloud.

    There is an entry for each job's first stay in the queue. If jobs try the cloud first and may
    return unfinished, an entry for each job's second stay follows.
    """

    entry: Floats
    timeout: Floats
    # These two are by job. A job that would not come back from the cloud returns at infinity.
    skips_queue: Flags
    returns_at: Floats


def factor_for_budget(policy: str, budget: float, jobs: Jobs) -> float:
    """Return the waiting policy's factor that lets jobs wait `budget` mean runtimes on average.

    The factor is the multiplier in the policy's formula, as in wait = factor * runtime.
    """
    runtime, gpus = float(jobs.runtime.mean()), float(jobs.whole_gpus.mean())
    plain = policy.removesuffix(FILTER_CPU)
    if plain == "constant":
        return budget * runtime
    if plain == "linear_runtime":
        return budget + (plain != policy)
    if plain not in ("linear_cost", "linear_capacity"):
        raise InputError(f"a budget does not set the factor of {policy}; write {policy}-FACTOR")
    if not gpus:
        raise InputError(f"a budget cannot set the factor of {policy}: no job asks for a GPU")
    return budget / gpus * (runtime if plain == "linear_capacity" else 1)


def _plan_queue_entries(jobs: Jobs, point: GridPoint) -> _QueueEntries:
    """Work out when each job enters the queue and when it times out, under the waiting policy."""
    is_filtered = (jobs.gpus == 0) & point.waiting_policy.endswith(FILTER_CPU)
    wait = np.where(is_filtered, 0.0, _policy_wait(jobs, point))
    longest = MAX_HOURS if point.clip_time == OFF else point.clip_time
    trial = point.long_job_thres
    if not point.is_cloud_first:
        timeout = jobs.arrival + wait.clip(0, longest)
        skips = is_filtered | (jobs.runtime < trial)
        return _QueueEntries(jobs.arrival, timeout, skips, np.full(len(jobs), np.inf))
    back = jobs.arrival + trial
    second_wait = (point.preempt_cloud_ratio * (wait - trial)).clip(0, longest)
    return _QueueEntries(
        np.concatenate([jobs.arrival, back]),
        np.concatenate([jobs.arrival, back + second_wait]),
        np.zeros(len(jobs), np.bool_),
        np.where(jobs.runtime > trial, back, np.inf),
    )


def queue_order(
    jobs: Jobs, queue_entries: _QueueEntries, sched_alg: str
) -> np.typing.NDArray[np.intp]:
    """Return the indexes of the jobs' stays in the queue, head first, in the order `sched_alg`.

    Ties go by time of entry.
    """

    def by_entry(values: Floats) -> Floats:
        return np.tile(values, len(queue_entries.entry) // len(jobs))

    keys: dict[str, Callable[[], Floats]] = {
        "fifo": lambda: queue_entries.entry,
        "sjf": lambda: by_entry(jobs.runtime),
        "svjf": lambda: by_entry(jobs.cost),
        "edf": lambda: queue_entries.timeout + by_entry(jobs.runtime),
        "evdf": lambda: keys["edf"]() * by_entry(jobs.whole_gpus),
        "swf": lambda: queue_entries.timeout,
        "svwf": lambda: queue_entries.timeout * by_entry(jobs.whole_gpus),
    }
    key = -keys[_DESCENDING[sched_alg]]() if sched_alg in _DESCENDING else keys[sched_alg]()
    if sched_alg == "lifo":
        key[len(jobs) :] = np.inf
    return np.lexsort((queue_entries.entry, key))


def _policy_wait(jobs: Jobs, point: GridPoint) -> Floats:
    """Return the hours that the waiting policy lets each job wait, before `clip_time` caps them."""
    if not (point.time_estimator_error and point.waiting_policy.endswith(FILTER_CPU)):
        return _POLICIES[point.waiting_policy](point.waiting_factor, jobs)
    error = Stream.ESTIMATES.of(point.seed).normal(0, point.time_estimator_error / 100, len(jobs))
    estimate = (jobs.runtime * (1 + error)).clip(0)
    return np.asarray(point.waiting_factor * hourly_price(jobs.gpus, jobs.cpus) * estimate)


class Pieces(NamedTuple):
    """How each job is split over nodes, with one piece on each node.

    A job has `full` pieces of `size` GPUs, and one more of `rest` GPUs unless that is 0. Every
    piece needs `cpus`, in millionths of a CPU.
    """

    size: Ints
    full: Ints
    rest: Ints
    cpus: Ints

    @property
    def number(self) -> Ints:
        """The number of nodes that each job spans."""
        return self.full + (self.rest > 0)

    def too_large(self, nodes: int, gpus_per_node: int, cpus_per_node: int) -> dict[str, Flags]:
        """Return, by resource, which jobs need more of it than even an empty cluster has."""
        return {
            "gpus": self.size > gpus_per_node,
            "cpus": self.cpus > cpus_per_node * CPU_PARTS,
            "nodes": self.number > nodes,
        }


class _Shares(NamedTuple):
    """The share of a GPU that each job is granted, and the slowdowns that sharing causes."""

    # The share in thousandths, or 0 for a job that has its GPUs to itself.
    granted: Ints
    slowdown_by_share: Floats
    slowdown_by_tenants: Floats


def cut_into_pieces(jobs: Jobs, gpus_per_node: int) -> Pieces:
    """Split each job over the nodes that it asks for, or else over as few nodes as possible."""
    gpus, is_spread = jobs.whole_gpus.astype(np.int64), jobs.nodes > 1
    return Pieces(
        size=np.where(is_spread, gpus // jobs.nodes, gpus.clip(max=gpus_per_node)),
        full=np.where(is_spread, jobs.nodes, (gpus // gpus_per_node).clip(1)),
        rest=np.where(is_spread | (gpus < gpus_per_node), 0, gpus % gpus_per_node),
        cpus=np.rint(jobs.cpus * CPU_PARTS).astype(np.int64) // jobs.nodes,
    )


def _grant_shares(jobs: Jobs, behaviour: Behaviour | None) -> _Shares:
    """Return the GPU share that a sharing mode grants each job, and the slowdowns it causes.

    `behaviour` is how the mode was measured to share a GPU. With None, sharing costs nothing.
    """
    asked = np.where(jobs.is_fraction, np.rint(jobs.gpus * WHOLE), 0).astype(np.int64)
    if behaviour is None:
        return _Shares(asked % WHOLE, np.ones(len(jobs)), np.ones(WHOLE + 1))
    granted = behaviour.grant(asked)
    by_share, by_tenants = behaviour.slowdown_by_share(granted), behaviour.slowdown_by_tenants()
    return _Shares(granted % WHOLE, by_share, by_tenants)


class QueueRun(NamedTuple):
    """A finished queue simulation: its settings, its jobs and the kernel's final state."""

    point: GridPoint
    jobs: Jobs
    state: State


def simulate(
    jobs: Jobs, point: GridPoint, behaviour: Behaviour | None, logs: bool = False
) -> QueueRun:
    """Simulate the queue until all jobs are done, under the settings in `point`.

    `behaviour` is how the sharing mode shares a GPU, or None for no cost. With `logs`, every event
    is recorded.
    """
    state = _initial_state(jobs, point, _grant_shares(jobs, behaviour), logs)
    steps, is_unfinished = 1024, True
    while is_unfinished:
        stop_if_abandoned()
        began = time.monotonic()
        is_unfinished = advance(state, steps)
        steps = (
            min(2 * steps, 2**16) if time.monotonic() - began < _KERNEL_CALL_S else steps // 2 + 1
        )
    return QueueRun(point, jobs, state)


def load_kernel(point: GridPoint, on_compiling: Callable[[], None]) -> None:
    """Load the compiled kernel from Numba's cache, or call `on_compiling` and compile it."""
    one = np.ones(1)
    with event.install_listener("numba:compile", _OnFirstCompile(on_compiling)):
        simulate(Jobs.of_gpus(one, one, one, np.zeros(1, np.int64)), point, None)


class _OnFirstCompile(event.Listener):
    """A Numba listener that calls an action once, when the first compilation starts."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def on_start(self, _: object) -> None:
        if self._actions:
            self._actions.pop()()

    def on_end(self, _: object) -> None:
        pass


def _initial_state(jobs: Jobs, point: GridPoint, shares: _Shares, logs: bool) -> State:
    count, queue_entries = len(jobs), _plan_queue_entries(jobs, point)
    pieces = cut_into_pieces(jobs, point.gpus_per_node)
    shapes, shape_of = _shapes(pieces, shares, len(queue_entries.entry) // count)
    piece_counts = np.where(pieces.number > point.cluster_size, 0, pieces.number)
    records = _job_records(jobs, queue_entries, shares)
    records["cpus"], records["shape"] = pieces.cpus, shape_of
    records["first_piece"] = np.cumsum(piece_counts) - piece_counts
    entries, slot_entries = _entries(jobs, queue_entries, point.sched_alg, shape_of)
    leaves = 1 << (len(entries) - 1).bit_length() if point.loop or point.backfill else 0
    gpus = _filled((point.cluster_size, point.gpus_per_node), kernel_state.GPU, first_tenant=NONE)
    return State(
        rules=_filled(
            1,
            kernel_state.RULES,
            packing=PACKING_RULES.index(point.binpack_alg),
            queue_limit=point.max_queue_length,
            most_tenants=len(shares.slowdown_by_tenants) - 1,
            loop=point.loop,
            backfill=point.backfill,
            logs=logs,
        )[0],
        counters=_filled(1, kernel_state.COUNTERS, idle_gpus=gpus.size, has_freed=True)[0],
        jobs=records,
        entries=entries,
        shapes=shapes,
        pieces=np.zeros(piece_counts.sum(), kernel_state.PIECE),
        nodes=_filled(
            point.cluster_size,
            kernel_state.NODE,
            idle=2**point.gpus_per_node - 1,
            idle_count=point.gpus_per_node,
            cpus=point.cpus_per_node * CPU_PARTS,
        ),
        gpus=gpus,
        slowdowns=shares.slowdown_by_tenants,
        heaps=np.zeros((kernel_state.HEAPS, count), kernel_state.HEAP_ITEM),
        heap_places=np.zeros((kernel_state.HEAPS, count), np.int64),
        heap_sizes=np.zeros(kernel_state.HEAPS, np.int64),
        slot_entries=slot_entries,
        least_needs=np.full((2 * leaves, 3), np.inf),
        running=np.zeros(count, np.int64),
        log=np.zeros(count * kernel_state.MAX_EVENTS_PER_JOB * logs, kernel_state.EVENT),
    )


def _filled(shape: int | tuple[int, int], dtype: np.dtype[Any], **fields: Any) -> Records:
    """Return an array of records with the given fields set and the others zero."""
    records = np.zeros(shape, dtype)
    for name, values in fields.items():
        records[name] = values
    return records


def _job_records(jobs: Jobs, queue_entries: _QueueEntries, shares: _Shares) -> Records:
    alone = jobs.runtime * shares.slowdown_by_share
    return _filled(
        len(jobs),
        kernel_state.JOB,
        arrival=jobs.arrival,
        alone=alone,
        longest=np.where(shares.granted, alone * shares.slowdown_by_tenants.max(), alone),
        returns_at=queue_entries.returns_at,
        skips_queue=queue_entries.skips_queue,
        share=shares.granted,
    )


def _shapes(pieces: Pieces, shares: _Shares, entries_per_job: int) -> tuple[Records, Ints]:
    """Group the jobs that need the same GPUs per node, and return the groups and each job's index.

    Such a group is called a shape. Jobs that share a GPU form their own.
    """
    # All sizes too large for any node can share one code.
    base = MAX_GPUS_PER_NODE + 2
    size, is_shared = pieces.size.clip(max=base - 1), shares.granted > 0
    codes = ((pieces.full * base + size) * base + pieces.rest) * 2 + is_shared
    distinct = np.unique(codes)
    shape_of = np.searchsorted(distinct, codes)
    sample = np.zeros(len(distinct), np.int64)
    sample[shape_of] = np.arange(len(codes))
    slots = np.bincount(shape_of) * entries_per_job
    shapes = _filled(
        len(distinct),
        kernel_state.SHAPE,
        size=size[sample],
        full=pieces.full[sample],
        rest=pieces.rest[sample],
        is_shared=is_shared[sample],
        first_slot=np.cumsum(slots) - slots,
        end_slot=np.cumsum(slots),
    )
    return shapes, shape_of


def _entries(
    jobs: Jobs, queue_entries: _QueueEntries, sched_alg: str, shape_of: Ints
) -> tuple[Records, Records]:
    """Return the kernel's record of each stay of a job in the queue, and the record in each slot.

    Slots list the stays by shape (group of jobs with equal GPU needs), and within a shape in queue
    order, so that the kernel can search one shape at a time.
    """
    by_rank = queue_order(jobs, queue_entries, sched_alg)
    # NumPy sorts narrow integers in linear time.
    narrow = shape_of.astype(np.min_scalar_type(shape_of.max()))
    by_slot = by_rank[np.argsort(narrow[by_rank % len(jobs)], kind="stable")]
    entries = _filled(len(by_rank), kernel_state.ENTRY, timeout=queue_entries.timeout)
    entries["rank"][by_rank] = entries["slot"][by_slot] = np.arange(len(entries))
    return entries, by_slot
