"""The event loop, in which time jumps to the next arrival, finish, reservation or timeout.

At each event the scheduler starts queued jobs, either in order or every one that fits. Trying each
job of a long queue at each event would take quadratic time. But a job that does not fit shows that
others of its shape (jobs that need the same GPUs per node) cannot fit either until something is
freed, so those are skipped.

With backfill, the job at the head of the queue gets a reservation: GPUs and CPUs that are promised
to it from a later time.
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
    dequeue,
    enqueue,
    find_candidate,
    least_job,
    least_key,
    push,
    record,
    remove,
)
from cotenant.planning.sweep import package_checksum


@compiled
def _reserve(state: State, job: int) -> bool:
    """Reserve GPUs and CPUs for a job at the earliest future time, and tell if that succeeded.

    It goes through the running jobs in order of their worst-case finish, until enough nodes would
    have exactly the idle GPUs that the job needs. It gives up at the job's timeout.
    """
    job_state = state.jobs[job]
    shape = state.shapes[job_state.shape]
    if not shape.size or count_pieces(shape) > len(state.nodes):
        return False
    full, rest = _forecast_idle(state.nodes, shape, job_state.cpus)
    for position in range(state.counters.running):
        other = state.running[position]
        if state.jobs[other].latest > state.entries[job_state.entry].timeout:
            break
        more_full, more_rest = _forecast_freed(state, other, shape, job_state.cpus)
        full, rest = full + more_full, rest + more_rest
        if full >= shape.full and (rest or not shape.rest):
            _choose_nodes(state, job)
            _toggle_reservation(state, job, state.jobs[other].latest, 1)
            push(state, RESERVATIONS, job, state.jobs[other].latest)
            return True
    return False


@compiled
def _end_reservation(state: State, job: int) -> None:
    """Release the GPUs and CPUs that are reserved for a job."""
    remove(state, RESERVATIONS, job)
    _toggle_reservation(state, job, 0.0, -1)


@compiled
def _suits(node: Any, size: int, cpus: int) -> int:
    """Return 1 if backfill expects a node to have exactly `size` idle GPUs and enough CPUs."""
    return int(node.forecast_count == size and node.forecast_cpus >= cpus)


@compiled
def _count_bits(mask: int) -> int:
    count = 0
    while mask:
        mask &= mask - 1
        count += 1
    return count


@compiled
def _forecast_idle(nodes: Records, shape: Any, cpus: int) -> tuple[int, int]:
    """Reset backfill's forecast of each node's free GPUs and CPUs to what is unreserved and idle.

    Return two counts for the job that is to get a reservation: the nodes that could take its usual
    GPUs per node (`shape.size`), and those that could take its leftover GPUs (`shape.rest`).
    """
    full = rest = 0
    for index in range(len(nodes)):
        node = nodes[index]
        node.forecast_idle = node.idle & ~node.reserved
        node.forecast_count = _count_bits(node.forecast_idle)
        node.forecast_cpus = node.cpus - node.reserved_cpus
        full += _suits(node, shape.size, cpus)
        rest += _suits(node, shape.rest, cpus)
    return full, rest


@compiled
def _forecast_freed(state: State, job: int, shape: Any, cpus: int) -> tuple[int, int]:
    """Add the GPUs and CPUs that a running job will free to backfill's forecast of its nodes.

    Return the change in two counts for the job that is to get a reservation: the nodes that could
    take its usual GPUs per node (`shape.size`), and those that could take its leftover GPUs
    (`shape.rest`).
    """
    job_state = state.jobs[job]
    full = rest = 0
    for index in range(count_pieces(state.shapes[job_state.shape])):
        piece = state.pieces[job_state.first_piece + index]
        node = state.nodes[piece.node]
        full -= _suits(node, shape.size, cpus)
        rest -= _suits(node, shape.rest, cpus)
        node.forecast_cpus += job_state.cpus
        if not job_state.share or _is_last_tenant(state.jobs, first_gpu(state.gpus, piece), job):
            node.forecast_idle |= piece.gpus & ~node.reserved
            node.forecast_count = _count_bits(node.forecast_idle)
        full += _suits(node, shape.size, cpus)
        rest += _suits(node, shape.rest, cpus)
    return full, rest


@compiled
def _is_last_tenant(jobs: Records, gpu: Any, job: int) -> bool:
    """Tell whether a job is the last to leave a shared GPU, going by worst-case finish times."""
    tenant = gpu.first_tenant
    while tenant != NONE and not ends_before(jobs, job, tenant):
        tenant = jobs[tenant].next_tenant
    return bool(tenant == NONE)


@compiled
def _choose_nodes(state: State, job: int) -> None:
    """Choose the nodes and GPUs of a job's reservation, and write them into its piece records.

    A piece is the job's part on one node. Each gets the first node that is forecast to have exactly
    its GPUs idle, and enough CPUs.
    """
    job_state = state.jobs[job]
    shape = state.shapes[job_state.shape]
    for index in range(count_pieces(shape)):
        chosen = 0
        while not _suits(state.nodes[chosen], piece_size(shape, index), job_state.cpus):
            chosen += 1
        piece = state.pieces[job_state.first_piece + index]
        piece.node, piece.gpus = chosen, state.nodes[chosen].forecast_idle
        state.nodes[chosen].forecast_count = NONE


@compiled
def _toggle_reservation(state: State, job: int, start: float, sign: int) -> None:
    """Reserve a job's chosen GPUs and CPUs from `start` if `sign` is 1, or release them if -1."""
    job_state = state.jobs[job]
    for index in range(count_pieces(state.shapes[job_state.shape])):
        piece = state.pieces[job_state.first_piece + index]
        node = state.nodes[piece.node]
        node.reserved ^= piece.gpus
        node.reserved_cpus += sign * job_state.cpus
        # A piece's CPUs are booked once, with its first GPU.
        first_gpu(state.gpus, piece).reserved_cpus += sign * job_state.cpus
        for position in range(state.gpus.shape[1]):
            if piece.gpus >> position & 1:
                state.gpus[piece.node, position].reserved_from = start


