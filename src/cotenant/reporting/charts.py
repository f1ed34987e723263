"""Vega-Lite charts, drawn here as SVG, so that a page needs no script and no network.

One colour for each mode, the same in every chart and table, and legible on light and dark.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import vl_convert
from markupsafe import Markup

from cotenant.study.verdict.facts import FIGURES
from cotenant.study.verdict.isolation import LEVELS

Row = Mapping[str, Any]
Spec = dict[str, Any]

# Further arms of one mode keep its colour, and differ in these.
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross", "triangle-down")
_DASHES = ([1, 0], [6, 3], [2, 2], [8, 3, 2, 3])
# A wider interval is cut at the chart's edge, or one noisy arm would flatten all the others.
_WIDEST_REACH = 2
_SIZE = {"width": 490, "height": 250}
# The style sheet sets the colours of text and lines, for light and for dark.
_CONFIG = {
    "background": None,
    "font": "Liberation Sans, Arial, Helvetica, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": "normal", "tickCount": 6},
    "legend": {"labelFontSize": 12, "titleFontSize": 12, "labelLimit": 260, "symbolOpacity": 1}
    | {"orient": "bottom", "direction": "horizontal", "columns": 3},
}


class ArmStyles:
    def __init__(self, modes: Mapping[str, str], colours: Mapping[str, str]) -> None:
        """`modes` gives each arm's mode."""
        self._modes, self._colours = modes, colours
        seen, self._place = Counter[str](), {}
        for arm, mode in modes.items():
            self._place[arm] = seen[mode]
            seen[mode] += 1

    def channels(self, rows: Sequence[Row], *names: str, legend: bool = True) -> Spec:
        arms = [arm for arm in self._modes if any(row["arm"] == arm for row in rows)]
        ranges = {
            "color": [self._colours[self._modes[arm]] for arm in arms],
            "shape": [_SHAPES[self._place[arm] % len(_SHAPES)] for arm in arms],
            "strokeDash": [_DASHES[self._place[arm] % len(_DASHES)] for arm in arms],
        }
        return {
            name: {
                "field": "arm",
                "type": "nominal",
                "scale": {"domain": arms, "range": ranges[name]},
                "legend": {"title": None} if legend and name != "strokeDash" else None,
            }
            for name in names
        }


def draw(spec: Spec) -> Markup:
    return _svg(json.dumps(spec | {"config": _CONFIG}))


# A live page asks for the same chart again and again.
@lru_cache(maxsize=64)
def _svg(spec: str) -> Markup:
    return Markup(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))


def tradeoff_chart(
    estimates: Sequence[Row], throughput: str, latency: str, limit_ms: float, styles: ArmStyles
) -> Markup | None:
    """Throughput against a latency: a line for each arm, through its loads."""
    known = {(row["arm"], row["load"], row["figure"]): row for row in estimates}
    pairs = [
        (rate, known[arm, load, latency])
        for (arm, load, figure), rate in known.items()
        if figure == throughput and (arm, load, latency) in known
    ]
    pairs = [(rate, wait) for rate, wait in pairs if wait["value"] > 0]
    if not pairs:
        return None
    rates, waits = ([each["value"] for each in side] for side in zip(*pairs, strict=True))
    top_rate, waits = max(rates) * _WIDEST_REACH, [*waits, *filter(None, [limit_ms])]
    lowest, highest = min(waits) / _WIDEST_REACH, max(waits) * _WIDEST_REACH
    rows = [
        {
            "arm": rate["arm"],
            "load": rate["load"],
            "label": f"{rate['load']:g}",
            "x": rate["value"],
            "x_low": rate["low"],
            "x_high": rate["high"] and min(rate["high"], top_rate),
            "y": wait["value"],
            "y_low": wait["low"] and max(wait["low"], lowest),
            "y_high": wait["high"] and min(wait["high"], highest),
            "barred": bool(rate["barred_by"] or wait["barred_by"]),
        }
        for rate, wait in pairs
    ]
    x = {"field": "x", "type": "quantitative", "title": f"{FIGURES[throughput].label}, per device"}
    y = _log_axis("y", FIGURES[latency].label)
    plain = {"x": x, "y": y} | styles.channels(rows, "color")
    marked = plain | styles.channels(rows, "shape")
    whisker = {"type": "rule", "opacity": 0.45, "strokeWidth": 1.5}
    layers = [
        _layer(whisker, plain | {"x": x | {"field": "x_low"}, "x2": {"field": "x_high"}}, "x_low"),
        _layer(whisker, plain | {"y": y | {"field": "y_low"}, "y2": {"field": "y_high"}}, "y_low"),
        _layer(
            {"type": "line", "strokeWidth": 1.5},
            plain | styles.channels(rows, "strokeDash") | {"order": {"field": "load"}},
            "!barred",
        ),
        _layer({"type": "point", "size": 80, "opacity": 1, "filled": True}, marked, "!barred"),
        _layer({"type": "point", "size": 80, "opacity": 1}, marked, "barred"),
        _layer(
            {"type": "text", "dy": -11, "fontSize": 10},
            {"x": x, "y": y, "text": {"field": "label"}},
        ),
    ]
    if limit_ms:
        limit = {"data": {"values": [{"y": limit_ms}]}, "encoding": {"y": y}}
        layers.append(limit | {"mark": {"type": "rule", "strokeDash": [4, 4], "color": "#888"}})
        layers.append(limit | {"mark": {"type": "text", "text": "SLO", "x": 18, "dy": -7}})
    return draw(_SIZE | {"data": {"values": rows}, "layer": layers})


