"""Run one pod list on one cluster under one sharing mode, and compute the run's metrics.

A `Scenario` is prepared once, and then run with any policy and seed. `curve_of` gives a run's
allocation, fragmentation, slowdown and work at each percent of arrived demand.
"""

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
from cotenant.planning.placement.fragmentation import CAUSES, Classes, UsableTable, counted_losses
from cotenant.planning.placement.model import (
    MAX_GPUS_PER_NODE,
    TARGET_PCT,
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
from cotenant.planning.sweep import Row

QUOTED_PCTS = (100, TARGET_PCT)


class Policy(NamedTuple):
    """A placement policy's name, with tuning parameters that only the policy benchmarks change."""

    name: str
    fgd_steps: int = 100
    has_random_ties: bool = False
    weights: Weights = Weights()


class RandomDraws(NamedTuple):
    """The random order of arrival, tie-breaks and choices of one seed, for all policies alike.

    They are also the same for every sharing mode.
    """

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
    """Nodes, pods and a sharing mode, prepared once for many placement runs.

    `behaviour` is how the mode was measured to share a GPU. With None, sharing costs nothing.
    """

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


class _WorkChanges(NamedTuple):
    """How much each pod's arrival adds to the cluster's useful GPU work and summed slowdowns."""

    work_milli: Floats
    slowdowns: Floats


def curve_of(scenario: Scenario, run: PlacementRun) -> list[Row]:
    """Return a run's allocation, fragmentation, work and slowdown as the demand grows.

    There is a row for each percent of the cluster's GPUs that the pods so far have asked for, from
    0 to `TARGET_PCT`.
    """
    pods, is_placed = scenario.pods, run.node_of != NOWHERE
    demand = pods.demand_milli[run.rows]
    asked, gpu_pods = demand * is_placed, (demand > 0) & is_placed
    taken = scenario.granted.demand_milli[run.rows] * is_placed
    if scenario.behaviour:
        work = _work_changes(run, pods, scenario.behaviour)
    else:
        work = _WorkChanges(asked.astype(np.float64), gpu_pods.astype(np.float64))
    milli = {
        "allocation": _totals(asked),
        "fragmentation": run.fragmentation_milli.sum(axis=1),
        **{f"fragmentation_{c}": run.fragmentation_milli[:, i] for i, c in enumerate(CAUSES)},
        "taken": _totals(taken),
        "sharing_loss": _totals(taken - asked),
        "work": _totals(work.work_milli),
    }
    to_pct = 100 / scenario.nodes.capacity_milli
    slowdowns, placed = _totals(work.slowdowns), _totals(gpu_pods.astype(np.int64))
    records = np.column_stack(list(milli.values())) * to_pct
    names = [f"{name}_pct" for name in milli]
    curve: list[Row] = []
    for pct, span in enumerate(_spans(_totals(demand) * 100 / scenario.nodes.capacity_milli)):
        count = placed[span].sum()
        curve.append(
            {"arrived_pct": pct}
            | dict(zip(names, records[span].mean(axis=0).tolist(), strict=True))
            | {"slowdown": float(slowdowns[span].sum() / count) if count else None}
        )
    return curve


def figures_of(curve: list[Row]) -> Row:
    """Return a run's metrics at 100% and 130% demand, under names such as `allocation_at_100`."""
    return {
        f"{name.removesuffix('_pct')}_at_{pct}": curve[pct][name]
        for name in curve[0]
        if name != "arrived_pct"
        for pct in QUOTED_PCTS
    }


def _work_changes(run: PlacementRun, pods: Pods, behaviour: Behaviour) -> _WorkChanges:
    """Return how each placement changes the cluster's useful GPU work and its pods' slowdowns.

    A pod that asks for 40% of a GPU wants 40% of the speed that it would have there alone. So its
    work is its share, or 1 / slowdown if that is less. Dividing the share by the slowdown would
    count the sharing twice. A pod on several GPUs is a tenant of each.
    """
    steps = len(run.rows)
    step = np.repeat(np.arange(steps), pods.gpus[run.rows] * (run.node_of != NOWHERE))
    gpu = run.node_of[step] * MAX_GPUS_PER_NODE + run.gpu_indexes
    order = np.argsort(gpu, kind="stable")
    step, gpu = step[order], gpu[order]
    first = np.searchsorted(gpu, gpu)
    earlier_tenants = np.arange(len(gpu)) - first
    final_tenants = np.searchsorted(gpu, gpu, side="right") - first
    asked, gpu_counts = pods.gpu_milli[run.rows[step]], pods.gpus[run.rows[step]]
    by_share = behaviour.slowdown_by_share(behaviour.grant(asked))
    changes, current = np.zeros((2, steps)), np.zeros((2, len(gpu)))
    for tenants, crowding in enumerate(behaviour.slowdown_by_tenants()[1:], start=1):
        # When a GPU gains its nth tenant, all n tenants get the slowdown measured for n.
        affected = np.flatnonzero((earlier_tenants < tenants) & (final_tenants >= tenants))
        slowdown = by_share[affected] * crowding
        now = np.array(
            [np.minimum(asked[affected], WHOLE / slowdown), slowdown / gpu_counts[affected]]
        )
        for total, change in zip(changes, now - current[:, affected], strict=True):
            np.add.at(total, step[first[affected] + tenants - 1], change)
        current[:, affected] = now
    return _WorkChanges(*changes)


def _totals(changes: Ints | Floats) -> Floats:
    """Return the running total before the first step and after each step."""
    return np.concatenate([[0.0], changes.cumsum()])


def _spans(arrived_pct: Floats) -> list[slice]:
    """Return, for each whole percent of GPU demand, the slice of a run's steps to average.

    `arrived_pct` is the demand before the first step and after each. A slice holds the steps that
    round to its percent, or else to a neighbouring one. On a small cluster one pod may jump over
    all three, and then the last step before the jump is used.
    """
    rounded = np.rint(arrived_pct[1:])
    starts = (np.searchsorted(rounded, np.arange(-1, TARGET_PCT + 3)) + 1).tolist()
    spans = []
    for pct in range(TARGET_PCT + 1):
        below, start_of_pct, above, past = starts[pct : pct + 4]
        choices = ((start_of_pct, above), (below, past), (start_of_pct - 1, start_of_pct))
        spans.append(next(slice(start, end) for start, end in choices if start < end))
    return spans