@compiled
def _start_in_order(state: State) -> None:
    """Start jobs from the head of the queue until one does not fit."""
    while state.heap_sizes[HEAD] and _try_start(state, least_job(state, HEAD)):
        pass


@compiled
def _start_all_that_fit(state: State) -> None:
    """Start every queued job that fits, in queue order, skipping those known not to fit."""
    for index in range(len(state.shapes)):
        shape = state.shapes[index]
        if state.counters.has_freed:
            shape.cpus_bound = shape.hours_bound = shape.share_bound = math.inf
        shape.next_slot = NONE
        if shape.queued and shape.cpus_bound:
            find_candidate(state, index, shape.first_slot)
    state.counters.has_freed = False
    while True:
        index = _next_shape(state.shapes)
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
    """Start a queued job if there is room, and tell whether it started."""
    job_state = state.jobs[job]
    if not find_room(state, job, job_state.cpus, job_state.longest, job_state.share):
        return False
    dequeue(state, job)
    occupy(state, job)
    record(state, job, STARTED)
    return True


@compiled
def _next_shape(shapes: Records) -> int:
    """Return the shape (group of jobs with equal GPU needs) whose job should be tried next.

    That is the one whose next job that might fit is nearest the head of the queue, or NONE.
    """
    best = NONE
    for index in range(len(shapes)):
        shape = shapes[index]
        if shape.next_slot != NONE and (best == NONE or shape.next_rank < shapes[best].next_rank):
            best = index
    return best


@compiled
def _lower_bounds(state: State, job: int) -> None:
    """Record why a job did not fit, so that similar jobs are skipped until something is freed.

    Each of its needs (CPUs, hours, GPU share) that is too much by itself becomes a bound for the
    jobs with the same GPUs per node. Those that need as much or more are not tried.
    """
    job_state = state.jobs[job]
    shape, backfill = state.shapes[job_state.shape], state.rules.backfill
    if not (job_state.share or backfill) or not find_room(state, job, job_state.cpus, 0.0, 0):
        shape.cpus_bound = state.counters.too_many_cpus
        if not shape.cpus_bound:
            return
    if backfill and not find_room(state, job, 0, job_state.longest, 0):
        shape.hours_bound = job_state.longest
    if job_state.share and not find_room(state, job, 0, 0.0, job_state.share):
        shape.share_bound = job_state.share


