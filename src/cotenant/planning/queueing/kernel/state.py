"""The event loop's data, as NumPy arrays of records, and the operations on its queue and heaps.

Each job's rank in the queue order is known before the run, so nothing is ever sorted. Any job can
be removed from a heap, not only the least. Ties go to the lower job number.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

NONE = -1
FIRST_FIT, BEST_FIT, WORST_FIT = range(3)
# The heaps of jobs. HEAD and TAIL are the two ends of the queue.
FINISHES, RESERVATIONS, TIMEOUTS, RETURNS, HEAD, TAIL = range(HEAPS := 6)
EVENTS = (
    "queued",
    "trial",
    "returned",
    "reserved",
    "started",
    "claimed",
    "finished",
    "sent",
    "timed_out",
    "evicted",
)
QUEUED, TRIAL, RETURNED, RESERVED, STARTED, CLAIMED, FINISHED, SENT, TIMED_OUT, EVICTED = range(10)
# The longest history is: queued, trial, returned, reserved, claimed, finished.
MAX_EVENTS_PER_JOB = 6


def _record_type(floats: str = "", ints: str = "", flags: str = "") -> np.dtype[Any]:
    """Return a record type with the given space-separated float, integer and boolean fields."""
    # With integers of two widths, functions would be compiled twice.
    groups = {"f8": floats, "i8": ints, "?": flags}
    return np.dtype([(name, kind) for kind in groups for name in groups[kind].split()], align=True)


# CPUs are in millionths, shares in thousandths, and a set of one node's GPUs is a bit mask. `alone`
# is a job's duration without neighbours, and `longest` its duration under the worst slowdown.
# `latest` is when it would finish after the longest duration.
JOB = _record_type(
    floats="arrival alone longest returns_at start finish latest",
    ints="cpus first_piece shape share entry last_event next_tenant",
    flags="skips_queue",
)
# One stay of a job in the queue. Job j of n has entry j, and entry n + j if it comes back from the
# cloud.
ENTRY = _record_type(floats="timeout", ints="rank slot")
# A shape is the group of jobs that need `size` GPUs on each of `full` nodes, and `rest` on one
# more. A piece is a job's part on one node. A shape's queue entries lie in a range of slots, in
# queue order. A job that needs as much as one of the three bounds cannot fit until something is
# freed.
SHAPE = _record_type(
    floats="cpus_bound hours_bound share_bound",
    ints="size full rest first_slot end_slot queued next_slot next_rank",
    flags="is_shared",
)
PIECE = _record_type(ints="gpus node")
# The `forecast_` fields are backfill's view of the node at a later time.
NODE = _record_type(
    ints="idle shared reserved cpus reserved_cpus taken_in idle_count "
    "forecast_idle forecast_count forecast_cpus",
)
GPU = _record_type(floats="reserved_from", ints="reserved_cpus used tenants first_tenant")
HEAP_ITEM = _record_type(floats="key", ints="job")
EVENT = _record_type(floats="time", ints="job kind")
RULES = _record_type(ints="packing queue_limit most_tenants", flags="loop backfill logs")
# The clock and the counters. After a failed search for room, a search for `too_many_cpus` or more
# would fail as well.
COUNTERS = _record_type(
    floats="now", ints="arrived idle_gpus attempt too_many_cpus running logged", flags="has_freed"
)

Records = NDArray[Any]


class State(NamedTuple):
    """The whole state of one queue simulation: its rules, clock, jobs, nodes, queue and log."""

    # These two are single records.
    rules: Any
    counters: Any
    jobs: Records
    entries: Records
    shapes: Records
    pieces: Records
    nodes: Records
    gpus: Records
    # The slowdown of a shared GPU, by its number of tenants.
    slowdowns: NDArray[np.float64]
    heaps: Records
    heap_places: NDArray[np.int64]
    heap_sizes: NDArray[np.int64]
    slot_entries: NDArray[np.int64]
    # A binary tree over the slots. Each branch holds the least CPUs, hours and share that any
    # queued job below it needs.
    least_needs: NDArray[np.float64]
    # The running jobs in order of latest finish. Only backfill maintains and uses it.
    running: NDArray[np.int64]
    log: Records


_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Make a function callable from the compiled loop, inlined and without reference counting.

    Numba would otherwise update a count for each array of the state at each call.
    """
    return register_jitable(_nrt=False, forceinline=True, no_cfunc_wrapper=True)(function)


@compiled
def record(state: State, job: int, event: int) -> None:
    """Store `event` as the job's most recent one, and append it to the log if logging is on."""
    state.jobs[job].last_event = event
    if state.rules.logs:
        line = state.log[state.counters.logged]
        line.time, line.job, line.kind = state.counters.now, job, event
        state.counters.logged += 1


@compiled
def least_key(state: State, heap: int) -> float:
    """Return the smallest key in a heap, or infinity if it is empty."""
    return state.heaps[heap, 0].key if state.heap_sizes[heap] else math.inf


