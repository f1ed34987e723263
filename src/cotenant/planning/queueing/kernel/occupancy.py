"""Find nodes and GPUs for a job, take them, and free them again.

A job runs as pieces, each on a different node. Jobs that share a GPU slow each other down, so a
job's finish moves whenever a neighbour comes or goes.
"""

from typing import Any

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.queueing.kernel.state import (
    FINISHES,
    FIRST_FIT,
    NONE,
    WORST_FIT,
    Records,
    State,
    compiled,
    push,
    remove,
)

_NO_SCORE = 2**62


@compiled
def count_pieces(shape: Any) -> int:
    """Return how many nodes a job spans, given its `shape`: the record of its GPUs per node."""
    count: int = shape.full + (shape.rest > 0)
    return count


@compiled
def piece_size(shape: Any, piece: int) -> int:
    """Return how many GPUs a job needs on the node that has index `piece` among its nodes."""
    size: int = shape.size if piece < shape.full else shape.rest
    return size


@compiled
def find_room(state: State, job: int, cpus: int, hours: float, share: int) -> bool:
    """Tell whether a job's GPUs fit now, if it needed the given CPUs, hours and GPU share.

    The nodes and GPUs found are written into the job's records in `state.pieces`, but nothing is
    taken yet.
    """
    job_state = state.jobs[job]
    shape, until = state.shapes[job_state.shape], state.counters.now + hours
    state.counters.too_many_cpus = 0
    if shape.is_shared:
        return _find_share(state, state.pieces[job_state.first_piece], cpus, until, share)
    count = count_pieces(shape)
    if count > len(state.nodes) or shape.size * shape.full + shape.rest > state.counters.idle_gpus:
        return False
    state.counters.attempt += 1
    for index in range(count):
        piece = state.pieces[job_state.first_piece + index]
        if not _find_node(state, piece, piece_size(shape, index), cpus, until):
            return False
    return True


@compiled
def _find_node(state: State, piece: Any, size: int, cpus: int, until: float) -> bool:
    """Choose a node with `size` idle GPUs and `cpus` by the packing rule, and tell if one exists.

    The choice is written into `piece`, the record of a job's part on one node.
    """
    packing, attempt = state.rules.packing, state.counters.attempt
    best, best_score, usable, too_many = NONE, _NO_SCORE, 0, 0
    for index in range(len(state.nodes)):
        node = state.nodes[index]
        if node.idle_count < size or node.taken_in == attempt:
            continue
        reserved_soon, idle_count, free_cpus = _room_until(node, state.gpus, index, until)
        score = -idle_count if packing == WORST_FIT else idle_count
        if idle_count < size:
            continue
        too_many = max(too_many, free_cpus + 1)
        if free_cpus >= cpus and score < best_score:
            best, best_score, usable = index, score, node.idle & ~reserved_soon
            if packing == FIRST_FIT:
                break
    if best == NONE:
        state.counters.too_many_cpus = too_many
        return False
    state.nodes[best].taken_in = attempt
    higher = usable
    for _ in range(size):
        higher &= higher - 1
    piece.node, piece.gpus = best, usable ^ higher
    return True


@compiled
def _find_share(state: State, piece: Any, cpus: int, until: float, share: int) -> bool:
    """Choose a GPU with `share` thousandths free by the packing rule, and tell if one exists.

    The node and the GPU are written into the record `piece`.
    """
    packing, best_score = state.rules.packing, _NO_SCORE
    for index in range(len(state.nodes)):
        node = state.nodes[index]
        reserved_soon, idle_count, free_cpus = _room_until(node, state.gpus, index, until)
        usable = (node.idle | node.shared) & ~reserved_soon
        if not usable:
            continue
        if free_cpus < cpus:
            state.counters.too_many_cpus = max(state.counters.too_many_cpus, free_cpus + 1)
            continue
        for position in range(state.gpus.shape[1]):
            gpu = state.gpus[index, position]
            left = WHOLE - gpu.used - share
            if usable >> position & 1 and left >= 0 and gpu.tenants < state.rules.most_tenants:
                score = _share_score(packing, left, idle_count)
                if score < best_score:
                    best_score, piece.node, piece.gpus = score, index, 1 << position
        if packing == FIRST_FIT and best_score != _NO_SCORE:
            break
    return best_score != _NO_SCORE


@compiled
def _share_score(packing: int, left: int, idle_count: int) -> int:
    """Score a GPU for a job that needs a fraction of one. The lowest score wins.

    GPUs are ranked by the thousandths that would be `left`, then by their node's idle GPUs. Worst
    fit prefers the most room, and the other packing rules the least.
    """
    room = left * 64 + idle_count
    return -room if packing == WORST_FIT else room


