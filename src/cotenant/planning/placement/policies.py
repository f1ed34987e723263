"""The placement policies: how each one scores a node for a pod, and which GPUs it picks there.

All but leastwaste are from the FGD paper. Leastwaste is cotenant's: it values a node by the GPU
share that the node is likely to put to use later, and picks the node that loses the least value.
"""

from math import exp, floor
from typing import NamedTuple, Self

import numpy as np

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement.fleet import (
    Fleet,
    Pod,
    available_total,
    count_fitting,
    inlined,
    inlined_early,
    is_sharing,
    kernel,
    kind_of,
    list_shares_left,
    pick_any,
    pick_tightest,
)
from cotenant.planning.placement.fragmentation import Classes, UsableTable, classes_within, usable
from cotenant.planning.placement.model import Floats, Ints

# These are in the order of `options.POLICIES`.
RANDOM, DOTPROD, CLUSTERING, PACKING, BESTFIT, FGD, LEASTWASTE = range(7)
# Scores are held in 16 bits.
HIGHEST_SCORE = 2**15 - 1
# The largest node of Alibaba's GPU trace, by which the published scores are scaled.
CPU_SCALE, GPU_SCALE = 128_000, 8_000
# This keeps rounding errors from taking an exactly whole score down to the next lower one.
_FLOAT_SLACK = 1e-11


class Weights(NamedTuple):
    """The parameters of the leastwaste policy.

    They were tuned on the `default` pod list of Alibaba's trace, except for `scarcity`, which has
    no effect on that list.
    """

    # A GPU's free share is assumed to be tried by `offers` future pods. `choosiness` is how
    # strongly the pods that would fill it tightly are favoured.
    offers: float = 50.0
    choosiness: float = 2.0
    # A node with no free CPU is penalised by `starving` times the GPU share that it would be
    # expected to fill. The penalty decays exponentially with free CPU, at the rate `cpu_decay`.
    starving: float = 2.0
    cpu_decay: float = 4.6
    # The weight of FGD's measure of usable capacity.
    usable: float = 0.25
    # The weight of the squared number of unused GPUs, which keeps them together for large pods.
    whole_nodes: float = 1.3
    scarcity: float = 0.5


class DemandForecast(NamedTuple):
    """What the leastwaste policy expects of future pods, going by the workload's commonest ones."""

    weights: Weights
    # For each free share of a GPU, how many thousandths are likely to be filled.
    fill_milli: Floats
    # For each GPU model, what a share of it is worth to the pods that accept few others.
    scarcity: Floats
    cpu_per_gpu: float
    gpu_pods: int

    @classmethod
    def of(cls, classes: Classes, gpus_by_model: Floats, weights: Weights) -> Self:
        """Build the forecast of future demand from the workload's commonest GPU pod requests."""
        demand = classes.counts * classes.gpus * classes.gpu_milli
        return cls(
            weights,
            _likely_fill(classes, weights),
            weights.scarcity * _model_pressure(classes, gpus_by_model) ** 2,
            max(float(classes.counts @ classes.cpu_milli), 1.0) / max(int(demand.sum()), 1),
            max(int(classes.counts.sum()), 1),
        )


def _likely_fill(classes: Classes, weights: Weights) -> Floats:
    """Return how many thousandths of a GPU future pods will likely fill, for each size of gap.

    A gap is a GPU's free share, from 0 to 1000 thousandths.
    """
    fill = np.zeros(WHOLE + 1)
    wanted = np.bincount(classes.gpu_milli, classes.counts * classes.gpus)
    sizes = np.flatnonzero(wanted)
    smallest = sizes.min(initial=WHOLE + 1)
    # A gap's fill depends only on gaps at least one smallest pod below it, so that many gaps can be
    # computed at once.
    for start in range(smallest, WHOLE + 1, smallest):
        gaps = np.arange(start, min(start + smallest, WHOLE + 1))[:, None]
        chances = (sizes <= gaps) * wanted[sizes] / wanted.sum()
        filled = np.minimum(sizes + fill[np.maximum(gaps - sizes, 0)], gaps)
        preference = chances * np.exp(weights.choosiness * (filled - gaps) / WHOLE)
        is_ever_met = 1 - np.maximum(1 - chances.sum(axis=1), 0) ** weights.offers
        fill[gaps[:, 0]] = is_ever_met * np.average(filled, axis=1, weights=preference)
    return fill


