"""Draws predicted against measured power, and the power over a run's steps."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import cycle
from typing import TypedDict, TypeVar

from markupsafe import Markup

from cotenant.power.train.features import STRESS, subsample_rows
from cotenant.reporting.charts import GREY, PALETTE, Spec, draw_titled, number_axis
from cotenant.reporting.formats import grouped

_T = TypeVar("_T")
MAX_MARKS = 1200
_UNLOADED = "idle or rest"


class PredictionRow(TypedDict):
    """A model's prediction for one row that it was not fitted on."""

    # "held_out" for a row of the training data, or "test" for a row of a test file.
    on: str
    row_number: int
    workload: str
    cluster: int | None
    measured_w: float
    predicted_w: float


class TrainingRow(TypedDict):
    """One sample of a power run, as in `results.power_training_rows`."""

    row_number: int
    step: int
    kind: str
    workload: str
    ended_at: datetime
    power_w: float


def agreement_chart(points: Sequence[PredictionRow], title: str) -> Markup:
    """Draw predicted against measured watts, with the diagonal on which the two agree."""
    rows: list[Spec] = [
        {"x": each["measured_w"], "y": each["predicted_w"], "cluster": each["cluster"]}
        for each in _downsampled(points)
    ]
    watts = [row[axis] for row in rows for axis in "xy"]
    margin = (max(watts) - min(watts)) / 20 or 1
    ends = [max(0, min(watts) - margin), max(watts) + margin]
    scale = {"domain": ends, "nice": False}
    position = {
        "x": number_axis("x", "Measured, W", **scale),
        "y": number_axis("y", "Predicted (an estimate), W", **scale),
    }
    colour: Spec = {"value": PALETTE[0]}
    if rows[0]["cluster"]:
        colour = {"field": "cluster", "type": "nominal", "scale": {"range": PALETTE}}
        colour |= {"legend": {"title": "Cluster", "orient": "right", "columns": 1}}
    dots = {"size": 14, "opacity": 0.5} if len(rows) > 400 else {"size": 30, "opacity": 0.6}
    layers = [
        {
            "data": {"values": [{"x": end, "y": end} for end in ends]},
            "mark": {"type": "line", "color": GREY, "strokeDash": [4, 4], "strokeWidth": 1},
            "encoding": position,
        },
        {"mark": {"type": "circle"} | dots, "encoding": position | {"color": colour}},
    ]
    return draw_titled(title, rows, {"width": 400, "height": 300, "layer": layers})


def steps_chart(
    samples: Sequence[TrainingRow], predicted_w: Mapping[int, float], title: str
) -> Markup:
    """Draw the measured watts over time, and as lines the predicted ones, given by row number."""
    began = samples[0]["ended_at"]
    is_long = (samples[-1]["ended_at"] - began).total_seconds() > 600

    def mark(row: TrainingRow) -> Spec:
        load = row["workload"].rpartition(" ")[0] or row["workload"]
        return {
            "x": (row["ended_at"] - began).total_seconds() / (60 if is_long else 1),
            "y": row["power_w"],
            "predicted": predicted_w.get(row["row_number"]),
            "load": load if row["kind"] == STRESS else _UNLOADED,
            "step": row["step"],
        }

    rows = list(map(mark, _downsampled(samples)))
    loads = [load for (load,) in grouped(rows, "load") if load != _UNLOADED]
    colours = [colour for colour, _ in zip(cycle(PALETTE[:4] + PALETTE[5:]), loads, strict=False)]
    colour = {
        "field": "load",
        "type": "nominal",
        "scale": {"domain": [*loads, _UNLOADED], "range": [*colours, GREY]},
        "legend": {"title": None, "columns": 9},
    }
    x = number_axis("x", "Minutes" if is_long else "Seconds", nice=False, padding=8)
    encoding = {"x": x, "y": number_axis("y", "W"), "color": colour}
    layers = [
        {"mark": {"type": "circle", "size": 14, "opacity": 0.8}, "encoding": encoding},
        {
            "mark": {"type": "line", "strokeWidth": 1.5, "color": GREY},
            "encoding": {"x": x, "y": number_axis("predicted", "W"), "detail": {"field": "step"}},
            "transform": [{"filter": "isValid(datum.predicted)"}],
        },
    ]
    return draw_titled(title, rows, {"width": 1080, "height": 220, "layer": layers})


def _downsampled(rows: Sequence[_T]) -> list[_T]:
    """Return as many evenly spaced rows as a chart can show."""
    return [rows[index] for index in subsample_rows(len(rows), MAX_MARKS)]
