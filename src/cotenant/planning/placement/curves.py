"""The metrics of a placement run at each percent of arrived demand, and their mean over repeats.

The metrics include how much a sharing mode slows the placed pods, and how much work they still do.
"""

from typing import NamedTuple

import numpy as np

from cotenant.planning.behaviour import WHOLE, Behaviour
from cotenant.planning.placement.engine import NOWHERE
from cotenant.planning.placement.fragmentation import CAUSES
from cotenant.planning.placement.model import MAX_GPUS_PER_NODE, TARGET_PCT, Floats, Ints, Pods
from cotenant.planning.placement.scenario import PlacementRun, Scenario
from cotenant.planning.sweep import Row

QUOTED_PCTS = (100, TARGET_PCT)


class WorkChanges(NamedTuple):
    """How much each step adds to the cluster's total work and to its sum of pod slowdowns."""

    work_milli: Floats
    slowdowns: Floats


def curve_of(scenario: Scenario, run: PlacementRun) -> list[Row]:
    """Return a row of metrics for each percent of arrived demand, from 0 to `TARGET_PCT`."""
    pods, is_placed = scenario.pods, run.node_of != NOWHERE
    demand = pods.demand_milli[run.rows]
    asked, gpu_pods = demand * is_placed, (demand > 0) & is_placed
    taken = scenario.granted.demand_milli[run.rows] * is_placed
    if scenario.behaviour:
        work = _work_changes(run, pods, scenario.behaviour)
    else:
        work = WorkChanges(asked.astype(np.float64), gpu_pods.astype(np.float64))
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
    """Return the curve's values at `QUOTED_PCTS`, under names such as `allocation_at_100`."""
    return {
        f"{name.removesuffix('_pct')}_at_{pct}": curve[pct][name]
        for name in curve[0]
        if name != "arrived_pct"
        for pct in QUOTED_PCTS
    }


def _work_changes(run: PlacementRun, pods: Pods, behaviour: Behaviour) -> WorkChanges:
    """Return how each placement changes the cluster's work and slowdowns under a sharing mode.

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
    return WorkChanges(*changes)


def _totals(changes: Ints | Floats) -> Floats:
    """Return the running total before the first step and after each step."""
    return np.concatenate([[0.0], changes.cumsum()])


def _spans(arrived_pct: Floats) -> list[slice]:
    """Return, for each whole percent of arrived demand, the slice of records to average.

    It holds the records that round to that percent, or else to a neighbouring one. On a small
    cluster one pod may jump over all three, and then the last record before the jump is used.
    """
    rounded = np.rint(arrived_pct[1:])
    starts = (np.searchsorted(rounded, np.arange(-1, TARGET_PCT + 3)) + 1).tolist()
    spans = []
    for pct in range(TARGET_PCT + 1):
        below, start_of_pct, above, past = starts[pct : pct + 4]
        choices = ((start_of_pct, above), (below, past), (start_of_pct - 1, start_of_pct))
        spans.append(next(slice(start, end) for start, end in choices if start < end))
    return spans
