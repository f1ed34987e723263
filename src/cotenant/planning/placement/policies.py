"""Each policy's score for a pod on a node, and its choice of GPUs there.

Our own policy: what a node is worth, as the GPU share that it will yet put to use.
"""

from math import exp, floor
from typing import NamedTuple, Self

import numpy as np

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.fleet import (
    Fleet,
    Pod,
    count_fitting,
    inlined,
    is_sharing,
    kernel,
    kind_of,
    list_left,
    open_total,
    pick_any,
    pick_tightest,
    spliced,
)
from cotenant.planning.placement.fragmentation import Classes, UsableTable, classes_within, usable
from cotenant.planning.placement.model import Floats, Ints


class Weights(NamedTuple):
    """Tuned on the trace's `default` list, except `scarcity`, on which it has no bearing."""

    # A gap is offered so many pods, and leans so much toward those that fill it well.
    offers: float = 50.0
    choosiness: float = 2.0
    # The fill is lost this many times over on a node with no CPU; the loss decays with its CPU.
    starving: float = 2.0
    cpu_decay: float = 4.6
    # Of FGD's own measure.
    usable: float = 0.25
    # Of the square of the untouched GPUs, which keeps them together for large pods.
    whole_nodes: float = 1.3
    scarcity: float = 0.5


class Outlook(NamedTuple):
    weights: Weights
    # By a GPU's free share: how much of it is likely to be filled.
    fill_milli: Floats
    # By model: what a share of it is worth to the pods that have no other choice.
    scarcity: Floats
    cpu_per_gpu: float
    gpu_pods: int

    @classmethod
    def of(cls, classes: Classes, gpus_by_model: Floats, weights: Weights) -> Self:
        """`classes` are those that want a GPU."""
        demand = classes.counts * classes.gpus * classes.gpu_milli
        return cls(
            weights,
            _likely_fill(classes, weights),
            weights.scarcity * _pressure(classes, gpus_by_model) ** 2,
            max(float(classes.counts @ classes.cpu_milli), 1.0) / max(int(demand.sum()), 1),
            max(int(classes.counts.sum()), 1),
        )


def _likely_fill(classes: Classes, weights: Weights) -> Floats:
    fill = np.zeros(WHOLE + 1)
    wanted = np.bincount(classes.gpu_milli, classes.counts * classes.gpus)
    sizes = np.flatnonzero(wanted)
    smallest = sizes.min(initial=WHOLE + 1)
    # No gap depends on one that is less than the smallest pod below it.
    for start in range(smallest, WHOLE + 1, smallest):
        gaps = np.arange(start, min(start + smallest, WHOLE + 1))[:, None]
        chances = (sizes <= gaps) * wanted[sizes] / wanted.sum()
        filled = np.minimum(sizes + fill[np.maximum(gaps - sizes, 0)], gaps)
        liking = chances * np.exp(weights.choosiness * (filled - gaps) / WHOLE)
        is_ever_met = 1 - np.maximum(1 - chances.sum(axis=1), 0) ** weights.offers
        fill[gaps[:, 0]] = is_ever_met * np.average(filled, axis=1, weights=liking)
    return fill


def _pressure(classes: Classes, gpus_by_model: Floats) -> Floats:
    """By model: how much of it the choosy pods would take in a full cluster, spread evenly."""
    demand = classes.counts * classes.gpus * classes.gpu_milli
    reach = gpus_by_model @ classes.accepts / gpus_by_model.sum()
    is_choosy = (reach > 0) & (reach < 1)
    load = demand[is_choosy] / max(demand.sum(), 1) / reach[is_choosy]
    pressure: Floats = classes.accepts[:, is_choosy] @ load
    return np.minimum(pressure, 1.0)


@inlined
def likely_use(outlook: Outlook, model: int, free_cpu: int, shares: Ints, usable: int) -> float:
    """In thousandths of a GPU."""
    weights, fill, free, untouched = outlook.weights, 0.0, 0, 0
    for share in shares:
        fill += outlook.fill_milli[share]
        free += share
        untouched += share == WHOLE
    worth = weights.usable * usable / outlook.gpu_pods + weights.whole_nodes * untouched**2
    if fill > 0:
        cpu_cover = free_cpu / (outlook.cpu_per_gpu * fill)
        worth += fill * (1 - weights.starving * exp(-weights.cpu_decay * cpu_cover))
    return worth + float(outlook.scarcity[model]) * free


# In the order of `spec.place_options.POLICIES`.
RANDOM, DOTPROD, CLUSTERING, PACKING, BESTFIT, FGD, LEASTWASTE = range(7)
# Scores are held in 16 bits.
HIGHEST_SCORE = 2**15 - 1
# The largest node of the trace, by which the published scores are scaled.
CPU_SCALE, GPU_SCALE = 128_000, 8_000
# So that a score which is whole on paper is not rounded down past it.
_FLOAT_SLACK = 1e-11


