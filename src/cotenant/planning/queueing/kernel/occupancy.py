"""Jobs take and free their pieces. Those that share a GPU change one another's speed.

Finds nodes and GPUs for a job, and writes them into its pieces. Nothing is taken yet.
"""

from typing import Any

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.queueing.kernel.queue import push, remove
from cotenant.planning.queueing.kernel.state import (
    FINISHES,
    FIRST_FIT,
    NONE,
    WORST_FIT,
    Records,
    State,
    compiled,
)

_NO_SCORE = 2**62


@compiled
def count_pieces(shape: Any) -> int:
    count: int = shape.full + (shape.rest > 0)
    return count


@compiled
def piece_size(shape: Any, piece: int) -> int:
    size: int = shape.size if piece < shape.full else shape.rest
    return size


@compiled
def find_room(state: State, job: int, cpus: int, hours: float, share: int) -> bool:
    """For a job of this one's shape with these needs."""
    own = state.jobs[job]
    shape, until = state.shapes[own.shape], state.tally.now + hours
    state.tally.too_many_cpus = 0
    if shape.is_shared:
        return _find_share(state, state.pieces[own.first_piece], cpus, until, share)
    count = count_pieces(shape)
    if count > len(state.nodes) or shape.size * shape.full + shape.rest > state.tally.idle_gpus:
        return False
    state.tally.attempt += 1
    for index in range(count):
        piece = state.pieces[own.first_piece + index]
        if not _find_node(state, piece, piece_size(shape, index), cpus, until):
            return False
    return True


@compiled
def _find_node(state: State, piece: Any, size: int, cpus: int, until: float) -> bool:
    packing, attempt = state.rules.packing, state.tally.attempt
    best, best_score, usable, too_many = NONE, _NO_SCORE, 0, 0
    for index in range(len(state.nodes)):
        node = state.nodes[index]
        if node.idle_count < size or node.taken_in == attempt:
            continue
        barred, idle_count, free_cpus = _room_until(node, state.gpus, index, until)
        score = -idle_count if packing == WORST_FIT else idle_count
        if idle_count < size:
            continue
        too_many = max(too_many, free_cpus + 1)
        if free_cpus >= cpus and score < best_score:
            best, best_score, usable = index, score, node.idle & ~barred
            if packing == FIRST_FIT:
                break
    if best == NONE:
        state.tally.too_many_cpus = too_many
        return False
    state.nodes[best].taken_in = attempt
    higher = usable
    for _ in range(size):
        higher &= higher - 1
    piece.node, piece.gpus = best, usable ^ higher
    return True


@compiled
def _find_share(state: State, piece: Any, cpus: int, until: float, share: int) -> bool:
    packing, best_score = state.rules.packing, _NO_SCORE
    for index in range(len(state.nodes)):
        node = state.nodes[index]
        barred, idle_count, free_cpus = _room_until(node, state.gpus, index, until)
        usable = (node.idle | node.shared) & ~barred
        if not usable:
            continue
        if free_cpus < cpus:
            state.tally.too_many_cpus = max(state.tally.too_many_cpus, free_cpus + 1)
            continue
        for place in range(state.gpus.shape[1]):
            gpu = state.gpus[index, place]
            left = WHOLE - gpu.used - share
            if usable >> place & 1 and left >= 0 and gpu.tenants < state.rules.most_tenants:
                score = _share_score(packing, left, idle_count)
                if score < best_score:
                    best_score, piece.node, piece.gpus = score, index, 1 << place
        if packing == FIRST_FIT and best_score != _NO_SCORE:
            break
    return best_score != _NO_SCORE


@compiled
def _share_score(packing: int, left: int, idle_count: int) -> int:
    """The GPU's room decides, then the node's."""
    room = left * 64 + idle_count
    return -room if packing == WORST_FIT else room


