"""A run's figures at each whole percent of arrived demand.

How much slower the placed pods run under a mode, and what they still get done.

Averages a placement sweep's repeats.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from cotenant.planning.behaviour import WHOLE, Behaviour
from cotenant.planning.placement.engine import NOWHERE
from cotenant.planning.placement.fragmentation import CAUSES
from cotenant.planning.placement.model import MAX_GPUS_PER_NODE, TARGET_PCT, Floats, Ints, Pods
from cotenant.planning.placement.scenario import Run, Scenario
from cotenant.planning.sweep import Outcome, Row


class WorkChanges(NamedTuple):
    """By step: what it adds to the sum over the cluster."""

    work_milli: Floats
    slowdowns: Floats


def work_changes(run: Run, pods: Pods, behaviour: Behaviour) -> WorkChanges:
    """A pod that asks for 40% of a GPU wants 40% of the speed that it would have there alone.

    So its work is its share, or 1 / slowdown if that is less. Dividing the share by the slowdown
    would count the sharing twice. A pod on several GPUs is a tenant of each.
    """
    steps = len(run.rows)
    step = np.repeat(np.arange(steps), pods.gpus[run.rows] * (run.node_of != NOWHERE))
    gpu = run.node_of[step] * MAX_GPUS_PER_NODE + run.seats
    order = np.argsort(gpu, kind="stable")
    step, gpu = step[order], gpu[order]
    first = np.searchsorted(gpu, gpu)
    place, at_last = np.arange(len(gpu)) - first, np.searchsorted(gpu, gpu, side="right") - first
    asked, parts = pods.gpu_milli[run.rows[step]], pods.gpus[run.rows[step]]
    by_share = behaviour.slowdown_by_share(behaviour.grant(asked))
    changes, standing = np.zeros((2, steps)), np.zeros((2, len(gpu)))
    for tenants, crowding in enumerate(behaviour.slowdown_by_tenants()[1:], start=1):
        # When a GPU gains its nth tenant, all n take the slowdown of n.
        there = np.flatnonzero((place < tenants) & (at_last >= tenants))
        slowdown = by_share[there] * crowding
        now = np.array([np.minimum(asked[there], WHOLE / slowdown), slowdown / parts[there]])
        for total, change in zip(changes, now - standing[:, there], strict=True):
            np.add.at(total, step[first[there] + tenants - 1], change)
        standing[:, there] = now
    return WorkChanges(*changes)


_AXES = ("pods", "mode", "policy")


class Summary(NamedTuple):
    """Of one pod list, mode and policy."""

    # `pods`, `mode`, `policy`, `repeats`, and the first repeat's `seed`.
    settings: Row
    means: Row
    # Over the repeats. None where there is only one.
    deviations: Row
    curve: list[Row]


def summarise(outcomes: Iterable[Outcome]) -> list[Summary]:
    """In the order in which each combination first appears."""
    groups: dict[tuple[str, ...], list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(tuple(outcome.settings[axis] for axis in _AXES), []).append(outcome)
    return [_summary(repeats) for repeats in groups.values()]


def _summary(repeats: Sequence[Outcome]) -> Summary:
    settings = {axis: repeats[0].settings[axis] for axis in _AXES}
    seed = min(each.settings["seed"] for each in repeats)
    figures = [each.figures for each in repeats]
    return Summary(
        settings | {"repeats": len(repeats), "seed": seed},
        _means(figures),
        {name: stdev(known) if len(known) > 1 else None for name, known in _known(figures).items()},
        [
            {**_means(rows), "arrived_pct": rows[0]["arrived_pct"]}
            for rows in zip(*(each.curve for each in repeats), strict=True)
        ],
    )


def _means(rows: Sequence[Row]) -> Row:
    return {name: fmean(known) if known else None for name, known in _known(rows).items()}


def _known(rows: Sequence[Row]) -> dict[str, list[float]]:
    return {name: [row[name] for row in rows if row[name] is not None] for name in rows[0]}


QUOTED_PCTS = (100, TARGET_PCT)


def curve_of(scenario: Scenario, run: Run) -> list[Row]:
    pods, is_placed = scenario.pods, run.node_of != NOWHERE
    demand = pods.demand_milli[run.rows]
    asked, gpu_pods = demand * is_placed, (demand > 0) & is_placed
    taken = scenario.granted.demand_milli[run.rows] * is_placed
    if scenario.behaviour:
        work = work_changes(run, pods, scenario.behaviour)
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
    return {
        f"{name.removesuffix('_pct')}_at_{pct}": curve[pct][name]
        for name in curve[0]
        if name != "arrived_pct"
        for pct in QUOTED_PCTS
    }


def _totals(changes: Ints | Floats) -> Floats:
    """Before the first step, and after each."""
    return np.concatenate([[0.0], changes.cumsum()])


def _spans(arrived_pct: Floats) -> list[slice]:
    """The records that round to each percent, or else to its neighbours.

    On a small cluster one pod may leap over all three. The last record before then stands.
    """
    rounded = np.rint(arrived_pct[1:])
    starts = (np.searchsorted(rounded, np.arange(-1, TARGET_PCT + 3)) + 1).tolist()
    spans = []
    for pct in range(TARGET_PCT + 1):
        below, own, above, past = starts[pct : pct + 4]
        choices = ((own, above), (below, past), (own - 1, own))
        spans.append(next(slice(start, end) for start, end in choices if start < end))
    return spans
