"""Prepares the tables and charts of a placement simulation, from the means over its repeats."""

from collections.abc import Sequence
from typing import Any, TypedDict

from cotenant.planning.placement.summary import Summary, summarise
from cotenant.planning.report import charts
from cotenant.planning.report.charts import spread
from cotenant.planning.sweep import Outcome
from cotenant.reporting.formats import AnyRow, grouped

_MAX_PLACEMENT_PANELS = 8
# Below this demand, in percent of capacity, every policy places nearly every pod.
_CURVES_FROM_PCT = 70
_FULL_PCT = 100


class CaseRow(TypedDict):
    """One case of any simulation, as in `results.simulation_cases`."""

    case_number: int
    device_kind: str
    # The keys of these three depend on the kind of simulation.
    settings: AnyRow
    figures: AnyRow
    curve: list[AnyRow]


def mean_rows(outcomes: Sequence[CaseRow]) -> list[dict[str, Any]]:
    """Return a row for each pod list, mode and policy, with the columns of `plan place`."""
    kinds = {each["settings"]["mode"]: each["device_kind"] for each in outcomes}
    rows = []
    for summary in summarise(Outcome(each["settings"], each["figures"]) for each in outcomes):
        row = dict(summary.settings)
        for name, mean in summary.means.items():
            row |= {name: mean, f"{name}_sd": summary.deviations[name]}
        rows.append(row | {"origin": "simulated", "device_kind": kinds[row["mode"]]})
    return rows


def placement_parts(outcomes: Sequence[CaseRow], means: Sequence[AnyRow]) -> dict[str, Any]:
    """Return the values for `place.html`: tables and charts for each pod list and mode."""
    settings = grouped(means, "pods", "mode")
    cases = grouped(({**each, **each["settings"]} for each in outcomes), "pods", "mode")
    policies = list(dict.fromkeys(row["policy"] for row in means))
    return {
        "settings": [
            {"rows": rows, "best": sorted(rows, key=lambda row: -row["allocation_at_100"])}
            for rows in settings.values()
        ],
        "panels": [
            {"first": settings[key][0], "charts": _charts(_summaries(cases[key]), policies)}
            for key in spread(list(settings), _MAX_PLACEMENT_PANELS)
        ],
        "colour": charts.series_colours(policies),
    }


def _summaries(cases: Sequence[AnyRow]) -> list[Summary]:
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


def _by_cause(point: AnyRow) -> dict[str, float]:
    """Return the `fragmentation_<cause>_pct` values of a curve's point, by the cause in words."""
    words = {name: name.split("_") for name in point}
    return {
        " ".join(parts[1:-1]): point[name]
        for name, parts in words.items()
        if parts[0] == "fragmentation" and parts[1:-1]
    }
