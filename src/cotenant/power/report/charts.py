"""Predicted against measured power, and the power over a run's steps."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from markupsafe import Markup

from cotenant.power.train.features import STRESS, thinned
from cotenant.reporting.charts import PALETTE, Spec, draw
from cotenant.reporting.formats import grouped

Row = Mapping[str, Any]
MOST_MARKS = 1200
_GREY = "#888"
_UNLOADED = "idle or rest"


def agreement_chart(points: Sequence[Row], title: str) -> Markup:
    rows = [
        {"x": each["measured_w"], "y": each["predicted_w"], "cluster": each["cluster"]}
        for each in _some(points)
    ]
    watts = [row[axis] for row in rows for axis in "xy"]
    margin = (max(watts) - min(watts)) / 20 or 1
    ends = [max(0, min(watts) - margin), max(watts) + margin]
    scale = {"domain": ends, "nice": False}
    place = {
        "x": _axis("x", "Measured, W", **scale),
        "y": _axis("y", "Predicted (an estimate), W", **scale),
    }
    colour: Spec = {"value": PALETTE[0]}
    if rows[0]["cluster"]:
        colour = {"field": "cluster", "type": "nominal", "scale": {"range": PALETTE}}
        colour |= {"legend": {"title": "Cluster", "orient": "right", "columns": 1}}
    dots = {"size": 14, "opacity": 0.5} if len(rows) > 400 else {"size": 30, "opacity": 0.6}
    layers = [
        {
            "data": {"values": [{"x": end, "y": end} for end in ends]},
            "mark": {"type": "line", "color": _GREY, "strokeDash": [4, 4], "strokeWidth": 1},
            "encoding": place,
        },
        {"mark": {"type": "circle"} | dots, "encoding": place | {"color": colour}},
    ]
    return _draw(title, rows, {"width": 400, "height": 300, "layer": layers})


def steps_chart(samples: Sequence[Row], predicted_w: Mapping[int, float], title: str) -> Markup:
    """`predicted_w` is by row number."""
    began = samples[0]["ended_at"]
    is_long = (samples[-1]["ended_at"] - began).total_seconds() > 600

    def mark(row: Row) -> Row:
        load = row["workload"].rpartition(" ")[0] or row["workload"]
        return {
            "x": (row["ended_at"] - began).total_seconds() / (60 if is_long else 1),
            "y": row["power_w"],
            "predicted": predicted_w.get(row["row_number"]),
            "load": load if row["kind"] == STRESS else _UNLOADED,
            "step": row["step"],
        }

    rows = list(map(mark, _some(samples)))
    loads = [load for (load,) in grouped(rows, "load") if load != _UNLOADED]
    colours = [colour for colour, _ in zip(cycle(PALETTE[:4] + PALETTE[5:]), loads, strict=False)]
    colour = {
        "field": "load",
        "type": "nominal",
        "scale": {"domain": [*loads, _UNLOADED], "range": [*colours, _GREY]},
        "legend": {"title": None, "columns": 9},
    }
    x = _axis("x", "Minutes" if is_long else "Seconds", nice=False, padding=8)
    encoding = {"x": x, "y": _axis("y", "W"), "color": colour}
    layers = [
        {"mark": {"type": "circle", "size": 14, "opacity": 0.8}, "encoding": encoding},
        {
            "mark": {"type": "line", "strokeWidth": 1.5, "color": _GREY},
            "encoding": {"x": x, "y": _axis("predicted", "W"), "detail": {"field": "step"}},
            "transform": [{"filter": "isValid(datum.predicted)"}],
        },
    ]
    return _draw(title, rows, {"width": 1080, "height": 220, "layer": layers})


def _some(rows: Sequence[Row]) -> list[Row]:
    return [rows[place] for place in thinned(len(rows), MOST_MARKS)]


def _axis(field: str, title: str, **scale: object) -> Spec:
    roomy = {"titlePadding": 10}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale, "axis": roomy}


def _draw(title: str, rows: Sequence[Row], spec: Spec) -> Markup:
    heading = {"text": title, "anchor": "start", "fontSize": 12}
    return draw(spec | {"title": heading, "data": {"values": rows}})