@compiled
def _room_until(node: Any, gpus: Records, index: int, until: float) -> tuple[int, int, int]:
    """Return what a job that runs until `until` may use of a node, given its reservations.

    The result is the mask of GPUs whose reservation starts too soon, and the numbers of idle GPUs
    and CPUs that remain.
    """
    reserved_soon, idle_count, cpus = 0, node.idle_count, node.cpus
    if node.reserved:
        for position in range(gpus.shape[1]):
            if node.reserved >> position & 1 and gpus[index, position].reserved_from < until:
                reserved_soon |= 1 << position
                idle_count -= node.idle >> position & 1
                cpus -= gpus[index, position].reserved_cpus
    return reserved_soon, idle_count, cpus


@compiled
def occupy(state: State, job: int) -> None:
    """Start a job on the nodes and GPUs that were chosen for it, and schedule its finish."""
    job_state, now = state.jobs[job], state.counters.now
    job_state.start, job_state.finish, job_state.latest = (
        now,
        now + job_state.alone,
        now + job_state.longest,
    )
    _book_pieces(state, job, -1)
    push(state, FINISHES, job, job_state.finish)
    if state.rules.backfill:
        _insert_running(state.running, state.jobs, state.counters.running, job)
    state.counters.running += 1


@compiled
def vacate(state: State, job: int) -> None:
    """End a running job, and free its GPUs and CPUs."""
    remove(state, FINISHES, job)
    _book_pieces(state, job, 1)
    state.counters.running -= 1
    if state.rules.backfill:
        is_past = False
        for position in range(state.counters.running):
            is_past = is_past or state.running[position] == job
            state.running[position] = state.running[position + is_past]


@compiled
def ends_before(jobs: Records, job: int, other: int) -> bool:
    """Tell whether `job` finishes before `other`, if both suffer their worst slowdown.

    On a tie, the job with the lower number is first.
    """
    finish, other_finish = jobs[job].latest, jobs[other].latest
    return bool(finish < other_finish or (finish == other_finish and job < other))


@compiled
def first_gpu(gpus: Records, piece: Any) -> Any:
    """Return the record of the lowest-numbered GPU that a job has on one node (its `piece`)."""
    position = 0
    while not piece.gpus >> position & 1:
        position += 1
    return gpus[piece.node, position]


@compiled
def _book_pieces(state: State, job: int, sign: int) -> None:
    """Take a job's GPUs and CPUs (`sign` is -1), or free them (1)."""
    job_state = state.jobs[job]
    shape = state.shapes[job_state.shape]
    for index in range(count_pieces(shape)):
        piece = state.pieces[job_state.first_piece + index]
        node = state.nodes[piece.node]
        node.cpus += sign * job_state.cpus
        if shape.is_shared:
            if _book_tenant(state, first_gpu(state.gpus, piece), job, sign):
                continue
            node.shared ^= piece.gpus
        node.idle ^= piece.gpus
        node.idle_count += sign * piece_size(shape, index)
        state.counters.idle_gpus += sign * piece_size(shape, index)


@compiled
def _book_tenant(state: State, gpu: Any, job: int, sign: int) -> bool:
    """Add a job to a shared GPU if `sign` is -1, or remove it if 1, and tell if others are on it.

    The tenants' finish times move to match the slowdown for their new number.
    """
    job_state, before = state.jobs[job], gpu.tenants
    gpu.used -= sign * job_state.share
    gpu.tenants -= sign
    if sign > 0:
        _unlink(state.jobs, gpu, job)
    if state.slowdowns[gpu.tenants] != state.slowdowns[before]:
        _rescale_finishes(
            state, gpu.first_tenant, state.slowdowns[gpu.tenants] / state.slowdowns[before]
        )
    if sign < 0:
        job_state.finish = job_state.start + job_state.alone * state.slowdowns[gpu.tenants]
        job_state.next_tenant, gpu.first_tenant = gpu.first_tenant, job
    return bool(min(before, gpu.tenants) > 0)


@compiled
def _unlink(jobs: Records, gpu: Any, job: int) -> None:
    """Remove a job from a GPU's linked list of tenants."""
    tenant = gpu.first_tenant
    if tenant == job:
        gpu.first_tenant = jobs[job].next_tenant
        return
    while jobs[tenant].next_tenant != job:
        tenant = jobs[tenant].next_tenant
    jobs[tenant].next_tenant = jobs[job].next_tenant


@compiled
def _rescale_finishes(state: State, first_tenant: int, factor: float) -> None:
    """Multiply the remaining time of every tenant of a GPU by `factor`."""
    now, tenant = state.counters.now, first_tenant
    while tenant != NONE:
        job_state = state.jobs[tenant]
        # Rounding must not carry a job into a reservation.
        job_state.finish = min(now + (job_state.finish - now) * factor, job_state.latest)
        remove(state, FINISHES, tenant)
        push(state, FINISHES, tenant, job_state.finish)
        tenant = job_state.next_tenant


@compiled
def _insert_running(running: Records, jobs: Records, count: int, job: int) -> None:
    """Insert a job into the list of running jobs, which is sorted by worst-case finish time."""
    position = count
    while position and ends_before(jobs, job, running[position - 1]):
        running[position] = running[position - 1]
        position -= 1
    running[position] = job