def _model_pressure(classes: Classes, gpus_by_model: Floats) -> Floats:
    """Return the fraction of each GPU model taken by the pods that accept only some models.

    This assumes a full cluster, with each pod spread evenly over the models that it accepts.
    """
    demand = classes.counts * classes.gpus * classes.gpu_milli
    reach = gpus_by_model @ classes.accepts / gpus_by_model.sum()
    is_restricted = (reach > 0) & (reach < 1)
    load = demand[is_restricted] / max(demand.sum(), 1) / reach[is_restricted]
    pressure: Floats = classes.accepts[:, is_restricted] @ load
    return np.minimum(pressure, 1.0)


@inlined
def _likely_use(
    forecast: DemandForecast, model: int, free_cpu: int, shares: Ints, usable: int
) -> float:
    """Return how much of a node future pods will likely use, in thousandths of a GPU.

    This is the node's value under the leastwaste policy.
    """
    weights, fill, free, untouched = forecast.weights, 0.0, 0, 0
    for share in shares:
        fill += forecast.fill_milli[share]
        free += share
        untouched += share == WHOLE
    worth = weights.usable * usable / forecast.gpu_pods + weights.whole_nodes * untouched**2
    if fill > 0:
        cpu_cover = free_cpu / (forecast.cpu_per_gpu * fill)
        worth += fill * (1 - weights.starving * exp(-weights.cpu_decay * cpu_cover))
    return worth + float(forecast.scarcity[model]) * free


class Scorer(NamedTuple):
    """A policy with everything that it needs to score nodes."""

    policy: int
    # FGD's highest score, 100 as published.
    fgd_steps: int
    cpu_scale: int
    gpu_scale: int
    # The number of pods that the typical classes stand for.
    pods_covered: int
    table: UsableTable
    forecast: DemandForecast


@kernel
def score(scorer: Scorer, fleet: Fleet, node: int, pod: Pod) -> int:
    """Return the policy's score for a pod on a node that it fits. Higher is better.

    FGD and leastwaste also leave their choice of GPUs in `fleet.picked`.
    """
    if scorer.policy >= FGD:
        return _best_descent(scorer, fleet, node, pod)
    if scorer.policy in (DOTPROD, BESTFIT):
        return _score_by_free_room(scorer, fleet, node, pod)
    if scorer.policy == RANDOM or pod.gpus == 0:
        return 0
    if scorer.policy == CLUSTERING:
        return _score_clustering(scorer, fleet, node, pod)
    return _score_packing(fleet, node, pod)


@inlined_early
def pick_gpus(scorer: Scorer, fleet: Fleet, node: int, pod: Pod, draw: float) -> None:
    """Write the policy's choice of GPUs for a pod on a node into `fleet.picked`."""
    if scorer.policy >= FGD:
        score(scorer, fleet, node, pod)
    elif scorer.policy == RANDOM and is_sharing(pod):
        pick_any(fleet, node, pod, draw)
    else:
        pick_tightest(fleet, node, pod)


@kernel
def update_worth(scorer: Scorer, fleet: Fleet, node: int) -> None:
    """Store in `fleet.worth` how useful a node's free GPU capacity is to future pods.

    Only the FGD and leastwaste policies use this value. It is needed at the start and after each
    change to the node.
    """
    if scorer.policy >= FGD:
        within = classes_within(scorer.table, fleet.free_cpu[node])
        fleet.worth[node] = _worth_after(scorer, fleet, node, Pod(0, 0, 0, 0, 0), within)


