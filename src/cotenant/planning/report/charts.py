"""The charts of simulations. Each says on its face that it is simulated, as it may be cut out.

Makes a large grid small enough to read.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, TypeVar

from markupsafe import Markup

from cotenant.reporting.charts import PALETTE, Spec, draw

Row = Mapping[str, Any]
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross")
_THIRD, _HALF = {"width": 320, "height": 220}, {"width": 490, "height": 270}
_OF_CAPACITY = "% of GPU capacity"
_ROOMY = {"axis": {"titlePadding": 10}}
_GREY = "#888"


def series_colours(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, cycle(PALETTE), strict=False))


def curve_chart(
    points: Sequence[Row], field: str, title: str, policies: Sequence[str]
) -> Markup | None:
    rows = [
        {"series": each["policy"], "x": each["arrived_pct"], "y": each[field]} for each in points
    ]
    encoding = {
        "x": _axis("x", f"Arrived demand, {_OF_CAPACITY}", zero=False, nice=False),
        "y": _axis("y", _OF_CAPACITY, zero=field != "allocation_pct"),
        "color": _series(policies, list(series_colours(policies).values())),
    }
    mark = {"type": "line", "strokeWidth": 1.8}
    return _draw(title, rows, _THIRD | {"mark": mark, "encoding": encoding})


def cause_chart(rows: Sequence[Row]) -> Markup | None:
    causes = list(dict.fromkeys(row["cause"] for row in rows))
    # From the palette's other end, since the policies beside it have the first colours.
    colour = _series(causes, list(reversed(PALETTE))) | {"field": "cause"}
    encoding = {
        "y": {"field": "policy", "type": "nominal", "sort": None, "title": None},
        "x": _axis("pct", _OF_CAPACITY),
        "color": colour,
    }
    size = _THIRD | {"width": 300}
    spec = size | {"mark": {"type": "bar", "height": {"band": 0.7}}, "encoding": encoding}
    return _draw("Fragmented at 100%, by cause", rows, spec)


def waiting_chart(marks: Sequence[Row], series: str, names: Sequence[str]) -> Markup | None:
    # Waits run from none at all to weeks.
    waits = sorted(each["wait"] for each in marks if each["wait"] > 0)
    x = _axis("wait", "Mean wait, hours")
    if waits and waits[-1] > 20 * waits[len(waits) // 4]:
        ticks = [10.0**power for power in range(-3, 9)]
        ticks = [tick for tick in ticks if waits[len(waits) // 20] / 10 <= tick <= waits[-1]]
        x = _axis("wait", "Mean wait, hours (log scale)", type="symlog", constant=ticks[0])
        x |= {"axis": {"values": [0, *ticks], "format": ",~r"}}
    place = {"x": x, "y": _axis("cost", "Cloud cost, GPU-hours an hour")}
    title = None if series == "waiting_policy" else series.replace("_", " ")
    shapes = [shape for shape, _ in zip(cycle(_SHAPES), names, strict=False)]
    styled = place | {
        "color": _series(names, list(series_colours(names).values()), title),
        "shape": _series(names, shapes, title),
    }
    is_crowded = len(marks) > 60
    others = {"size": 22 if is_crowded else 60, "opacity": 0.4 if is_crowded else 0.75}
    only_unbeaten = [{"filter": "datum.unbeaten"}]
    line = {"type": "line", "interpolate": "step-after", "color": _GREY, "strokeWidth": 1}
    layers = [
        {"mark": {"type": "point", "filled": True} | others, "encoding": styled},
        {"mark": line, "encoding": place, "transform": only_unbeaten},
        {
            "mark": {"type": "point", "filled": True, "size": 70, "opacity": 1},
            "encoding": styled,
            "transform": only_unbeaten,
        },
    ]
    return _draw("Cost against waiting", marks, _HALF | {"layer": layers})


def fleet_chart(bars: Sequence[Row], title: str) -> Markup | None:
    rows = [{**bar, "end": bar["high"] or bar["value"]} for bar in bars if bar["value"] is not None]
    # Two devices may have an arm of the same name, and their bars must not be added up.
    labels = {"labelExpr": "slice(datum.label, indexof(datum.label, ' ') + 1)", "labelLimit": 240}
    rows = [row | {"label": f"{row['case']} {row['label']}"} for row in rows]
    y = {"field": "label", "type": "nominal", "sort": None, "title": None, "axis": labels}
    x = _axis("value", title)
    bar = {
        "color": {"field": "colour", "type": "nominal", "scale": None},
        "opacity": {"field": "opacity", "type": "quantitative", "scale": None},
    }
    layers = [
        {"mark": {"type": "bar", "height": {"band": 0.65}}, "encoding": {"x": x} | bar},
        {
            "mark": {"type": "rule", "color": _GREY, "strokeWidth": 2.5},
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


def _draw(title: str, rows: Sequence[Row], spec: Spec) -> Markup | None:
    heading = {"text": f"{title} (simulated)", "anchor": "start", "fontSize": 12}
    return draw(spec | {"title": heading, "data": {"values": rows}}) if rows else None


def _axis(field: str, title: str, **scale: object) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, "scale": scale} | _ROOMY


def _series(names: Sequence[str], looks: Sequence[str], title: str | None = None) -> Spec:
    return {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": names, "range": looks},
        "legend": {"title": title},
    }


T = TypeVar("T")


def varying(rows: Sequence[Row], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(row.get(name) != rows[0].get(name) for row in rows)]


def spread(items: Sequence[T], most: int) -> list[T]:
    """The first, the last, and evenly between them."""
    if len(items) <= most:
        return list(items)
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


def as_typed(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(as_typed, value)) or "none"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.6g}"
    return "none" if value is None or value == "" else str(value)
