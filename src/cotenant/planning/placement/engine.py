"""The main placement loop, which offers each pod to the cluster once and finds its best node.

Pods with the same requests have the same shape. Each shape caches its score on every node, and the
best score in each block of nodes. When a shape arrives again, only the nodes that have changed
since are scored again.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.placement.fleet import (
    SOURCES,
    Fleet,
    Pod,
    bind_pod,
    entry_point,
    inlined,
    inlined_early,
    is_feasible,
    kernel,
)
from cotenant.planning.placement.fragmentation import TENANT_LIMIT, Classes, count_losses
from cotenant.planning.placement.model import Floats, Ints
from cotenant.planning.placement.policies import (
    HIGHEST_SCORE,
    Scorer,
    pick_gpus,
    score,
    update_worth,
)

MAX_SCORES = 2**27
NOWHERE = -1
_BLOCK = 64
_NO_FIT = -HIGHEST_SCORE - 1
_NEVER = -1
Scores = NDArray[np.int16]


def cacheable_shapes(nodes: int) -> int:
    """Return how many pod shapes (distinct sets of requests) can have their node scores cached.

    `nodes` is the cluster's size. Any further shape has to score every node each time that it
    arrives.
    """
    return MAX_SCORES // (nodes + _BLOCK)


class ScoreCache(NamedTuple):
    """Cached node scores for each pod shape (set of requests), and the order of node changes.

    The order shows which nodes must be scored again when the next pod of a shape arrives.
    """

    # The scores by shape and node, or by shape and block. Uncached shapes share the last row.
    scores: Scores
    block_best: Scores
    block_ties: Scores
    scored_at: Ints
    # A doubly linked list of the nodes, from the latest change to the oldest. The arrays' last
    # entry is the list's head.
    changed_at: Ints
    older: Ints
    newer: Ints
    # Nodes of one type have the same score until a pod is placed on them.
    type_of: Ints
    type_score: Ints
    type_scored_at: Ints

    @classmethod
    def blank(cls, shapes: int, type_of: Ints) -> Self:
        """Return an empty cache for `shapes` distinct sets of pod requests.

        `type_of` gives each node a number that it shares with the nodes of equal hardware.
        """
        nodes, node_types = len(type_of), type_of.max() + 1
        rows, blocks = min(shapes, cacheable_shapes(nodes)) + 1, -(-nodes // _BLOCK)
        ring = np.arange(nodes + 1)
        return cls(
            np.full((rows, blocks * _BLOCK), _NO_FIT, np.int16),
            np.empty((rows, blocks), np.int16),
            np.empty((rows, blocks), np.int16),
            np.full(rows, _NEVER),
            np.full(nodes + 1, _NEVER),
            np.roll(ring, -1),
            np.roll(ring, 1),
            type_of,
            np.zeros(node_types, np.int64),
            np.full(node_types, _NEVER),
        )


@kernel
def _note_change(cache: ScoreCache, node: int, step: int) -> None:
    """Record that a node changed at this step, by moving it to the front of the change list."""
    older, newer, head = cache.older, cache.newer, len(cache.older) - 1
    older[newer[node]], newer[older[node]] = older[node], newer[node]
    older[node], newer[node] = older[head], head
    newer[older[head]] = node
    older[head] = node
    cache.changed_at[node] = step


@inlined_early
def _refresh_scores(
    cache: ScoreCache, scorer: Scorer, fleet: Fleet, pod: Pod, shape: int, step: int
) -> int:
    """Update the cached node scores for pods with this pod's requests, and return their row.

    `shape` is the index of those requests. Where the cache has a row for them, only nodes that have
    changed since the last such pod are scored again.
    """
    shared_row = len(cache.scores) - 1
    row = min(shape, shared_row)
    since, cache.scored_at[row] = cache.scored_at[row], step
    if since == _NEVER or row == shared_row:
        _score_all(cache, scorer, fleet, pod, row, step)
        return row
    node = cache.older[len(fleet.gpus)]
    while cache.changed_at[node] >= since:
        # Pods never leave, so a node that did not fit never will.
        before = cache.scores[row, node]
        if before != _NO_FIT:
            now = _score_or_no_fit(scorer, fleet, node, pod)
            cache.scores[row, node] = now
            if now != before and max(now, before) >= cache.block_best[row, node // _BLOCK]:
                _update_block_best(cache, row, node // _BLOCK)
        node = cache.older[node]
    return row


@inlined_early
def _score_or_no_fit(scorer: Scorer, fleet: Fleet, node: int, pod: Pod) -> int:
    return score(scorer, fleet, node, pod) if is_feasible(fleet, node, pod) else _NO_FIT


@inlined_early
def _score_all(
    cache: ScoreCache, scorer: Scorer, fleet: Fleet, pod: Pod, row: int, step: int
) -> None:
    """Score every node for a pod into a row of the cache. Identical empty nodes share a score."""
    for node in range(len(fleet.gpus)):
        node_type, is_untouched = cache.type_of[node], cache.changed_at[node] == _NEVER
        if is_untouched and cache.type_scored_at[node_type] == step:
            cache.scores[row, node] = cache.type_score[node_type]
            continue
        now = _score_or_no_fit(scorer, fleet, node, pod)
        cache.scores[row, node] = now
        if is_untouched:
            cache.type_score[node_type], cache.type_scored_at[node_type] = now, step
    for block in range(cache.block_best.shape[1]):
        _update_block_best(cache, row, block)


@inlined
def _update_block_best(cache: ScoreCache, row: int, block: int) -> None:
    """Recompute the best cached score in one block of 64 nodes, and how many of them have it."""
    scores = cache.scores[row, block * _BLOCK :]
    best, ties = _NO_FIT, 0
    for offset in range(_BLOCK):
        best = max(best, scores[offset])
    for offset in range(_BLOCK):
        ties += scores[offset] == best
    cache.block_best[row, block], cache.block_ties[row, block] = best, ties


@kernel
def _best_node(cache: ScoreCache, row: int, draw: float) -> int:
    """Return a node with the highest score in a row of the cache, or NOWHERE if none fits.

    `draw`, from 0 up to 1, chooses among tied nodes. A draw of 0 takes the first.
    """
    bests, block_ties = cache.block_best[row], cache.block_ties[row]
    best, ties = _NO_FIT, 0
    for block in range(len(bests)):
        best = max(best, bests[block])
    if best == _NO_FIT:
        return NOWHERE
    for block in range(len(bests)):
        ties += block_ties[block] * (bests[block] == best)
    to_skip, block = int(draw * ties), 0
    while bests[block] != best or to_skip >= block_ties[block]:
        to_skip -= block_ties[block] * (bests[block] == best)
        block += 1
    node = block * _BLOCK - 1
    while to_skip >= 0:
        node += 1
        to_skip -= cache.scores[row, node] == best
    return node


class Arrivals(NamedTuple):
    """The pods of one run in their order of arrival, with the random numbers for their choices."""

    # The fields of a `Pod`, for each shape.
    shapes: Ints
    # These three have an entry for each step. A draw of 0 takes the first choice.
    shape_of: Ints
    node_draws: Floats
    gpu_draws: Floats


class PlacementLog(NamedTuple):
    """The arrays into which the main loop writes its results."""

    # The node of each step's pod, or NOWHERE.
    node_of: Ints
    # The indexes of the GPUs that the placed pods got, concatenated in order of arrival.
    gpu_indexes: Ints
    # The fragmentation in the units of `counted_losses`: each node's current value, and each step's
    # change.
    losses: Ints
    loss_changes: Ints


@entry_point
def place_all(
    arrivals: Arrivals,
    scorer: Scorer,
    classes: Classes,
    fleet: Fleet,
    cache: ScoreCache,
    log: PlacementLog,
    _sources: int = SOURCES,
) -> None:
    """Place each arriving pod on its best node, if any fits, and write the results to `log`."""
    for node in range(len(fleet.gpus)):
        update_worth(scorer, fleet, node)
    gpus_logged = 0
    for step, shape in enumerate(arrivals.shape_of):
        fields = arrivals.shapes[shape]
        pod = Pod(fields[0], fields[1], fields[2], fields[3], fields[4])
        row = _refresh_scores(cache, scorer, fleet, pod, shape, step)
        node = log.node_of[step] = _best_node(cache, row, arrivals.node_draws[step])
        if node == NOWHERE:
            continue
        pick_gpus(scorer, fleet, node, pod, arrivals.gpu_draws[step])
        for index in range(pod.gpus):
            log.gpu_indexes[gpus_logged] = fleet.picked[index]
            gpus_logged += 1
        change = log.loss_changes[step]
        change[TENANT_LIMIT] = bind_pod(fleet, node, pod) * scorer.pods_covered
        count_losses(
            classes, fleet.model[node], fleet.free_cpu[node], fleet.available_milli[node], change
        )
        for cause in range(TENANT_LIMIT):
            before, log.losses[node, cause] = log.losses[node, cause], change[cause]
            change[cause] -= before
        update_worth(scorer, fleet, node)
        _note_change(cache, node, step)