@inlined
def _score_by_free_room(scorer: Scorer, fleet: Fleet, node: int, pod: Pod) -> int:
    """Return the dotprod or bestfit score, which favours nodes with little CPU and GPU free."""
    cpu, cpu_asked = fleet.free_cpu[node] / scorer.cpu_scale, pod.cpu_milli / scorer.cpu_scale
    gpu = available_total(fleet, node) / scorer.gpu_scale
    gpu_asked = pod.gpus * pod.gpu_milli / scorer.gpu_scale
    if scorer.policy == DOTPROD:
        room = cpu * cpu_asked + gpu * gpu_asked
    else:
        room = cpu - cpu_asked + gpu - gpu_asked
    return floor(float(100 - 50 * room + _FLOAT_SLACK))


@inlined
def _score_clustering(scorer: Scorer, fleet: Fleet, node: int, pod: Pod) -> int:
    """Return the clustering policy's score, which favours nodes that host only similar pods.

    Pods are similar if they ask for equally many whole GPUs, or all ask for a fraction of one.
    """
    kinds = 0
    for is_hosted in fleet.hosted[node]:
        kinds += is_hosted
    if fleet.hosted[node, kind_of(pod)]:
        base = 75 if kinds == 1 else 50
    else:
        base = 25 if kinds == 0 else 0
    return base + 25 * (scorer.gpu_scale - available_total(fleet, node)) // scorer.gpu_scale


@inlined
def _score_packing(fleet: Fleet, node: int, pod: Pod) -> int:
    """Return the packing score, which favours used GPUs, then used nodes, then empty nodes."""
    untouched = count_fitting(fleet, node, WHOLE)
    if untouched == fleet.gpus[node]:
        return 33 - untouched
    opened = pod.gpus - (count_fitting(fleet, node, pod.gpu_milli) - untouched)
    if opened > 0:
        return 50 - opened
    pick_tightest(fleet, node, pod)
    return 100 - int(fleet.available_milli[node, fleet.picked[0]]) // 100


@inlined_early
def _best_descent(scorer: Scorer, fleet: Fleet, node: int, pod: Pod) -> int:
    """Return the FGD or leastwaste score of a pod's best GPUs on a node, and pick those GPUs.

    The choice is written to `fleet.picked`.
    """
    within = classes_within(scorer.table, fleet.free_cpu[node] - pod.cpu_milli)
    if not is_sharing(pod):
        pick_tightest(fleet, node, pod)
        return _descent(scorer, fleet, node, pod, within)
    best, best_gpu, has_tried_untouched = -HIGHEST_SCORE - 1, 0, False
    for gpu in range(fleet.gpus[node]):
        share = fleet.available_milli[node, gpu]
        if share >= pod.gpu_milli and not (share == WHOLE and has_tried_untouched):
            has_tried_untouched |= share == WHOLE
            fleet.picked[0] = gpu
            found = _descent(scorer, fleet, node, pod, within)
            if found > best:
                best, best_gpu = found, gpu
    fleet.picked[0] = best_gpu
    return best


@inlined
def _descent(scorer: Scorer, fleet: Fleet, node: int, pod: Pod, within: int) -> int:
    """Score putting the pod on the GPUs in `fleet.picked`, under the FGD or leastwaste policy.

    The less of the node's usefulness to future pods is lost, the higher the score.
    """
    gain = _worth_after(scorer, fleet, node, pod, within) - float(fleet.worth[node])
    taken = pod.gpus * pod.gpu_milli
    if scorer.policy == FGD:
        fragmentation_drop = taken + gain / scorer.pods_covered
        return floor(scorer.fgd_steps / (1 + exp(-fragmentation_drop / WHOLE)))
    return max(-HIGHEST_SCORE, min(floor(taken + gain + 0.5), HIGHEST_SCORE))


@inlined
def _worth_after(scorer: Scorer, fleet: Fleet, node: int, pod: Pod, within: int) -> float:
    """Return how useful a node would be to future pods, with this pod on `fleet.picked`.

    For FGD that is the GPU capacity which they could use, and for leastwaste what they likely will.
    """
    shares, model = fleet.left[: list_shares_left(fleet, node, pod)], fleet.model[node]
    usable_milli = usable(scorer.table, model, within, shares)
    if scorer.policy == FGD:
        return float(usable_milli)
    return _likely_use(
        scorer.forecast, model, fleet.free_cpu[node] - pod.cpu_milli, shares, usable_milli
    )
