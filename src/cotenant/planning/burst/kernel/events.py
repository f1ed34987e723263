"""The event loop: time jumps to the next arrival, finish, reservation or timeout."""

import math
from collections.abc import Callable

from numba import njit

from cotenant.planning.burst.kernel.heaps import least_job, least_key, push, remove
from cotenant.planning.burst.kernel.occupancy import occupy, vacate
from cotenant.planning.burst.kernel.queue import dequeue, enqueue
from cotenant.planning.burst.kernel.reserving import end_reservation, reserve
from cotenant.planning.burst.kernel.starting import start_all_that_fit, start_in_order
from cotenant.planning.burst.kernel.state import (
    CLAIMED,
    EVICTED,
    FINISHED,
    FINISHES,
    HEAD,
    NONE,
    QUEUED,
    RESERVATIONS,
    RESERVED,
    RETURNED,
    RETURNS,
    SENT,
    TAIL,
    TIMED_OUT,
    TIMEOUTS,
    TRIAL,
    State,
    compiled,
    record,
)
from cotenant.planning.kernel_sources import checksum_beside


@compiled
def _next_time(state: State) -> float:
    arrived = state.tally.arrived
    time = state.jobs[arrived].arrival if arrived < len(state.jobs) else math.inf
    for heap in (FINISHES, RESERVATIONS, TIMEOUTS, RETURNS):
        time = min(time, least_key(state, heap))
    return time


@compiled
def _is_due(state: State, heap: int) -> bool:
    return bool(least_key(state, heap) <= state.tally.now)


@compiled
def _release(state: State) -> None:
    while _is_due(state, FINISHES):
        job = least_job(state, FINISHES)
        vacate(state, job)
        record(state, job, FINISHED)
        state.tally.has_freed = True
    while _is_due(state, RESERVATIONS):
        job = least_job(state, RESERVATIONS)
        end_reservation(state, job)
        occupy(state, job)
        record(state, job, CLAIMED)
        # A fraction had reserved its whole GPU.
        state.tally.has_freed = True


@compiled
def _time_out(state: State) -> None:
    while _is_due(state, TIMEOUTS):
        job = least_job(state, TIMEOUTS)
        own = state.jobs[job]
        dequeue(state, job)
        if own.entry == job and own.returns_at < math.inf:
            push(state, RETURNS, job, own.returns_at)
            record(state, job, TRIAL)
        else:
            _to_cloud(state, job, TIMED_OUT)


@compiled
def _admit(state: State) -> None:
    tally, count = state.tally, len(state.jobs)
    while tally.arrived < count and state.jobs[tally.arrived].arrival <= tally.now:
        job = tally.arrived
        tally.arrived += 1
        if state.jobs[job].skips_queue:
            _to_cloud(state, job, SENT)
        else:
            enqueue(state, job, job)
            record(state, job, QUEUED)
    while _is_due(state, RETURNS):
        job = least_job(state, RETURNS)
        remove(state, RETURNS, job)
        enqueue(state, job, count + job)
        record(state, job, RETURNED)


@compiled
def _schedule(state: State) -> None:
    if not state.rules.loop:
        start_in_order(state)
    if state.rules.backfill and state.heap_sizes[HEAD]:
        job = least_job(state, HEAD)
        if reserve(state, job):
            dequeue(state, job)
            record(state, job, RESERVED)
    if (state.rules.loop or state.rules.backfill) and state.heap_sizes[TIMEOUTS]:
        start_all_that_fit(state)


@compiled
def _evict(state: State) -> None:
    limit = state.rules.queue_limit
    while limit != NONE and state.heap_sizes[TAIL] > limit:
        job = least_job(state, TAIL)
        dequeue(state, job)
        _to_cloud(state, job, EVICTED)


@compiled
def _to_cloud(state: State, job: int, event: int) -> None:
    state.jobs[job].start = state.tally.now
    record(state, job, event)


def _compile(sources: int) -> Callable[[State, int], bool]:
    def advance(state: State, steps: int) -> bool:
        """Whether anything is left to happen after so many steps."""
        # A value that is closed over is part of the cache's key.
        _ = sources
        for _step in range(steps):
            state.tally.now = _next_time(state)
            if state.tally.now == math.inf:
                return False
            _release(state)
            _time_out(state)
            _admit(state)
            _schedule(state)
            _evict(state)
        return True

    return njit(cache=True, nogil=True)(advance)


advance = _compile(checksum_beside(__file__))
