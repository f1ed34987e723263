"""The plots that a probe's file declares."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from cotenant.config.probe_templates import TIMING_VALUES, Plot
from cotenant.probes.findings import Findings
from cotenant.reporting import wording
from cotenant.reporting.charts import PALETTE, Spec, draw
from cotenant.reporting.formats import grouped
from cotenant.warehouse.reading import Row

MOST_LINES, MOST_BARS, MOST_UNITS = 8, 24, 4
# A line is broken where samples lie this many usual steps apart.
_GAP = 1.8
# Vega's scales overflow near the largest float.
_LARGEST = 1e100


class Chart(NamedTuple):
    title: str
    svg: Markup
    note: str


def charts_of(findings: Findings) -> list[Chart]:
    plots = [Plot.model_validate(each) for each in findings.probe["template"].get("plots", [])]
    return [chart for plot in plots for chart in _charts(findings, plot)]


def _charts(findings: Findings, plot: Plot) -> Iterator[Chart]:
    """One for each unit, since an axis has only one."""

    def own(rows: Sequence[Row]) -> dict[tuple[Any, ...], list[Row]]:
        return grouped((row for row in rows if _is_plotted(plot, row)), "unit")

    stretches = own(findings.stretches)
    for (unit,), figures in itertools.islice(own(findings.figures).items(), MOST_UNITS):
        rows = stretches[unit,] if plot.x == "time" else figures
        lines = _lines(findings, plot, rows) if plot.kind == "line" else {}
        if any(len(points) > 1 for points in lines.values()):
            is_joined = any(row["samples"] > 1 for row in rows)
            yield _line_chart(plot, unit, lines, is_joined)
        else:
            yield _bar_chart(findings, plot, unit, figures)


def _is_plotted(plot: Plot, row: Row) -> bool:
    named = row["metric"] in plot.values if plot.values else row["metric"] not in TIMING_VALUES
    return named and abs(row["mean"]) < _LARGEST


def _names(findings: Findings, rows: Sequence[Row], without: str = "") -> list[str]:
    several = len({row["metric"] for row in rows}) > 1
    names = []
    for row in rows:
        labels = {name: text for name, text in row["labels"].items() if name != without}
        subject = findings.subject_of({**row, "labels": labels})
        parts = [row["metric"] if several or not subject else "", subject]
        names.append(", ".join(filter(None, parts)))
    return names


def _lines(
    findings: Findings, plot: Plot, rows: Sequence[Row]
) -> dict[str, list[tuple[float, float]]]:
    # A label that all lines share would only lengthen their names.
    shared = set.intersection(*(set(row["labels"].items()) for row in rows))
    is_one_line = all(len(row["labels"].keys() - {plot.x}) <= len(shared) for row in rows)
    apart = [
        {**row, "labels": {k: v for k, v in row["labels"].items() if (k, v) not in shared}}
        for row in rows
    ]
    lines: dict[str, list[tuple[float, float]]] = {}
    for name, row in zip(
        _names(findings, rows if is_one_line else apart, plot.x), rows, strict=True
    ):
        x = row["taken_at"].timestamp() * 1000 if plot.x == "time" else _number(row, plot.x)
        if x is not None and (not plot.log or min(x, row["mean"]) > 0):
            lines.setdefault(name, []).append((x, row["mean"]))
    return lines


def _number(row: Row, label: str) -> float | None:
    try:
        number = float(row["labels"][label])
    except (KeyError, ValueError):
        return None
    return number if abs(number) < _LARGEST else None


def _line_chart(
    plot: Plot, unit: str, lines: dict[str, list[tuple[float, float]]], is_joined: bool
) -> Chart:
    highest = sorted(lines, key=lambda name: -sum(y for _, y in lines[name]))[:MOST_LINES]
    shown = [name for name in lines if name in highest]
    over_time = plot.x == "time"
    data: list[Spec] = [
        {"name": name, "x": x, "y": y, "piece": piece}
        for name in shown
        for piece, x, y in _pieces(sorted(lines[name]), over_time)
    ]
    scale = {"type": "log", "nice": False, "padding": 12} if plot.log else {}
    axis = {"format": ",.4~r"}
    if over_time:
        x: Spec = {"type": "temporal", "title": "UTC", "scale": {"type": "utc"}}
        x["axis"] = {"format": "%H:%M:%S", "labelOverlap": True, "labelSeparation": 8}
    else:
        x = {"type": "quantitative", "title": _title(wording.words(plot.x), plot), "scale": scale}
        x["axis"] = _decades([row["x"] for row in data]) if plot.log else axis
    y_axis = _decades([row["y"] for row in data]) if plot.log else axis
    y = {"type": "quantitative", "title": _title(unit, plot), "scale": scale, "axis": y_axis}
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
    notes += ["A point is the mean of several samples."] * is_joined
    return Chart(plot.title, draw(spec | {"mark": mark, "encoding": encoding}), " ".join(notes))


def _pieces(
    points: Sequence[tuple[float, float]], may_break: bool
) -> Iterator[tuple[int, float, float]]:
    """A line across a missing sample would show a value that nobody measured."""
    steps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(points)]
    widest = _GAP * statistics.median_low(steps) if steps and may_break else math.inf
    pieces = itertools.accumulate((step > widest for step in steps), initial=0)
    return ((piece, *point) for piece, point in zip(pieces, points, strict=True))


def _decades(numbers: Sequence[float]) -> Spec:
    """Over several decades, Vega's own ticks crowd each other."""
    low, high = math.ceil(math.log10(min(numbers))), math.floor(math.log10(max(numbers)))
    ticks = {"values": [10.0**power for power in range(low, high + 1)]} if high - low >= 2 else {}
    return {"format": ",.4~r", "labelOverlap": True, "labelSeparation": 8, **ticks}


def _title(text: str, plot: Plot) -> str | None:
    return f"{text} (log scale)" if plot.log else text or None


def _bar_chart(findings: Findings, plot: Plot, unit: str, figures: Sequence[Row]) -> Chart:
    shown = figures[:MOST_BARS]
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
