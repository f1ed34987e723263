"""Offers each pod once to the cluster.

Finds a pod's best node without scoring every node.

Each shape of pod keeps its score on every node, and the best of each block of nodes. When the
shape comes again, only the nodes that have changed since are scored anew.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.placement.fleet import (
    SOURCES,
    Fleet,
    Pod,
    entry,
    inlined,
    is_feasible,
    kernel,
    seat,
    spliced,
)
from cotenant.planning.placement.fragmentation import TENANT_LIMIT, Classes, count_losses
from cotenant.planning.placement.model import Floats, Ints
from cotenant.planning.placement.policies import HIGHEST_SCORE, Rule, pick_gpus, score, weigh

MAX_SCORES = 2**27
NOWHERE = -1
_BLOCK = 64
_NO_FIT = -HIGHEST_SCORE - 1
_NEVER = -1
Scores = NDArray[np.int16]


def shapes_kept(nodes: int) -> int:
    """Any further shape has to score every node each time."""
    return MAX_SCORES // (nodes + _BLOCK)


class Ranking(NamedTuple):
    # By shape and node, or block. The shapes that are not kept take turns in the last row.
    scores: Scores
    block_best: Scores
    block_ties: Scores
    scored_at: Ints
    # By node: a list linked from the latest change to the oldest. Its head is the last entry.
    changed_at: Ints
    older: Ints
    newer: Ints
    # Nodes of one build score alike until they are touched.
    build_of: Ints
    build_score: Ints
    build_scored_at: Ints

    @classmethod
    def blank(cls, shapes: int, build_of: Ints) -> Self:
        nodes, builds = len(build_of), build_of.max() + 1
        rows, blocks = min(shapes, shapes_kept(nodes)) + 1, -(-nodes // _BLOCK)
        ring = np.arange(nodes + 1)
        return cls(
            np.full((rows, blocks * _BLOCK), _NO_FIT, np.int16),
            np.empty((rows, blocks), np.int16),
            np.empty((rows, blocks), np.int16),
            np.full(rows, _NEVER),
            np.full(nodes + 1, _NEVER),
            np.roll(ring, -1),
            np.roll(ring, 1),
            build_of,
            np.zeros(builds, np.int64),
            np.full(builds, _NEVER),
        )


@kernel
def note_change(ranking: Ranking, node: int, step: int) -> None:
    older, newer, head = ranking.older, ranking.newer, len(ranking.older) - 1
    older[newer[node]], newer[older[node]] = older[node], newer[node]
    older[node], newer[node] = older[head], head
    newer[older[head]] = node
    older[head] = node
    ranking.changed_at[node] = step


@spliced
def refresh(ranking: Ranking, rule: Rule, fleet: Fleet, pod: Pod, shape: int, step: int) -> int:
    """Brings the shape's scores up to date, and returns their row."""
    shared_row = len(ranking.scores) - 1
    row = min(shape, shared_row)
    since, ranking.scored_at[row] = ranking.scored_at[row], step
    if since == _NEVER or row == shared_row:
        _score_all(ranking, rule, fleet, pod, row, step)
        return row
    node = ranking.older[len(fleet.gpus)]
    while ranking.changed_at[node] >= since:
        # Pods never leave, so a node that did not fit never will.
        before = ranking.scores[row, node]
        if before != _NO_FIT:
            now = _score_or_no_fit(rule, fleet, node, pod)
            ranking.scores[row, node] = now
            if now != before and max(now, before) >= ranking.block_best[row, node // _BLOCK]:
                _sum_up(ranking, row, node // _BLOCK)
        node = ranking.older[node]
    return row


@spliced
def _score_or_no_fit(rule: Rule, fleet: Fleet, node: int, pod: Pod) -> int:
    return score(rule, fleet, node, pod) if is_feasible(fleet, node, pod) else _NO_FIT


@spliced
def _score_all(ranking: Ranking, rule: Rule, fleet: Fleet, pod: Pod, row: int, step: int) -> None:
    for node in range(len(fleet.gpus)):
        build, is_untouched = ranking.build_of[node], ranking.changed_at[node] == _NEVER
        if is_untouched and ranking.build_scored_at[build] == step:
            ranking.scores[row, node] = ranking.build_score[build]
            continue
        now = _score_or_no_fit(rule, fleet, node, pod)
        ranking.scores[row, node] = now
        if is_untouched:
            ranking.build_score[build], ranking.build_scored_at[build] = now, step
    for block in range(ranking.block_best.shape[1]):
        _sum_up(ranking, row, block)


@inlined
def _sum_up(ranking: Ranking, row: int, block: int) -> None:
    scores = ranking.scores[row, block * _BLOCK :]
    best, ties = _NO_FIT, 0
    for place in range(_BLOCK):
        best = max(best, scores[place])
    for place in range(_BLOCK):
        ties += scores[place] == best
    ranking.block_best[row, block], ranking.block_ties[row, block] = best, ties


@kernel
def best_node(ranking: Ranking, row: int, draw: float) -> int:
    """`draw`, from 0 up to 1, chooses among the best; 0 takes the first."""
    bests, block_ties = ranking.block_best[row], ranking.block_ties[row]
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
        to_skip -= ranking.scores[row, node] == best
    return node


class Offers(NamedTuple):
    # By shape: the fields of a `Pod`.
    shapes: Ints
    # By step. A draw of 0 takes the first choice.
    shape_of: Ints
    node_draws: Floats
    gpu_draws: Floats


class Ledger(NamedTuple):
    # By step.
    node_of: Ints
    # The GPUs of the placed pods, one pod's after another's.
    seats: Ints
    # As `counted_losses` has them: by node as they stand, and by step what it changed.
    losses: Ints
    loss_changes: Ints


@entry
def offer_all(
    offers: Offers,
    rule: Rule,
    classes: Classes,
    fleet: Fleet,
    ranking: Ranking,
    ledger: Ledger,
    _sources: int = SOURCES,
) -> None:
    for node in range(len(fleet.gpus)):
        weigh(rule, fleet, node)
    seated = 0
    for step, shape in enumerate(offers.shape_of):
        fields = offers.shapes[shape]
        pod = Pod(fields[0], fields[1], fields[2], fields[3], fields[4])
        row = refresh(ranking, rule, fleet, pod, shape, step)
        node = ledger.node_of[step] = best_node(ranking, row, offers.node_draws[step])
        if node == NOWHERE:
            continue
        pick_gpus(rule, fleet, node, pod, offers.gpu_draws[step])
        for place in range(pod.gpus):
            ledger.seats[seated] = fleet.picked[place]
            seated += 1
        change = ledger.loss_changes[step]
        change[TENANT_LIMIT] = seat(fleet, node, pod) * rule.pods_covered
        count_losses(
            classes, fleet.model[node], fleet.free_cpu[node], fleet.open_milli[node], change
        )
        for cause in range(TENANT_LIMIT):
            before, ledger.losses[node, cause] = ledger.losses[node, cause], change[cause]
            change[cause] -= before
        weigh(rule, fleet, node)
        note_change(ranking, node, step)
