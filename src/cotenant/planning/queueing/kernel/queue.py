"""The queue. Every entry's rank is known before the run, so nothing is ever sorted.

Binary heaps of jobs from which any job can be taken. Ties go to the lower job number.
"""

import math

from cotenant.planning.queueing.kernel.state import (
    HEAD,
    NONE,
    TAIL,
    TIMEOUTS,
    Records,
    State,
    compiled,
)


@compiled
def least_key(state: State, heap: int) -> float:
    return state.heaps[heap, 0].key if state.heap_sizes[heap] else math.inf


@compiled
def least_job(state: State, heap: int) -> int:
    job: int = state.heaps[heap, 0].job
    return job


@compiled
def push(state: State, heap: int, job: int, key: float) -> None:
    size = state.heap_sizes[heap]
    state.heap_sizes[heap] = size + 1
    _settle(state.heaps[heap], state.heap_places[heap], size + 1, size, job, key)


@compiled
def remove(state: State, heap: int, job: int) -> None:
    size = state.heap_sizes[heap] - 1
    state.heap_sizes[heap] = size
    last, places = state.heaps[heap, size], state.heap_places[heap]
    if last.job != job:
        _settle(state.heaps[heap], places, size, places[job], last.job, last.key)


@compiled
def _settle(items: Records, places: Records, size: int, hole: int, job: int, key: float) -> None:
    """Moves the hole up or down to where the job belongs."""
    while hole:
        parent = (hole - 1) // 2
        if _is_before(items[parent].key, items[parent].job, key, job):
            break
        _put(items, places, hole, items[parent].job, items[parent].key)
        hole = parent
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        left, right = items[child], items[min(child + 1, size - 1)]
        child += _is_before(right.key, right.job, left.key, left.job)
        if _is_before(key, job, items[child].key, items[child].job):
            break
        _put(items, places, hole, items[child].job, items[child].key)
        hole = child
    _put(items, places, hole, job, key)


@compiled
def _is_before(key: float, job: int, other_key: float, other_job: int) -> bool:
    return key < other_key or (key == other_key and job < other_job)


@compiled
def _put(items: Records, places: Records, place: int, job: int, key: float) -> None:
    items[place].key, items[place].job = key, job
    places[job] = place


@compiled
def enqueue(state: State, job: int, entry: int) -> None:
    own, place, rules = state.jobs[job], state.entries[entry], state.rules
    own.entry = entry
    push(state, TIMEOUTS, job, place.timeout)
    if not rules.loop:
        push(state, HEAD, job, float(place.rank))
    if rules.queue_limit != NONE:
        push(state, TAIL, job, -float(place.rank))
    if rules.loop or rules.backfill:
        state.shapes[own.shape].queued += 1
        hours = own.longest if rules.backfill else 0.0
        _set_needs(state.least_needs, place.slot, float(own.cpus), hours, float(own.share))


@compiled
def dequeue(state: State, job: int) -> None:
    own, rules = state.jobs[job], state.rules
    remove(state, TIMEOUTS, job)
    if not rules.loop:
        remove(state, HEAD, job)
    if rules.queue_limit != NONE:
        remove(state, TAIL, job)
    if rules.loop or rules.backfill:
        state.shapes[own.shape].queued -= 1
        _set_needs(state.least_needs, state.entries[own.entry].slot, math.inf, math.inf, math.inf)


@compiled
def find_candidate(state: State, shape: int, first_slot: int) -> None:
    """Sets the shape's next slot and rank: its first queued job that is within its bounds."""
    own, tree = state.shapes[shape], state.least_needs
    own.next_slot = NONE
    leaves = len(tree) // 2
    branch, width = leaves + first_slot, 1
    while branch * width - leaves < own.end_slot:
        if (
            tree[branch, 0] < own.cpus_bound
            and tree[branch, 1] < own.hours_bound
            and tree[branch, 2] < own.share_bound
        ):
            if width == 1:
                own.next_slot = branch - leaves
                own.next_rank = state.entries[state.slot_entries[own.next_slot]].rank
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
    branch = len(tree) // 2 + slot
    while branch:
        if tree[branch, 0] == cpus and tree[branch, 1] == hours and tree[branch, 2] == share:
            return
        tree[branch, 0], tree[branch, 1], tree[branch, 2] = cpus, hours, share
        cpus = min(cpus, tree[branch ^ 1, 0])
        hours = min(hours, tree[branch ^ 1, 1])
        share = min(share, tree[branch ^ 1, 2])
        branch >>= 1
