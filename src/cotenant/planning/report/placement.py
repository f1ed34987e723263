"""A placement's means over its repeats, as tables and charts."""

from collections.abc import Mapping, Sequence
from typing import Any

from cotenant.planning.placement.curves import Summary, summarise
from cotenant.planning.report import charts
from cotenant.planning.report.charts import spread
from cotenant.planning.sweep import Outcome
from cotenant.reporting.formats import grouped

Row = dict[str, Any]
_MOST_PANELS = 8
# Below it, every policy places nearly all that arrives.
_CURVES_FROM_PCT = 70
_FULL_PCT = 100


def mean_rows(outcomes: Sequence[Row]) -> list[Row]:
    """A row for each pod list, mode and policy, with the columns that `plan place` prints."""
    kinds = {each["settings"]["mode"]: each["device_kind"] for each in outcomes}
    rows = []
    for summary in summarise(Outcome(each["settings"], each["figures"]) for each in outcomes):
        row = dict(summary.settings)
        for name, mean in summary.means.items():
            row |= {name: mean, f"{name}_sd": summary.deviations[name]}
        rows.append(row | {"origin": "simulated", "device_kind": kinds[row["mode"]]})
    return rows


def placement_parts(outcomes: Sequence[Row], means: Sequence[Row]) -> dict[str, Any]:
    settings = grouped(means, "pods", "mode")
    cases = grouped((each | each["settings"] for each in outcomes), "pods", "mode")
    policies = list(dict.fromkeys(row["policy"] for row in means))
    return {
        "settings": [
            {"rows": rows, "best": sorted(rows, key=lambda row: -row["allocation_at_100"])}
            for rows in settings.values()
        ],
        "panels": [
            {"first": settings[key][0], "charts": _charts(_summaries(cases[key]), policies)}
            for key in spread(list(settings), _MOST_PANELS)
        ],
        "colour": charts.series_colours(policies),
    }


def _summaries(cases: Sequence[Row]) -> list[Summary]:
    return summarise(Outcome(each["settings"], each["figures"], each["curve"]) for each in cases)


def _charts(summaries: Sequence[Summary], policies: list[str]) -> list[object]:
    points = [
        {"policy": each.settings["policy"], **point} for each in summaries for point in each.curve
    ]
    causes = [
        {"policy": point["policy"], "cause": cause, "pct": value}
        for point in points
        if point["arrived_pct"] == _FULL_PCT
        for cause, value in _by_cause(point).items()
    ]
    late = [point for point in points if point["arrived_pct"] >= _CURVES_FROM_PCT]
    return [
        charts.curve_chart(late, "allocation_pct", "Allocated", policies),
        charts.curve_chart(points, "fragmentation_pct", "Fragmented", policies),
        charts.cause_chart(causes),
    ]


def _by_cause(point: Mapping[str, Any]) -> dict[str, float]:
    words = {name: name.split("_") for name in point}
    return {
        " ".join(own[1:-1]): point[name]
        for name, own in words.items()
        if own[0] == "fragmentation" and own[1:-1]
    }
