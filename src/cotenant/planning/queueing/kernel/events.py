"""The event loop: time jumps to the next arrival, finish, reservation or timeout.

Starts queued jobs: in order, or every one that fits.

Trying each job of a long queue at each event would take quadratic time. But a job that fails shows
that others of its shape must fail too, until something is freed, and those are never looked at.

Backfill's reservations: GPUs and CPUs that are promised to a job from a later time.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import njit

from cotenant.planning.queueing.kernel.occupancy import (
    count_pieces,
    ends_before,
    find_room,
    first_gpu,
    occupy,
    piece_size,
    vacate,
)
from cotenant.planning.queueing.kernel.queue import (
    dequeue,
    enqueue,
    find_candidate,
    least_job,
    least_key,
    push,
    remove,
)
from cotenant.planning.queueing.kernel.state import (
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
    STARTED,
    TAIL,
    TIMED_OUT,
    TIMEOUTS,
    TRIAL,
    Records,
    State,
    compiled,
    record,
)
from cotenant.planning.sweep import checksum_beside


@compiled
def reserve(state: State, job: int) -> bool:
    """Goes through the running jobs' finishes until nodes list exactly what the job needs."""
    own = state.jobs[job]
    shape = state.shapes[own.shape]
    if not shape.size or count_pieces(shape) > len(state.nodes):
        return False
    full, rest = _list_idle(state.nodes, shape, own.cpus)
    for place in range(state.tally.running):
        other = state.running[place]
        if state.jobs[other].latest > state.entries[own.entry].timeout:
            break
        more_full, more_rest = _list_freed(state, other, shape, own.cpus)
        full, rest = full + more_full, rest + more_rest
        if full >= shape.full and (rest or not shape.rest):
            _choose_nodes(state, job)
            _mark(state, job, state.jobs[other].latest, 1)
            push(state, RESERVATIONS, job, state.jobs[other].latest)
            return True
    return False


@compiled
def end_reservation(state: State, job: int) -> None:
    remove(state, RESERVATIONS, job)
    _mark(state, job, 0.0, -1)


@compiled
def _suits(node: Any, size: int, cpus: int) -> int:
    return int(node.listed_count == size and node.listed_cpus >= cpus)


@compiled
def _count_bits(mask: int) -> int:
    count = 0
    while mask:
        mask &= mask - 1
        count += 1
    return count


@compiled
def _list_idle(nodes: Records, shape: Any, cpus: int) -> tuple[int, int]:
    """How many nodes suit a full piece, and how many the rest."""
    full = rest = 0
    for index in range(len(nodes)):
        node = nodes[index]
        node.listed = node.idle & ~node.reserved
        node.listed_count = _count_bits(node.listed)
        node.listed_cpus = node.cpus - node.reserved_cpus
        full += _suits(node, shape.size, cpus)
        rest += _suits(node, shape.rest, cpus)
    return full, rest


@compiled
def _list_freed(state: State, job: int, shape: Any, cpus: int) -> tuple[int, int]:
    """The change in those counts when a running job ends."""
    own = state.jobs[job]
    full = rest = 0
    for index in range(count_pieces(state.shapes[own.shape])):
        piece = state.pieces[own.first_piece + index]
        node = state.nodes[piece.node]
        full -= _suits(node, shape.size, cpus)
        rest -= _suits(node, shape.rest, cpus)
        node.listed_cpus += own.cpus
        if not own.share or _is_last_tenant(state.jobs, first_gpu(state.gpus, piece), job):
            node.listed |= piece.gpus & ~node.reserved
            node.listed_count = _count_bits(node.listed)
        full += _suits(node, shape.size, cpus)
        rest += _suits(node, shape.rest, cpus)
    return full, rest


@compiled
def _is_last_tenant(jobs: Records, gpu: Any, job: int) -> bool:
    tenant = gpu.first_tenant
    while tenant != NONE and not ends_before(jobs, job, tenant):
        tenant = jobs[tenant].next_tenant
    return bool(tenant == NONE)


@compiled
def _choose_nodes(state: State, job: int) -> None:
    own = state.jobs[job]
    shape = state.shapes[own.shape]
    for index in range(count_pieces(shape)):
        chosen = 0
        while not _suits(state.nodes[chosen], piece_size(shape, index), own.cpus):
            chosen += 1
        piece = state.pieces[own.first_piece + index]
        piece.node, piece.gpus = chosen, state.nodes[chosen].listed
        state.nodes[chosen].listed_count = NONE


@compiled
def _mark(state: State, job: int, start: float, sign: int) -> None:
    own = state.jobs[job]
    for index in range(count_pieces(state.shapes[own.shape])):
        piece = state.pieces[own.first_piece + index]
        node = state.nodes[piece.node]
        node.reserved ^= piece.gpus
        node.reserved_cpus += sign * own.cpus
        # A piece's CPUs are booked once, with its first GPU.
        first_gpu(state.gpus, piece).reserved_cpus += sign * own.cpus
        for place in range(state.gpus.shape[1]):
            if piece.gpus >> place & 1:
                state.gpus[piece.node, place].reserved_from = start


@compiled
def start_in_order(state: State) -> None:
    while state.heap_sizes[HEAD] and _try_start(state, least_job(state, HEAD)):
        pass


@compiled
def start_all_that_fit(state: State) -> None:
    for index in range(len(state.shapes)):
        shape = state.shapes[index]
        if state.tally.has_freed:
            shape.cpus_bound = shape.hours_bound = shape.share_bound = math.inf
        shape.next_slot = NONE
        if shape.queued and shape.cpus_bound:
            find_candidate(state, index, shape.first_slot)
    state.tally.has_freed = False
    while True:
        index = _foremost_shape(state.shapes)
        if index == NONE:
            return
        shape = state.shapes[index]
        slot, shape.next_slot = shape.next_slot, NONE
        job = state.slot_entries[slot] % len(state.jobs)
        if not _try_start(state, job):
            _lower_bounds(state, job)
        if shape.queued and shape.cpus_bound:
            find_candidate(state, index, slot + 1)


@compiled
def _try_start(state: State, job: int) -> bool:
    own = state.jobs[job]
    if not find_room(state, job, own.cpus, own.longest, own.share):
        return False
    dequeue(state, job)
    occupy(state, job)
    record(state, job, STARTED)
    return True


@compiled
def _foremost_shape(shapes: Records) -> int:
    best = NONE
    for index in range(len(shapes)):
        shape = shapes[index]
        if shape.next_slot != NONE and (best == NONE or shape.next_rank < shapes[best].next_rank):
            best = index
    return best


@compiled
def _lower_bounds(state: State, job: int) -> None:
    """Finds out which needs of the job that has just failed are too much by themselves."""
    own = state.jobs[job]
    shape, backfill = state.shapes[own.shape], state.rules.backfill
    if not (own.share or backfill) or not find_room(state, job, own.cpus, 0.0, 0):
        shape.cpus_bound = state.tally.too_many_cpus
        if not shape.cpus_bound:
            return
    if backfill and not find_room(state, job, 0, own.longest, 0):
        shape.hours_bound = own.longest
    if own.share and not find_room(state, job, 0, 0.0, own.share):
        shape.share_bound = own.share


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