@compiled
def least_job(state: State, heap: int) -> int:
    """Return the job with the smallest key in a heap that is not empty."""
    job: int = state.heaps[heap, 0].job
    return job


@compiled
def push(state: State, heap: int, job: int, key: float) -> None:
    size = state.heap_sizes[heap]
    state.heap_sizes[heap] = size + 1
    _sift(state.heaps[heap], state.heap_places[heap], size + 1, size, job, key)


@compiled
def remove(state: State, heap: int, job: int) -> None:
    size = state.heap_sizes[heap] - 1
    state.heap_sizes[heap] = size
    last, positions = state.heaps[heap, size], state.heap_places[heap]
    if last.job != job:
        _sift(state.heaps[heap], positions, size, positions[job], last.job, last.key)


@compiled
def _sift(items: Records, positions: Records, size: int, hole: int, job: int, key: float) -> None:
    """Sift a hole in a heap up or down to where the job belongs, and put the job there."""
    while hole:
        parent = (hole - 1) // 2
        if _is_before(items[parent].key, items[parent].job, key, job):
            break
        _put(items, positions, hole, items[parent].job, items[parent].key)
        hole = parent
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        left, right = items[child], items[min(child + 1, size - 1)]
        child += _is_before(right.key, right.job, left.key, left.job)
        if _is_before(key, job, items[child].key, items[child].job):
            break
        _put(items, positions, hole, items[child].job, items[child].key)
        hole = child
    _put(items, positions, hole, job, key)


@compiled
def _is_before(key: float, job: int, other_key: float, other_job: int) -> bool:
    return key < other_key or (key == other_key and job < other_job)


@compiled
def _put(items: Records, positions: Records, position: int, job: int, key: float) -> None:
    items[position].key, items[position].job = key, job
    positions[job] = position


@compiled
def enqueue(state: State, job: int, entry: int) -> None:
    """Add a job to the queue. `entry` indexes the record of its rank and timeout for this stay."""
    job_state, entry_state, rules = state.jobs[job], state.entries[entry], state.rules
    job_state.entry = entry
    push(state, TIMEOUTS, job, entry_state.timeout)
    if not rules.loop:
        push(state, HEAD, job, float(entry_state.rank))
    if rules.queue_limit != NONE:
        push(state, TAIL, job, -float(entry_state.rank))
    if rules.loop or rules.backfill:
        state.shapes[job_state.shape].queued += 1
        hours = job_state.longest if rules.backfill else 0.0
        _set_needs(
            state.least_needs,
            entry_state.slot,
            float(job_state.cpus),
            hours,
            float(job_state.share),
        )


@compiled
def dequeue(state: State, job: int) -> None:
    job_state, rules = state.jobs[job], state.rules
    remove(state, TIMEOUTS, job)
    if not rules.loop:
        remove(state, HEAD, job)
    if rules.queue_limit != NONE:
        remove(state, TAIL, job)
    if rules.loop or rules.backfill:
        state.shapes[job_state.shape].queued -= 1
        _set_needs(
            state.least_needs, state.entries[job_state.entry].slot, math.inf, math.inf, math.inf
        )


@compiled
def find_candidate(state: State, shape: int, first_slot: int) -> None:
    """Find the next queued job that might fit, in one shape (group of jobs with equal GPU needs).

    The search runs in queue order from `first_slot`, and skips jobs that need as many CPUs, hours
    or as large a share as is known not to fit. The result goes into the shape's `next_slot` and
    `next_rank`. `next_slot` is NONE if there is no such job.
    """
    shape_state, tree = state.shapes[shape], state.least_needs
    shape_state.next_slot = NONE
    leaves = len(tree) // 2
    branch, width = leaves + first_slot, 1
    while branch * width - leaves < shape_state.end_slot:
        if (
            tree[branch, 0] < shape_state.cpus_bound
            and tree[branch, 1] < shape_state.hours_bound
            and tree[branch, 2] < shape_state.share_bound
        ):
            if width == 1:
                shape_state.next_slot = branch - leaves
                shape_state.next_rank = state.entries[
                    state.slot_entries[shape_state.next_slot]
                ].rank
                return
            branch, width = 2 * branch, width // 2
        else:
            while branch & 1:
                branch, width = branch >> 1, 2 * width
            if not branch:
                return
            branch += 1


@compiled
def _set_needs(tree: Records, slot: int, cpus: float, hours: float, share: float) -> None:
    """Store a queued job's CPUs, hours and GPU share at the leaf `slot` of a tree of minimums.

    The branches above it are updated, so that a search can skip ranges of jobs that need too much.
    """
    branch = len(tree) // 2 + slot
    while branch:
        if tree[branch, 0] == cpus and tree[branch, 1] == hours and tree[branch, 2] == share:
            return
        tree[branch, 0], tree[branch, 1], tree[branch, 2] = cpus, hours, share
        cpus = min(cpus, tree[branch ^ 1, 0])
        hours = min(hours, tree[branch ^ 1, 1])
        share = min(share, tree[branch ^ 1, 2])
        branch >>= 1
