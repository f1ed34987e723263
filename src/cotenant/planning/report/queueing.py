"""Prepares the tables and charts of a queueing simulation: cloud cost against waiting time.

Policies are compared only on the same workload and cluster.
"""

import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, cast

from cotenant.planning.report import charts
from cotenant.planning.report.charts import spread, varying
from cotenant.reporting.formats import AnyRow, grouped
from cotenant.reporting.wording import as_typed

# The settings that an operator chooses. The others are conditions: the workload, the cluster, and
# what the scheduler knows about the jobs.
_CHOICES = (
    *("waiting_policy", "waiting_factor", "waiting_budget", "sched_alg", "binpack_alg", "loop"),
    *("backfill", "clip_time", "max_queue_length", "long_job_thres", "preempt_cloud_ratio"),
)
_MAX_PANELS, _MAX_ROWS, _MAX_LISTED = 12, 12, 200
# More marks than this in one chart would only cover each other.
_MAX_MARKS = 1500


class _Case(TypedDict):
    """A case whose wait and cost are known. Its settings are further columns."""

    case_number: int
    # In hours, and in GPU-hours an hour.
    avg_wait: float
    avg_cloud_cost: float
    total_cloud_cost: float
    uncharged_trial_cost: NotRequired[float]


def bursting_parts(rows: Sequence[AnyRow], settings: Sequence[str]) -> dict[str, Any]:
    """Return the values for `burst.html`, with a panel for each combination of conditions."""
    cases = [_with_all_trials(row) for row in cast(Sequence[_Case], rows)]
    axes = varying(cases, settings)
    choices = [name for name in axes if name in _CHOICES]
    conditions = [name for name in axes if name not in _CHOICES]
    known = [row for row in cases if None not in (row["avg_wait"], row["avg_cloud_cost"])]
    series = "waiting_policy" if choices or not conditions else conditions[0]
    names = list(dict.fromkeys(as_typed(row.get(series)) for row in cases))
    groups = list(grouped(known, *(conditions if choices else [])).values())
    return {
        "axes": axes,
        "choices": choices,
        "conditions": conditions,
        "group_count": len(groups),
        "panels": [
            _panel(group, series, names, has_choices=bool(choices))
            for group in spread(groups, _MAX_PANELS)
        ],
        "listed": cases[:_MAX_LISTED],
    }


def _with_all_trials(row: _Case) -> _Case:
    """Add the trials that Starburst's cost leaves out, so that cloud first cannot win by them."""
    if not (row.get("uncharged_trial_cost") and row["avg_cloud_cost"]):
        return row
    billed = row["total_cloud_cost"] + row["uncharged_trial_cost"]
    return {**row, "avg_cloud_cost": row["avg_cloud_cost"] * billed / row["total_cloud_cost"]}


def unbeaten(rows: Sequence[_Case]) -> list[_Case]:
    """Return the Pareto-optimal cases on wait and cost, by rising wait. A tie keeps the first."""
    optimal, lowest = [], math.inf
    for row in sorted(rows, key=lambda row: (row["avg_wait"], row["avg_cloud_cost"])):
        if row["avg_cloud_cost"] < lowest:
            optimal.append(row)
            lowest = row["avg_cloud_cost"]
    return optimal


def _panel(rows: list[_Case], series: str, names: list[str], has_choices: bool) -> dict[str, Any]:
    """Return the chart of cases with equal conditions, and the best if their choices differ."""
    best = unbeaten(rows) if has_choices else []
    best_numbers = {row["case_number"] for row in best}
    beaten = [row for row in rows if row["case_number"] not in best_numbers]
    drawn = spread(beaten, _MAX_MARKS) + spread(best, _MAX_MARKS)
    marks = [
        {
            "series": as_typed(row.get(series)),
            "wait": row["avg_wait"],
            "cost": row["avg_cloud_cost"],
            "unbeaten": row["case_number"] in best_numbers,
        }
        for row in drawn
    ]
    return {
        "first": rows[0],
        "count": len(rows),
        "drawn": len(drawn),
        "unbeaten": len(best),
        "rows": spread(best, _MAX_ROWS),
        "chart": charts.waiting_chart(marks, series, names),
    }
