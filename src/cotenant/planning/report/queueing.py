"""Cost against waiting time. Policies are set against each other only on the same work."""

import math
from collections.abc import Sequence
from typing import Any

from cotenant.planning.report import charts
from cotenant.planning.report.charts import as_typed, spread, varying
from cotenant.reporting.formats import grouped

Row = dict[str, Any]
# What an operator chooses. Every other setting describes the work, the cluster or what is known.
_CHOICES = (
    *("waiting_policy", "waiting_factor", "waiting_budget", "sched_alg", "binpack_alg", "loop"),
    *("backfill", "clip_time", "max_queue_length", "long_job_thres", "preempt_cloud_ratio"),
)
_MOST_PANELS, _MOST_ROWS, _MOST_LISTED = 12, 12, 200
# Of one chart. Beyond it, marks only cover each other.
_MOST_MARKS = 1500


def bursting_parts(cases: Sequence[Row], settings: Sequence[str]) -> dict[str, Any]:
    cases = list(map(_with_all_trials, cases))
    axes = varying(cases, settings)
    choices = [name for name in axes if name in _CHOICES]
    conditions = [name for name in axes if name not in _CHOICES]
    known = [row for row in cases if None not in (row["avg_wait"], row["avg_cloud_cost"])]
    series = "waiting_policy" if choices or not conditions else conditions[0]
    names = list(dict.fromkeys(as_typed(row[series]) for row in cases))
    groups = list(grouped(known, *(conditions if choices else [])).values())
    return {
        "axes": axes,
        "choices": choices,
        "conditions": conditions,
        "group_count": len(groups),
        "panels": [
            _panel(rows, series, names, is_contest=bool(choices))
            for rows in spread(groups, _MOST_PANELS)
        ],
        "listed": cases[:_MOST_LISTED],
    }


def _with_all_trials(row: Row) -> Row:
    """Add the trials that Starburst's cost leaves out, so that cloud first cannot win by them."""
    if not (row.get("uncharged_trial_cost") and row["avg_cloud_cost"]):
        return row
    billed = row["total_cloud_cost"] + row["uncharged_trial_cost"]
    return row | {"avg_cloud_cost": row["avg_cloud_cost"] * billed / row["total_cloud_cost"]}


def unbeaten(rows: Sequence[Row]) -> list[Row]:
    """By rising wait: each costs less than all that wait no longer. Of equals, the first."""
    kept, lowest = [], math.inf
    for row in sorted(rows, key=lambda row: (row["avg_wait"], row["avg_cloud_cost"])):
        if row["avg_cloud_cost"] < lowest:
            kept.append(row)
            lowest = row["avg_cloud_cost"]
    return kept


def _panel(rows: list[Row], series: str, names: list[str], is_contest: bool) -> dict[str, Any]:
    best = unbeaten(rows) if is_contest else []
    marked = {row["case_number"] for row in best}
    beaten = [row for row in rows if row["case_number"] not in marked]
    drawn = spread(beaten, _MOST_MARKS) + spread(best, _MOST_MARKS)
    marks = [
        {
            "series": as_typed(row[series]),
            "wait": row["avg_wait"],
            "cost": row["avg_cloud_cost"],
            "unbeaten": row["case_number"] in marked,
        }
        for row in drawn
    ]
    return {
        "first": rows[0],
        "count": len(rows),
        "drawn": len(drawn),
        "unbeaten": len(best),
        "rows": spread(best, _MOST_ROWS),
        "chart": charts.waiting_chart(marks, series, names),
    }
