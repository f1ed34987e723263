"""Draws Vega-Lite charts as SVG on the server, so that a page needs no script and no network.

Each mode has one colour, which is the same in every chart and table, and legible on light and dark.
"""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

from markupsafe import Markup

from cotenant.reporting.formats import AnyRow

# A Vega-Lite specification, or a part of one.
Spec = dict[str, Any]
GREY = "#888"
# The style sheet sets the colours of text and lines, for light and for dark.
_CONFIG = {
    "background": None,
    "font": "Liberation Sans, Arial, Helvetica, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": "normal", "tickCount": 6},
    "legend": {"labelFontSize": 12, "titleFontSize": 12, "labelLimit": 260, "symbolOpacity": 1}
    | {"orient": "bottom", "direction": "horizontal", "columns": 3},
}
_MODE_COLOURS = {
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
PALETTE = tuple(_MODE_COLOURS.values())
# A CPU mode takes the colour of the GPU mode that it resembles. No study has both.
_GPU_EQUIVALENTS = {
    "cpu_exclusive": "exclusive",
    "cpu_shared": "time_slicing",
    "cpu_quota": "hami",
    "cpu_partition": "mig",
}


def draw(spec: Spec) -> Markup:
    """Return a chart as SVG, in the style that all pages share."""
    return _svg(json.dumps(spec | {"config": _CONFIG}))


def draw_titled(title: str, rows: Sequence[AnyRow], spec: Spec) -> Markup:
    """Return a chart of `rows` as SVG, with the title inside the image."""
    heading = {"text": title, "anchor": "start", "fontSize": 12}
    return draw(spec | {"title": heading, "data": {"values": rows}})


def number_axis(field: str, title: str, **scale: object) -> Spec:
    """Return the encoding of a quantitative axis. `scale` takes Vega-Lite's scale properties."""
    axis = {"titlePadding": 10}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale, "axis": axis}


def mode_colours(modes: Iterable[str]) -> dict[str, str]:
    """Return each mode's colour. A user's own mode gets one that the other modes leave unused."""
    fixed = {mode: _MODE_COLOURS.get(_GPU_EQUIVALENTS.get(mode, mode)) for mode in modes}
    spare = cycle([colour for colour in PALETTE if colour not in fixed.values()] or PALETTE)
    return {mode: colour or next(spare) for mode, colour in fixed.items()}


# A page that reloads itself asks for the same chart again and again.
@lru_cache(maxsize=64)
def _svg(spec: str) -> Markup:
    import vl_convert  # Slow to import, and a command that only prints tables does not need it.

    return Markup(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))
