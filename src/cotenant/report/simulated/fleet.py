"""The fleet that each way of sharing needs."""

from collections.abc import Sequence
from typing import Any

from cotenant.planning.sweep import Row
from cotenant.report.colours import mode_colours
from cotenant.report.fleet_terminal import count_in_words
from cotenant.report.simulated import charts


def fleet_parts(cases: Sequence[Row]) -> dict[str, Any]:
    colours = mode_colours(row["mode"] for row in cases)
    sized = [row for row in cases if row.get("gpus") is not None]
    is_priced = any(row.get("cost_per_hour") is not None for row in sized)
    unit = "CPU device" if any(row["device_kind"] == "cpu" for row in cases) else "GPU"
    figures = {"cost_per_hour": "Fleet cost an hour"} if is_priced else {}
    drawn = [
        charts.fleet_chart([_bar(row, figure, colours) for row in sized], title)
        for figure, title in (figures | {"gpus": f"{unit}s needed"}).items()
    ]
    return {
        "unit": unit,
        "has_safe_counts": all(row.get("gpus_likely") is not None for row in sized),
        "recommended": [
            row | {"safety": count_in_words(row)} for row in cases if row.get("recommended")
        ],
        "charts": list(filter(None, drawn)),
        "colours": colours,
        "credits": list(dict.fromkeys(row["credit"] for row in cases if row.get("credit"))),
    }


def _bar(row: Row, figure: str, colours: dict[str, str]) -> Row:
    fits = row["verdict"] == "fits"
    return {
        "case": row["case_number"],
        "label": row["arm"] + ("" if fits else f" ({row['verdict'].replace('_', ' ')})"),
        "colour": colours[row["mode"]],
        "opacity": 1 if fits else 0.4,
        "value": row.get(figure),
        "low": row.get(f"{figure}_low"),
        "high": row.get(f"{figure}_high"),
    }