@compiled
def _room_until(node: Any, gpus: Records, index: int, until: float) -> tuple[int, int, int]:
    """The GPUs whose reservation starts too soon, and the idle GPUs and CPUs that this leaves."""
    barred, idle_count, cpus = 0, node.idle_count, node.cpus
    if node.reserved:
        for place in range(gpus.shape[1]):
            if node.reserved >> place & 1 and gpus[index, place].reserved_from < until:
                barred |= 1 << place
                idle_count -= node.idle >> place & 1
                cpus -= gpus[index, place].reserved_cpus
    return barred, idle_count, cpus


@compiled
def occupy(state: State, job: int) -> None:
    own, now = state.jobs[job], state.tally.now
    own.start, own.finish, own.latest = now, now + own.alone, now + own.longest
    _shift_pieces(state, job, -1)
    push(state, FINISHES, job, own.finish)
    if state.rules.backfill:
        _insert_running(state.running, state.jobs, state.tally.running, job)
    state.tally.running += 1


@compiled
def vacate(state: State, job: int) -> None:
    remove(state, FINISHES, job)
    _shift_pieces(state, job, 1)
    state.tally.running -= 1
    if state.rules.backfill:
        is_past = False
        for place in range(state.tally.running):
            is_past = is_past or state.running[place] == job
            state.running[place] = state.running[place + is_past]


@compiled
def ends_before(jobs: Records, job: int, other: int) -> bool:
    mine, theirs = jobs[job].latest, jobs[other].latest
    return bool(mine < theirs or (mine == theirs and job < other))


@compiled
def first_gpu(gpus: Records, piece: Any) -> Any:
    place = 0
    while not piece.gpus >> place & 1:
        place += 1
    return gpus[piece.node, place]


@compiled
def _shift_pieces(state: State, job: int, sign: int) -> None:
    """`sign` is that of the change in what is free."""
    own = state.jobs[job]
    shape = state.shapes[own.shape]
    for index in range(count_pieces(shape)):
        piece = state.pieces[own.first_piece + index]
        node = state.nodes[piece.node]
        node.cpus += sign * own.cpus
        if shape.is_shared:
            if _shift_tenant(state, first_gpu(state.gpus, piece), job, sign):
                continue
            node.shared ^= piece.gpus
        node.idle ^= piece.gpus
        node.idle_count += sign * piece_size(shape, index)
        state.tally.idle_gpus += sign * piece_size(shape, index)


@compiled
def _shift_tenant(state: State, gpu: Any, job: int, sign: int) -> bool:
    """Whether the job has neighbours."""
    own, before = state.jobs[job], gpu.tenants
    gpu.used -= sign * own.share
    gpu.tenants -= sign
    if sign > 0:
        _unlink(state.jobs, gpu, job)
    if state.slowdowns[gpu.tenants] != state.slowdowns[before]:
        _stretch(state, gpu.first_tenant, state.slowdowns[gpu.tenants] / state.slowdowns[before])
    if sign < 0:
        own.finish = own.start + own.alone * state.slowdowns[gpu.tenants]
        own.next_tenant, gpu.first_tenant = gpu.first_tenant, job
    return bool(min(before, gpu.tenants) > 0)


@compiled
def _unlink(jobs: Records, gpu: Any, job: int) -> None:
    tenant = gpu.first_tenant
    if tenant == job:
        gpu.first_tenant = jobs[job].next_tenant
        return
    while jobs[tenant].next_tenant != job:
        tenant = jobs[tenant].next_tenant
    jobs[tenant].next_tenant = jobs[job].next_tenant


@compiled
def _stretch(state: State, first_tenant: int, factor: float) -> None:
    now, tenant = state.tally.now, first_tenant
    while tenant != NONE:
        own = state.jobs[tenant]
        # Rounding must not carry a job into a reservation.
        own.finish = min(now + (own.finish - now) * factor, own.latest)
        remove(state, FINISHES, tenant)
        push(state, FINISHES, tenant, own.finish)
        tenant = own.next_tenant


@compiled
def _insert_running(running: Records, jobs: Records, count: int, job: int) -> None:
    place = count
    while place and ends_before(jobs, job, running[place - 1]):
        running[place] = running[place - 1]
        place -= 1
    running[place] = job
