"""One pod list on one cluster under one sharing mode, which any policy and seed can then run."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cotenant.planning.behaviour import WHOLE, Behaviour
from cotenant.planning.placement.engine import (
    NOWHERE,
    Arrivals,
    PlacementLog,
    ScoreCache,
    place_all,
)
from cotenant.planning.placement.fleet import Fleet
from cotenant.planning.placement.fragmentation import Classes, UsableTable, counted_losses
from cotenant.planning.placement.model import (
    Floats,
    Ints,
    Nodes,
    Pods,
    accepted_models,
    draw_arrivals,
    typical_pods,
)
from cotenant.planning.placement.options import POLICIES
from cotenant.planning.placement.policies import (
    CPU_SCALE,
    GPU_SCALE,
    RANDOM,
    DemandForecast,
    Scorer,
    Weights,
)


class Policy(NamedTuple):
    """A placement policy by name. The other fields are for experiments on why it performs so."""

    name: str
    fgd_steps: int = 100
    has_random_ties: bool = False
    weights: Weights = Weights()


class RandomDraws(NamedTuple):
    """Everything that a seed decides. It is the same for every policy and mode."""

    # The rows of the pod list, in order of arrival.
    rows: Ints
    tie_order: Ints
    node_draws: Floats
    gpu_draws: Floats


class PlacementRun(NamedTuple):
    """The result of one placement run: where each pod went, and the fragmentation over time."""

    # For each step, the pod's row in its list, and the row of its node or NOWHERE.
    rows: Ints
    node_of: Ints
    # The indexes within their nodes of the placed pods' GPUs, concatenated in order of arrival.
    gpu_indexes: Ints
    # The fragmentation by cause, in thousandths of a GPU, before the first step and after each.
    fragmentation_milli: Floats


class Scenario:
    """Nodes, pods and a sharing mode, prepared once for many runs. No behaviour means ideal."""

    def __init__(self, nodes: Nodes, pods: Pods, behaviour: Behaviour | None = None) -> None:
        self.nodes, self.pods, self.behaviour = nodes, pods, behaviour
        self.granted = (
            replace(pods, gpu_milli=behaviour.grant(pods.gpu_milli)) if behaviour else pods
        )
        self.typical = typical_pods(self.granted)
        self._models, self._model_of = nodes.numbered_models()
        specs = {spec: index for index, spec in enumerate(dict.fromkeys(pods.gpu_specs))}
        self._accepts = accepted_models(list(specs), self._models)
        spec_of = [specs[spec] for spec in pods.gpu_specs]
        self._shapes, self.shape_of = _commonest_first(
            np.column_stack(
                [pods.cpu_milli, pods.memory_mib, pods.gpus, self.granted.gpu_milli, spec_of]
            )
        )
        _, self._type_of = _commonest_first(
            np.column_stack([nodes.cpu_milli, nodes.memory_mib, nodes.gpus, self._model_of])
        )

    def random_draws(self, seed: int) -> RandomDraws:
        """Draw the order of arrival, the order of tied nodes and the random choices for a seed."""
        generator = np.random.default_rng(seed)
        rows = draw_arrivals(self.pods, self.nodes.capacity_milli, generator)
        tie_order = generator.permutation(len(self.nodes))
        return RandomDraws(
            rows, tie_order, generator.random(len(rows)), generator.random(len(rows))
        )

    def run(self, policy: Policy, seed: int) -> PlacementRun:
        """Simulate the arrival of the pods under a policy."""
        rows, order, node_draws, gpu_draws = self.random_draws(seed)
        classes = Classes.of(self.typical, self._models)
        scorer = self._scorer(policy, classes)
        if not (policy.has_random_ties or scorer.policy == RANDOM):
            node_draws = np.zeros_like(node_draws)
        most_tenants = self.behaviour.most_tenants if self.behaviour else WHOLE
        fleet = Fleet.empty(self.nodes, self._model_of, order, self._accepts, most_tenants)
        losses = counted_losses(classes, fleet.model, fleet.free_cpu, fleet.available_milli)
        changes = np.zeros((len(rows) + 1, losses.shape[1]), np.int64)
        changes[0] = losses.sum(axis=0)
        gpus = self.pods.gpus[rows]
        log = PlacementLog(np.empty_like(rows), np.empty(gpus.sum(), np.int64), losses, changes[1:])
        arrivals = Arrivals(self._shapes, self.shape_of[rows], node_draws, gpu_draws)
        cache = ScoreCache.blank(len(self._shapes), self._type_of[order])
        place_all(arrivals, scorer, classes, fleet, cache, log)
        is_placed = log.node_of != NOWHERE
        return PlacementRun(
            rows,
            np.where(is_placed, order[log.node_of], NOWHERE),
            log.gpu_indexes[: gpus[is_placed].sum()],
            changes.cumsum(axis=0) / scorer.pods_covered,
        )

    def _scorer(self, policy: Policy, classes: Classes) -> Scorer:
        table = UsableTable.of(classes)
        gpus_by_model = np.bincount(self._model_of, self.nodes.gpus).astype(np.float64)
        return Scorer(
            POLICIES.index(policy.name),
            policy.fgd_steps,
            max(CPU_SCALE, int(self.nodes.cpu_milli.max())),
            max(GPU_SCALE, int(self.nodes.gpus.max()) * WHOLE),
            int(classes.counts.sum()),
            table,
            DemandForecast.of(table.classes, gpus_by_model, policy.weights),
        )


def _commonest_first(rows: Ints) -> tuple[Ints, Ints]:
    """Return the distinct rows, commonest first, and each row's index into them."""
    distinct, index_of, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order], np.argsort(order)[index_of.ravel()]
