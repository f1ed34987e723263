"""A pod list on a cluster under a mode, ready to be run by any policy and seed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cotenant.planning.behaviour import WHOLE, Behaviour
from cotenant.planning.placement.engine import NOWHERE, Ledger, Offers, Ranking, offer_all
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
    Outlook,
    Rule,
    Weights,
)


class Policy(NamedTuple):
    """All but the name is for finding out why a policy does as it does."""

    name: str
    fgd_steps: int = 100
    has_random_ties: bool = False
    weights: Weights = Weights()


class Chance(NamedTuple):
    """All that a seed decides. It is the same for every policy and mode."""

    # Of the pod list, as they arrive.
    rows: Ints
    tie_order: Ints
    node_draws: Floats
    gpu_draws: Floats


class Run(NamedTuple):
    # By step: the pod's row in its list, and its node's, or NOWHERE.
    rows: Ints
    node_of: Ints
    # The GPUs of the placed pods, each within its node, one pod's after another's.
    seats: Ints
    # By cause, in thousandths of a GPU: before the first step, and after each.
    fragmentation_milli: Floats


class Scenario:
    def __init__(self, nodes: Nodes, pods: Pods, behaviour: Behaviour | None = None) -> None:
        self.nodes, self.pods, self.behaviour = nodes, pods, behaviour
        self.granted = (
            replace(pods, gpu_milli=behaviour.grant(pods.gpu_milli)) if behaviour else pods
        )
        self.typical = typical_pods(self.granted)
        self._models, self._model_of = nodes.numbered_models()
        specs = {spec: place for place, spec in enumerate(dict.fromkeys(pods.gpu_specs))}
        self._accepts = accepted_models(list(specs), self._models)
        spec_of = [specs[spec] for spec in pods.gpu_specs]
        self._shapes, self.shape_of = _commonest_first(
            np.column_stack(
                [pods.cpu_milli, pods.memory_mib, pods.gpus, self.granted.gpu_milli, spec_of]
            )
        )
        _, self._build_of = _commonest_first(
            np.column_stack([nodes.cpu_milli, nodes.memory_mib, nodes.gpus, self._model_of])
        )

    def chance(self, seed: int) -> Chance:
        generator = np.random.default_rng(seed)
        rows = draw_arrivals(self.pods, self.nodes.capacity_milli, generator)
        tie_order = generator.permutation(len(self.nodes))
        return Chance(rows, tie_order, generator.random(len(rows)), generator.random(len(rows)))

    def run(self, policy: Policy, seed: int) -> Run:
        rows, order, node_draws, gpu_draws = self.chance(seed)
        classes = Classes.of(self.typical, self._models)
        rule = self._rule(policy, classes)
        if not (policy.has_random_ties or rule.policy == RANDOM):
            node_draws = np.zeros_like(node_draws)
        most_tenants = self.behaviour.most_tenants if self.behaviour else WHOLE
        fleet = Fleet.empty(self.nodes, self._model_of, order, self._accepts, most_tenants)
        losses = counted_losses(classes, fleet.model, fleet.free_cpu, fleet.open_milli)
        changes = np.zeros((len(rows) + 1, losses.shape[1]), np.int64)
        changes[0] = losses.sum(axis=0)
        gpus = self.pods.gpus[rows]
        ledger = Ledger(np.empty_like(rows), np.empty(gpus.sum(), np.int64), losses, changes[1:])
        offers = Offers(self._shapes, self.shape_of[rows], node_draws, gpu_draws)
        ranking = Ranking.blank(len(self._shapes), self._build_of[order])
        offer_all(offers, rule, classes, fleet, ranking, ledger)
        is_placed = ledger.node_of != NOWHERE
        return Run(
            rows,
            np.where(is_placed, order[ledger.node_of], NOWHERE),
            ledger.seats[: gpus[is_placed].sum()],
            changes.cumsum(axis=0) / rule.pods_covered,
        )

    def _rule(self, policy: Policy, classes: Classes) -> Rule:
        table = UsableTable.of(classes)
        gpus_by_model = np.bincount(self._model_of, self.nodes.gpus).astype(np.float64)
        return Rule(
            POLICIES.index(policy.name),
            policy.fgd_steps,
            max(CPU_SCALE, int(self.nodes.cpu_milli.max())),
            max(GPU_SCALE, int(self.nodes.gpus.max()) * WHOLE),
            int(classes.counts.sum()),
            table,
            Outlook.of(table.classes, gpus_by_model, policy.weights),
        )


def _commonest_first(rows: Ints) -> tuple[Ints, Ints]:
    """The distinct rows, and each row's place among them."""
    distinct, place_of, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order], np.argsort(order)[place_of.ravel()]