def frontier_chart(frontier: Sequence[Row], styles: ArmStyles) -> Markup | None:
    shown = ("arm", "throughput", "latency_ms", "isolation", "on_frontier")
    rows = [
        {key: row[key] for key in shown} | {"tenants": row["tenants"] or 1}
        for row in frontier
        if row["latency_ms"] > 0
    ]
    if not rows:
        return None
    rate, wait = (FIGURES[frontier[0][f"{name}_figure"]] for name in ("throughput", "latency"))
    grey = {"symbolFillColor": "#888", "symbolStrokeColor": "#888"}
    counts = sorted({row["tenants"] for row in rows})
    encoding = styles.channels(rows, "color") | {
        "x": {"field": "throughput", "type": "quantitative", "title": f"{rate.label}, per device"},
        "y": _log_axis("latency_ms", wait.label),
        "size": {
            "field": "tenants",
            "type": "ordinal",
            "scale": {"range": [70, min(400, 70 + 120 * (len(counts) - 1))]},
            "legend": grey | {"title": "Tenants", "orient": "right", "columns": 1},
        },
        "shape": {
            "field": "isolation",
            "type": "nominal",
            "scale": {"domain": LEVELS, "range": ["cross", "circle", "diamond", "square"]},
            "legend": grey | {"title": "Isolation", "orient": "right", "columns": 1},
        },
        "opacity": {"condition": {"test": "datum.on_frontier", "value": 1}, "value": 0.22},
    }
    mark = {"type": "point", "filled": True}
    return draw(_SIZE | {"width": 380, "data": {"values": rows}} | _layer(mark, encoding))


def _log_axis(field: str, title: str) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": f"{title} (log scale)",
        "scale": {"type": "log", "nice": False, "padding": 18},
        "axis": {"format": ",.4~r"},
    }


def _layer(mark: Spec, encoding: Spec, only: str = "") -> Spec:
    """`only` names a field that must be true, or with a leading ! false."""
    test = f"!datum.{only[1:]}" if only.startswith("!") else f"datum.{only}"
    return {"mark": mark, "encoding": encoding, "transform": [{"filter": test}] if only else []}


_KNOWN = {
    "exclusive": "#3f7fd9",
    "time_slicing": "#e8833a",
    "hami": "#2fa463",
    "mig": "#a868d6",
    "native_pair": "#8a8f98",
    "mps": "#df4f5a",
    "fractions": "#1fa9b8",
    "kai": "#b8960f",
    "mps_v3": "#e06fb0",
    "mps_plugin": "#a9714b",
    "dra": "#7fae2f",
    "gpushare": "#7b7be8",
    "volcano": "#5f9490",
}
PALETTE = tuple(_KNOWN.values())
# A study never has both a CPU mode and its GPU cousin.
_COUSINS = {
    "cpu_exclusive": "exclusive",
    "cpu_shared": "time_slicing",
    "cpu_quota": "hami",
    "cpu_partition": "mig",
}


def mode_colours(modes: Iterable[str]) -> dict[str, str]:
    """Any other mode gets a colour that these leave unused."""
    own = {mode: _KNOWN.get(_COUSINS.get(mode, mode)) for mode in modes}
    spare = cycle([each for each in PALETTE if each not in own.values()] or PALETTE)
    return {mode: colour or next(spare) for mode, colour in own.items()}
