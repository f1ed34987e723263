"""Draws the charts of simulations, and picks what to show of a large grid of cases.

Each chart's title says that it is simulated, because a chart may be copied out of its page.
"""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import TypeVar

from markupsafe import Markup

from cotenant.reporting.charts import GREY, PALETTE, Spec, draw_titled, number_axis
from cotenant.reporting.formats import AnyRow

_T = TypeVar("_T")
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross")
# The sizes of charts that take a third and a half of the page's width.
_THIRD, _HALF = {"width": 320, "height": 220}, {"width": 490, "height": 270}
_OF_CAPACITY = "% of GPU capacity"


def series_colours(names: Sequence[str]) -> dict[str, str]:
    """Give each name a colour of the palette, in order."""
    return dict(zip(names, cycle(PALETTE), strict=False))


def curve_chart(
    points: Sequence[AnyRow], field: str, title: str, policies: Sequence[str]
) -> Markup | None:
    """Draw one metric of a placement against the demand that has arrived, for each policy."""
    rows = [
        {"series": each["policy"], "x": each["arrived_pct"], "y": each[field]} for each in points
    ]
    encoding = {
        "x": number_axis("x", f"Arrived demand, {_OF_CAPACITY}", zero=False, nice=False),
        "y": number_axis("y", _OF_CAPACITY, zero=field != "allocation_pct"),
        "color": _series(policies, list(series_colours(policies).values())),
    }
    mark = {"type": "line", "strokeWidth": 1.8}
    return _draw(title, rows, _THIRD | {"mark": mark, "encoding": encoding})


def cause_chart(rows: Sequence[AnyRow]) -> Markup | None:
    """Draw each policy's fragmented capacity at 100% of demand, stacked by cause."""
    causes = list(dict.fromkeys(row["cause"] for row in rows))
    # Use the palette backwards, since the policies in the next chart have its first colours.
    colour = _series(causes, list(reversed(PALETTE))) | {"field": "cause"}
    encoding = {
        "y": {"field": "policy", "type": "nominal", "sort": None, "title": None},
        "x": number_axis("pct", _OF_CAPACITY),
        "color": colour,
    }
    size = _THIRD | {"width": 300}
    spec = size | {"mark": {"type": "bar", "height": {"band": 0.7}}, "encoding": encoding}
    return _draw("Fragmented at 100%, by cause", rows, spec)


def waiting_chart(marks: Sequence[AnyRow], series: str, names: Sequence[str]) -> Markup | None:
    """Draw cloud cost against mean wait, with a line through the Pareto-optimal cases.

    `series` is the setting that colours the marks, and `names` are its values.
    """
    # Waits range from zero to weeks, so a wide range gets a log scale that can show zero.
    waits = sorted(each["wait"] for each in marks if each["wait"] > 0)
    x = number_axis("wait", "Mean wait, hours")
    if waits and waits[-1] > 20 * waits[len(waits) // 4]:
        ticks = [10.0**power for power in range(-3, 9)]
        ticks = [tick for tick in ticks if waits[len(waits) // 20] / 10 <= tick <= waits[-1]]
        x = number_axis("wait", "Mean wait, hours (log scale)", type="symlog", constant=ticks[0])
        x |= {"axis": {"values": [0, *ticks], "format": ",~r"}}
    position = {"x": x, "y": number_axis("cost", "Cloud cost, GPU-hours an hour")}
    title = None if series == "waiting_policy" else series.replace("_", " ")
    shapes = [shape for shape, _ in zip(cycle(_SHAPES), names, strict=False)]
    styled = position | {
        "color": _series(names, list(series_colours(names).values()), title),
        "shape": _series(names, shapes, title),
    }
    is_crowded = len(marks) > 60
    others = {"size": 22 if is_crowded else 60, "opacity": 0.4 if is_crowded else 0.75}
    only_unbeaten = [{"filter": "datum.unbeaten"}]
    line = {"type": "line", "interpolate": "step-after", "color": GREY, "strokeWidth": 1}
    layers = [
        {"mark": {"type": "point", "filled": True} | others, "encoding": styled},
        {"mark": line, "encoding": position, "transform": only_unbeaten},
        {
            "mark": {"type": "point", "filled": True, "size": 70, "opacity": 1},
            "encoding": styled,
            "transform": only_unbeaten,
        },
    ]
    return _draw("Cost against waiting", marks, _HALF | {"layer": layers})


def fleet_chart(bars: Sequence[AnyRow], title: str) -> Markup | None:
    """Draw a bar for each sharing configuration, with a line for its range."""
    rows = [{**bar, "end": bar["high"] or bar["value"]} for bar in bars if bar["value"] is not None]
    # Two devices may have an arm of the same name, and their bars must not be added up.
    labels = {"labelExpr": "slice(datum.label, indexof(datum.label, ' ') + 1)", "labelLimit": 240}
    rows = [row | {"label": f"{row['case']} {row['label']}"} for row in rows]
    y = {"field": "label", "type": "nominal", "sort": None, "title": None, "axis": labels}
    x = number_axis("value", title)
    bar = {
        "color": {"field": "colour", "type": "nominal", "scale": None},
        "opacity": {"field": "opacity", "type": "quantitative", "scale": None},
    }
    layers = [
        {"mark": {"type": "bar", "height": {"band": 0.65}}, "encoding": {"x": x} | bar},
        {
            "mark": {"type": "rule", "color": GREY, "strokeWidth": 2.5},
            "encoding": {"x": x | {"field": "low"}, "x2": {"field": "high"}},
            "transform": [{"filter": "isValid(datum.low) && isValid(datum.high)"}],
        },
        {
            "mark": {"type": "text", "align": "left", "dx": 6},
            "encoding": {"x": x | {"field": "end"}, "text": {"field": "value", "format": ",.5~r"}},
        },
    ]
    size = {"width": 380, "height": {"step": 26}}
    return _draw(title, rows, size | {"encoding": {"y": y}, "layer": layers})


def _draw(title: str, rows: Sequence[AnyRow], spec: Spec) -> Markup | None:
    return draw_titled(f"{title} (simulated)", rows, spec) if rows else None


def _series(names: Sequence[str], styles: Sequence[str], title: str | None = None) -> Spec:
    """Return a channel that gives each series the colour or shape at its index in `styles`."""
    return {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": names, "range": styles},
        "legend": {"title": title},
    }


def varying(rows: Sequence[AnyRow], names: Iterable[str]) -> list[str]:
    """Return those of the named columns whose value is not the same in all rows."""
    return [name for name in names if any(row.get(name) != rows[0].get(name) for row in rows)]


def spread(items: Sequence[_T], most: int) -> list[_T]:
    """Return at most `most` evenly spaced items, including the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]
