"""Draws the plots that a probe's template declares."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from cotenant.config.probe_templates import TIMING_VALUES, Plot
from cotenant.probes.findings import Findings, SeriesRow
from cotenant.reporting import wording
from cotenant.reporting.charts import PALETTE, Spec, draw
from cotenant.reporting.formats import grouped

_MAX_LINES, _MAX_BARS, _MAX_UNITS = 8, 24, 4
# A line is broken where two samples are further apart than this many times the median step.
_GAP = 1.8
# Vega's scales overflow near the largest float.
_LARGEST = 1e100


class Chart(NamedTuple):
    """A drawn plot, with a note on what it leaves out or averages."""

    title: str
    svg: Markup
    note: str


def charts_of(findings: Findings) -> list[Chart]:
    """Draw every plot that the probe's template declares and that has values."""
    plots = [Plot.model_validate(each) for each in findings.probe["template"].get("plots", [])]
    return [chart for plot in plots for chart in _charts(findings, plot)]


def _charts(findings: Findings, plot: Plot) -> Iterator[Chart]:
    """Draw a plot as one chart for each unit, since an axis can have only one."""

    def by_unit(rows: Sequence[SeriesRow]) -> dict[tuple[Any, ...], list[SeriesRow]]:
        return grouped((row for row in rows if _is_plotted(plot, row)), "unit")

    buckets = by_unit(findings.buckets)
    for (unit,), figures in itertools.islice(by_unit(findings.figures).items(), _MAX_UNITS):
        rows = buckets[unit,] if plot.x == "time" else figures
        lines = _lines(findings, plot, rows) if plot.kind == "line" else {}
        if any(len(points) > 1 for points in lines.values()):
            is_averaged = any(row["samples"] > 1 for row in rows)
            yield _line_chart(plot, unit, lines, is_averaged)
        else:
            yield _bar_chart(findings, plot, unit, figures)


def _is_plotted(plot: Plot, row: SeriesRow) -> bool:
    named = row["metric"] in plot.values if plot.values else row["metric"] not in TIMING_VALUES
    return named and abs(row["mean"]) < _LARGEST


def _names(findings: Findings, rows: Sequence[SeriesRow], without: str = "") -> list[str]:
    """Return a name for each row, from its metric and all its labels but `without`."""
    several = len({row["metric"] for row in rows}) > 1
    names = []
    for row in rows:
        labels = {name: text for name, text in row["labels"].items() if name != without}
        subject = findings.subject_of({**row, "labels": labels})
        parts = [row["metric"] if several or not subject else "", subject]
        names.append(", ".join(filter(None, parts)))
    return names


def _lines(
    findings: Findings, plot: Plot, rows: Sequence[SeriesRow]
) -> dict[str, list[tuple[float, float]]]:
    """Return the (x, y) points of each line of a plot, by the line's name."""
    # A label that all lines share would only lengthen their names.
    shared = set.intersection(*(set(row["labels"].items()) for row in rows))
    is_one_line = all(len(row["labels"].keys() - {plot.x}) <= len(shared) for row in rows)
    distinctive: list[SeriesRow] = [
        {**row, "labels": {k: v for k, v in row["labels"].items() if (k, v) not in shared}}
        for row in rows
    ]
    lines: dict[str, list[tuple[float, float]]] = {}
    for name, row in zip(
        _names(findings, rows if is_one_line else distinctive, plot.x), rows, strict=True
    ):
        x = row["taken_at"].timestamp() * 1000 if plot.x == "time" else _number(row, plot.x)
        if x is not None and (not plot.log or min(x, row["mean"]) > 0):
            lines.setdefault(name, []).append((x, row["mean"]))
    return lines


def _number(row: SeriesRow, label: str) -> float | None:
    """Return a label's value as a number that can be plotted, or None if it is not one."""
    try:
        number = float(row["labels"][label])
    except (KeyError, ValueError):
        return None
    return number if abs(number) < _LARGEST else None