class Rule(NamedTuple):
    policy: int
    # FGD's highest score, 100 as published.
    fgd_steps: int
    cpu_scale: int
    gpu_scale: int
    # That the typical pods stand for.
    pods_covered: int
    table: UsableTable
    outlook: Outlook


@kernel
def score(rule: Rule, fleet: Fleet, node: int, pod: Pod) -> int:
    """Of a feasible node. FGD and leastwaste leave their choice of GPUs in `fleet.picked`."""
    if rule.policy >= FGD:
        return _best_descent(rule, fleet, node, pod)
    if rule.policy in (DOTPROD, BESTFIT):
        return _by_room(rule, fleet, node, pod)
    if rule.policy == RANDOM or pod.gpus == 0:
        return 0
    if rule.policy == CLUSTERING:
        return _clustering(rule, fleet, node, pod)
    return _packing(fleet, node, pod)


@spliced
def pick_gpus(rule: Rule, fleet: Fleet, node: int, pod: Pod, draw: float) -> None:
    if rule.policy >= FGD:
        score(rule, fleet, node, pod)
    elif rule.policy == RANDOM and is_sharing(pod):
        pick_any(fleet, node, pod, draw)
    else:
        pick_tightest(fleet, node, pod)


@kernel
def weigh(rule: Rule, fleet: Fleet, node: int) -> None:
    """Needed at the start, and after each change of the node."""
    if rule.policy >= FGD:
        within = classes_within(rule.table, fleet.free_cpu[node])
        fleet.worth[node] = _worth_after(rule, fleet, node, Pod(0, 0, 0, 0, 0), within)


@inlined
def _by_room(rule: Rule, fleet: Fleet, node: int, pod: Pod) -> int:
    cpu, cpu_asked = fleet.free_cpu[node] / rule.cpu_scale, pod.cpu_milli / rule.cpu_scale
    gpu = open_total(fleet, node) / rule.gpu_scale
    gpu_asked = pod.gpus * pod.gpu_milli / rule.gpu_scale
    if rule.policy == DOTPROD:
        room = cpu * cpu_asked + gpu * gpu_asked
    else:
        room = cpu - cpu_asked + gpu - gpu_asked
    return floor(float(100 - 50 * room + _FLOAT_SLACK))


@inlined
def _clustering(rule: Rule, fleet: Fleet, node: int, pod: Pod) -> int:
    kinds = 0
    for is_hosted in fleet.hosted[node]:
        kinds += is_hosted
    if fleet.hosted[node, kind_of(pod)]:
        base = 75 if kinds == 1 else 50
    else:
        base = 25 if kinds == 0 else 0
    return base + 25 * (rule.gpu_scale - open_total(fleet, node)) // rule.gpu_scale


@inlined
def _packing(fleet: Fleet, node: int, pod: Pod) -> int:
    untouched = count_fitting(fleet, node, WHOLE)
    if untouched == fleet.gpus[node]:
        return 33 - untouched
    opened = pod.gpus - (count_fitting(fleet, node, pod.gpu_milli) - untouched)
    if opened > 0:
        return 50 - opened
    pick_tightest(fleet, node, pod)
    return 100 - int(fleet.open_milli[node, fleet.picked[0]]) // 100


@spliced
def _best_descent(rule: Rule, fleet: Fleet, node: int, pod: Pod) -> int:
    within = classes_within(rule.table, fleet.free_cpu[node] - pod.cpu_milli)
    if not is_sharing(pod):
        pick_tightest(fleet, node, pod)
        return _descent(rule, fleet, node, pod, within)
    best, best_gpu, has_tried_untouched = -HIGHEST_SCORE - 1, 0, False
    for gpu in range(fleet.gpus[node]):
        share = fleet.open_milli[node, gpu]
        if share >= pod.gpu_milli and not (share == WHOLE and has_tried_untouched):
            has_tried_untouched |= share == WHOLE
            fleet.picked[0] = gpu
            found = _descent(rule, fleet, node, pod, within)
            if found > best:
                best, best_gpu = found, gpu
    fleet.picked[0] = best_gpu
    return best


@inlined
def _descent(rule: Rule, fleet: Fleet, node: int, pod: Pod, within: int) -> int:
    gain = _worth_after(rule, fleet, node, pod, within) - float(fleet.worth[node])
    taken = pod.gpus * pod.gpu_milli
    if rule.policy == FGD:
        fall = taken + gain / rule.pods_covered
        return floor(rule.fgd_steps / (1 + exp(-fall / WHOLE)))
    return max(-HIGHEST_SCORE, min(floor(taken + gain + 0.5), HIGHEST_SCORE))


@inlined
def _worth_after(rule: Rule, fleet: Fleet, node: int, pod: Pod, within: int) -> float:
    shares, model = fleet.left[: list_left(fleet, node, pod)], fleet.model[node]
    of_use = usable(rule.table, model, within, shares)
    if rule.policy == FGD:
        return float(of_use)
    return likely_use(rule.outlook, model, fleet.free_cpu[node] - pod.cpu_milli, shares, of_use)