@compiled
def _next_time(state: State) -> float:
    """Return the time of the next event, or infinity if none is left."""
    arrived = state.counters.arrived
    time = state.jobs[arrived].arrival if arrived < len(state.jobs) else math.inf
    for heap in (FINISHES, RESERVATIONS, TIMEOUTS, RETURNS):
        time = min(time, least_key(state, heap))
    return time


@compiled
def _is_due(state: State, heap: int) -> bool:
    return bool(least_key(state, heap) <= state.counters.now)


@compiled
def _release(state: State) -> None:
    """Finish the jobs that are due, then start those whose reservation begins."""
    while _is_due(state, FINISHES):
        job = least_job(state, FINISHES)
        vacate(state, job)
        record(state, job, FINISHED)
        state.counters.has_freed = True
    while _is_due(state, RESERVATIONS):
        job = least_job(state, RESERVATIONS)
        _end_reservation(state, job)
        occupy(state, job)
        record(state, job, CLAIMED)
        # A job that needs a fraction had reserved a whole GPU, and the rest is now free.
        state.counters.has_freed = True


@compiled
def _time_out(state: State) -> None:
    """Send the queued jobs whose allowed wait is over to the cloud.

    Under cloud first, a long job's first stay there is a trial of limited length, and it then
    returns to the queue. Any other job runs there to its end.
    """
    while _is_due(state, TIMEOUTS):
        job = least_job(state, TIMEOUTS)
        job_state = state.jobs[job]
        dequeue(state, job)
        if job_state.entry == job and job_state.returns_at < math.inf:
            push(state, RETURNS, job, job_state.returns_at)
            record(state, job, TRIAL)
        else:
            _to_cloud(state, job, TIMED_OUT)


@compiled
def _admit(state: State) -> None:
    """Queue the jobs that arrive now, and those that return unfinished from the cloud.

    An arriving job that may not queue at all is sent straight to the cloud.
    """
    counters, count = state.counters, len(state.jobs)
    while counters.arrived < count and state.jobs[counters.arrived].arrival <= counters.now:
        job = counters.arrived
        counters.arrived += 1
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
    """Start the queued jobs that fit: in strict order, or with the rule `loop` in any position.

    With the rule `backfill`, a blocked job at the head gets a reservation, and later jobs may start
    if they do not delay it.
    """
    if not state.rules.loop:
        _start_in_order(state)
    if state.rules.backfill and state.heap_sizes[HEAD]:
        job = least_job(state, HEAD)
        if _reserve(state, job):
            dequeue(state, job)
            record(state, job, RESERVED)
    if (state.rules.loop or state.rules.backfill) and state.heap_sizes[TIMEOUTS]:
        _start_all_that_fit(state)


@compiled
def _evict(state: State) -> None:
    """Send jobs from the tail of the queue to the cloud while the queue is over its limit."""
    limit = state.rules.queue_limit
    while limit != NONE and state.heap_sizes[TAIL] > limit:
        job = least_job(state, TAIL)
        dequeue(state, job)
        _to_cloud(state, job, EVICTED)


@compiled
def _to_cloud(state: State, job: int, event: int) -> None:
    state.jobs[job].start = state.counters.now
    record(state, job, event)


def _compile(sources: int) -> Callable[[State, int], bool]:
    """Return the compiled event loop, cached under the checksum of the kernel's sources."""

    def advance(state: State, steps: int) -> bool:
        """Process up to `steps` event times, and return False once nothing is left to happen."""
        # A value that is closed over is part of the cache's key.
        _ = sources
        for _step in range(steps):
            state.counters.now = _next_time(state)
            if state.counters.now == math.inf:
                return False
            _release(state)
            _time_out(state)
            _admit(state)
            _schedule(state)
            _evict(state)
        return True

    return njit(cache=True, nogil=True)(advance)


advance = _compile(package_checksum(__file__))
