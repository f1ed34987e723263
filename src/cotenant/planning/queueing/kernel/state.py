"""All that the event loop reads and writes, as arrays of records."""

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
# Queued, trial, returned, reserved, claimed, finished.
MOST_EVENTS_A_JOB = 6


def _record(floats: str = "", ints: str = "", flags: str = "") -> np.dtype[Any]:
    # With integers of two widths, functions would be compiled twice.
    groups = {"f8": floats, "i8": ints, "?": flags}
    return np.dtype([(name, kind) for kind in groups for name in groups[kind].split()], align=True)


# CPUs are in millionths, shares in thousandths, and a set of one node's GPUs is a bit mask.
# `alone` is a job's duration without neighbours, `longest` with the worst; `latest` ends that.
JOB = _record(
    floats="arrival alone longest returns_at start finish latest",
    ints="cpus first_piece shape share entry last_event next_tenant",
    flags="skips_queue",
)
# A job's stay in the queue. Job j of n has entry j, and n + j if it comes back from the cloud.
ENTRY = _record(floats="timeout", ints="rank slot")
# The jobs that need `full` pieces of `size` GPUs and one of `rest`. They own a range of slots.
# Until something is freed, none of them fits that reaches one of the three bounds.
SHAPE = _record(
    floats="cpus_bound hours_bound share_bound",
    ints="size full rest first_slot end_slot queued next_slot next_rank",
    flags="is_shared",
)
PIECE = _record(ints="gpus node")
# The `listed` fields are backfill's view of a later time.
NODE = _record(
    ints="idle shared reserved cpus reserved_cpus taken_in idle_count "
    "listed listed_count listed_cpus",
)
GPU = _record(floats="reserved_from", ints="reserved_cpus used tenants first_tenant")
HEAP_ITEM = _record(floats="key", ints="job")
EVENT = _record(floats="time", ints="job kind")
RULES = _record(ints="packing queue_limit most_tenants", flags="loop backfill logs")
# After a search for room has failed, one for `too_many_cpus` or more would fail as well.
TALLY = _record(
    floats="now", ints="arrived idle_gpus attempt too_many_cpus running logged", flags="has_freed"
)

Records = NDArray[Any]


class State(NamedTuple):
    # Single records.
    rules: Any
    tally: Any
    jobs: Records
    entries: Records
    shapes: Records
    pieces: Records
    nodes: Records
    gpus: Records
    # By the number of tenants on a GPU.
    slowdowns: NDArray[np.float64]
    heaps: Records
    heap_places: NDArray[np.int64]
    heap_sizes: NDArray[np.int64]
    slot_entries: NDArray[np.int64]
    # A binary tree over the slots: the least CPUs, hours and share that a queued job below needs.
    least_needs: NDArray[np.float64]
    # By latest finish; kept for backfill only.
    running: NDArray[np.int64]
    log: Records


_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Without reference counts, which would be updated for each array of the state at each call."""
    return register_jitable(_nrt=False, forceinline=True, no_cfunc_wrapper=True)(function)


@compiled
def record(state: State, job: int, event: int) -> None:
    state.jobs[job].last_event = event
    if state.rules.logs:
        line = state.log[state.tally.logged]
        line.time, line.job, line.kind = state.tally.now, job, event
        state.tally.logged += 1
