"""All the data that the event loop reads and writes, as NumPy arrays of records."""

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
# A shape stands for the jobs that need `full` pieces of `size` GPUs and one piece of `rest`. It
# owns a range of slots. A job that needs as much as one of the three bounds cannot fit until
# something is freed.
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
    """The whole state of one simulation. The record types above describe its arrays."""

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
    """Note an event as a job's latest, and append it to the log if logging is on."""
    state.jobs[job].last_event = event
    if state.rules.logs:
        line = state.log[state.counters.logged]
        line.time, line.job, line.kind = state.counters.now, job, event
        state.counters.logged += 1