def _line_chart(
    plot: Plot, unit: str, lines: dict[str, list[tuple[float, float]]], is_averaged: bool
) -> Chart:
    """Draw the highest lines. `is_averaged` says that some points are means of several samples."""
    highest = sorted(lines, key=lambda name: -sum(y for _, y in lines[name]))[:_MAX_LINES]
    shown = [name for name in lines if name in highest]
    over_time = plot.x == "time"
    data: list[Spec] = [
        {"name": name, "x": x, "y": y, "piece": piece}
        for name in shown
        for piece, x, y in _segments(sorted(lines[name]), over_time)
    ]
    scale = {"type": "log", "nice": False, "padding": 12} if plot.log else {}
    axis = {"format": ",.4~r"}
    if over_time:
        x: Spec = {"type": "temporal", "title": "UTC", "scale": {"type": "utc"}}
        x["axis"] = {"format": "%H:%M:%S", "labelOverlap": True, "labelSeparation": 8}
    else:
        x = {
            "type": "quantitative",
            "title": _axis_title(wording.words(plot.x), plot),
            "scale": scale,
        }
        x["axis"] = _log_ticks([row["x"] for row in data]) if plot.log else axis
    y_axis = _log_ticks([row["y"] for row in data]) if plot.log else axis
    y = {"type": "quantitative", "title": _axis_title(unit, plot), "scale": scale, "axis": y_axis}
    colours = {"domain": shown, "range": PALETTE[: len(shown)]}
    encoding = {
        "x": {"field": "x", **x},
        "y": {"field": "y", **y},
        "color": {"field": "name", "scale": colours, "legend": {"title": None, "columns": 2}},
        "detail": {"field": "piece"},
    }
    dots = {"size": 30 if len(data) < 100 else 6, "aria": False}
    mark = {"type": "line", "strokeWidth": 1.5, "point": dots, "aria": False}
    spec = {"width": 490, "height": 190, "data": {"values": data}}
    notes = [f"The {len(shown)} highest of {len(lines)} lines."] * (len(shown) < len(lines))
    notes += ["A point is the mean of several samples."] * is_averaged
    return Chart(plot.title, draw(spec | {"mark": mark, "encoding": encoding}), " ".join(notes))


def _segments(
    points: Sequence[tuple[float, float]], may_break: bool
) -> Iterator[tuple[int, float, float]]:
    """Yield each point as (segment, x, y), starting a new segment after each gap in time.

    A line across a missing sample would show a value that nobody measured.
    """
    steps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(points)]
    widest = _GAP * statistics.median_low(steps) if steps and may_break else math.inf
    pieces = itertools.accumulate((step > widest for step in steps), initial=0)
    return ((piece, *point) for piece, point in zip(pieces, points, strict=True))


def _log_ticks(numbers: Sequence[float]) -> Spec:
    """Return a log axis with ticks at powers of ten, where Vega's own would crowd each other."""
    low, high = math.ceil(math.log10(min(numbers))), math.floor(math.log10(max(numbers)))
    ticks = {"values": [10.0**power for power in range(low, high + 1)]} if high - low >= 2 else {}
    return {"format": ",.4~r", "labelOverlap": True, "labelSeparation": 8, **ticks}


def _axis_title(text: str, plot: Plot) -> str | None:
    return f"{text} (log scale)" if plot.log else text or None


def _bar_chart(findings: Findings, plot: Plot, unit: str, figures: Sequence[SeriesRow]) -> Chart:
    """Draw a bar for the mean of each of the first series."""
    shown = figures[:_MAX_BARS]
    data = [
        {"name": name, "metric": row["metric"], "y": row["mean"], "end": max(row["mean"], 0)}
        | {"text": wording.amount(row["mean"])}
        for name, row in zip(_names(findings, shown), shown, strict=True)
    ]
    names: Spec = {"field": "name", "type": "nominal", "title": None, "sort": None}
    names["axis"] = {"labelLimit": 330, "ticks": False, "labelPadding": 6}
    x: Spec = {"type": "quantitative", "title": unit or None, "stack": None}
    x["axis"] = {"format": ",.4~r", "labelOverlap": True, "labelSeparation": 8, "tickCount": 4}
    colour = {"field": "metric", "scale": {"range": PALETTE}, "sort": None, "legend": None}
    layers = [
        {
            "mark": {"type": "bar", "height": 14, "aria": False},
            "encoding": {"x": {"field": "y", **x}, "color": colour},
        },
        {
            "mark": {"type": "text", "align": "left", "dx": 4, "fontSize": 12, "aria": False},
            "encoding": {"x": {"field": "end", **x}, "text": {"field": "text"}},
        },
    ]
    spec: Spec = {"width": 280, "height": {"step": 22}, "data": {"values": data}}
    notes = [f"The first {len(shown)} of {len(figures)}."] * (len(shown) < len(figures))
    notes += ["A bar is the mean of its samples."] * any(row["samples"] > 1 for row in shown)
    return Chart(
        plot.title, draw(spec | {"encoding": {"y": names}, "layer": layers}), " ".join(notes)
    )
