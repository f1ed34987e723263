"""The charts of a study: throughput against latency, the Pareto frontier, and the timeline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from markupsafe import Markup

from cotenant.reporting.charts import GREY, Spec, draw
from cotenant.reporting.formats import AnyRow
from cotenant.study.report.content import InjectionRow, PointRow, RunRow, TimelineRow
from cotenant.study.verdict.facts import FIGURES
from cotenant.study.verdict.isolation import ISOLATION_LEVELS
from cotenant.study.verdict.rows import EstimateRow, FrontierRow

# Several arms of one mode share its colour, and differ in shape and dashes.
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross", "triangle-down")
_DASHES = ([1, 0], [6, 3], [2, 2], [8, 3, 2, 3])
# An interval is cut off at this factor beyond the values, or one noisy arm would flatten the rest.
_MAX_INTERVAL_FACTOR = 2
_SIZE = {"width": 490, "height": 250}
_READINGS = {
    "utilization_pct": "Busy, %",
    "power_w": "Power, W",
    "gpu_memory_used_mib": "Memory, MiB",
    "temperature_c": "Temp., °C",
    "other_cpu_cores": "Other work, cores",
}
# With more faults than this, or three times as many points, labels would overlap and are left out.
_MAX_LABELS = 16


class ArmStyles:
    """The colour, shape and dashes of each arm, which are the same in all of a page's charts."""

    def __init__(self, modes: Mapping[str, str], colours: Mapping[str, str]) -> None:
        """Take the mode of each arm, and the colour of each mode."""
        self._modes, self._colours = modes, colours
        seen, self._index_in_mode = Counter[str](), {}
        for arm, mode in modes.items():
            self._index_in_mode[arm] = seen[mode]
            seen[mode] += 1

    def channels(self, rows: Sequence[AnyRow], *names: str) -> Spec:
        """Return the named Vega-Lite channels, such as "color", for the arms in `rows`."""
        arms = [arm for arm in self._modes if any(row["arm"] == arm for row in rows)]
        ranges = {
            "color": [self._colours[self._modes[arm]] for arm in arms],
            "shape": [_SHAPES[self._index_in_mode[arm] % len(_SHAPES)] for arm in arms],
            "strokeDash": [_DASHES[self._index_in_mode[arm] % len(_DASHES)] for arm in arms],
        }
        return {
            name: {
                "field": "arm",
                "type": "nominal",
                "scale": {"domain": arms, "range": ranges[name]},
                "legend": {"title": None} if name != "strokeDash" else None,
            }
            for name in names
        }


def tradeoff_chart(
    estimates: Sequence[EstimateRow],
    throughput: str,
    latency: str,
    limit_ms: float,
    styles: ArmStyles,
) -> Markup | None:
    """Draw throughput against latency, with a line through each arm's loads.

    `throughput` and `latency` name the metrics, and `limit_ms` is the SLO, or 0 for none.
    Returns None if no load has both metrics.
    """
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
    top_rate, waits = max(rates) * _MAX_INTERVAL_FACTOR, [*waits, *filter(None, [limit_ms])]
    lowest, highest = min(waits) / _MAX_INTERVAL_FACTOR, max(waits) * _MAX_INTERVAL_FACTOR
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
        layers.append(limit | {"mark": {"type": "rule", "strokeDash": [4, 4], "color": GREY}})
        layers.append(limit | {"mark": {"type": "text", "text": "SLO", "x": 18, "dy": -7}})
    return draw(_SIZE | {"data": {"values": rows}, "layer": layers})


def frontier_chart(frontier: Sequence[FrontierRow], styles: ArmStyles) -> Markup | None:
    """Draw each arm at each load, faded unless it is on the Pareto frontier, or return None."""
    rows: list[Spec] = [
        {
            "arm": row["arm"],
            "throughput": row["throughput"],
            "latency_ms": row["latency_ms"],
            "isolation": row["isolation"],
            "on_frontier": row["on_frontier"],
            "tenants": row["tenants"] or 1,
        }
        for row in frontier
        if row["latency_ms"] > 0
    ]
    if not rows:
        return None
    rate, wait = FIGURES[frontier[0]["throughput_figure"]], FIGURES[frontier[0]["latency_figure"]]
    grey = {"symbolFillColor": GREY, "symbolStrokeColor": GREY}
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
            "scale": {
                "domain": ISOLATION_LEVELS,
                "range": ["cross", "circle", "diamond", "square"],
            },
            "legend": grey | {"title": "Isolation", "orient": "right", "columns": 1},
        },
        "opacity": {"condition": {"test": "datum.on_frontier", "value": 1}, "value": 0.22},
    }
    mark = {"type": "point", "filled": True}
    return draw(_SIZE | {"width": 380, "data": {"values": rows}} | _layer(mark, encoding))


def timeline_chart(
    samples: Sequence[TimelineRow],
    runs: Sequence[RunRow],
    points: Sequence[PointRow],
    injections: Sequence[InjectionRow],
    styles: ArmStyles,
) -> Markup | None:
    """Draw the device's telemetry over time, with points and faults marked, or return None."""
    readings = [name for name in _READINGS if any(row.get(name) is not None for row in samples)]
    if not readings:
        return None
    start = samples[0]["sampled_at"]
    arms = {run["run_id"]: run["arm"] for run in runs}

    def minute(time: datetime, ahead_ms: float | None = None) -> float:
        return round((time - timedelta(milliseconds=ahead_ms or 0) - start).total_seconds() / 60, 4)

    def rounded(sample: AnyRow) -> Spec:
        return {name: sample[name] and round(sample[name], 2) for name in readings}

    lines = [
        rounded(row)
        | {"at": minute(row["sampled_at"]), "arm": arms[row["run_id"]]}
        | {"line": f"{row['run_id'].hex[:8]} {row['attempt']} {row['device']}"}
        for row in samples
    ]
    windows: list[Spec] = [
        {
            "at": minute(point["window_start"], point["clock_offset_ms"]),
            "until": minute(point["window_end"], point["clock_offset_ms"]),
            "label": f"{point['load']:g}",
        }
        for point in points
        if point["window_start"] and point["window_end"]
    ]
    faults: list[Spec] = [
        {"at": minute(row["injected_at"]), "label": row["fault"]} for row in injections
    ]
    last = max(row.get("until", row["at"]) for row in (*lines, *windows, *faults))
    at = {"field": "at", "type": "quantitative", "scale": {"domain": [0, last], "nice": False}}
    panels = []
    for name in readings:
        is_last = name == readings[-1]
        title = f"Minutes from {start:%Y-%m-%d %H:%M %Z}" if is_last else None
        x = at | {"axis": {"title": title, "labels": is_last, "grid": False, "tickCount": 10}}
        line = {
            "mark": {"type": "line", "strokeWidth": 1.3, "aria": False},
            "encoding": styles.channels(lines, "color")
            | {"x": x, "detail": {"field": "line"}}
            | {"y": {"field": name, "type": "quantitative", "title": _READINGS[name]}},
        }
        marks = _annotation_layers(x, windows, faults, with_labels=name == readings[0])
        panels.append({"width": 1020, "height": 95, "layer": [*marks, line]})
    return draw({"data": {"values": lines}, "vconcat": panels, "spacing": 10})


def _annotation_layers(
    x: Spec, windows: list[Spec], faults: list[Spec], with_labels: bool
) -> list[Spec]:
    """Return the layers that shade each point's window and draw a line at each fault."""

    def layer(rows: list[Spec], mark: Spec, **encoding: Spec) -> Spec:
        return {"data": {"values": rows}, "mark": mark, "encoding": {"x": x, **encoding}}

    layers = [
        layer(windows, {"type": "rect", "color": GREY, "opacity": 0.2}, x2={"field": "until"}),
        layer(faults, {"type": "rule", "color": "#d33", "strokeDash": [3, 2]}),
    ]
    for rows, above in ((windows, 6), (faults, 20)):
        if with_labels and len(rows) <= _MAX_LABELS * (3 if rows is windows else 1):
            text = {"type": "text", "y": -above, "align": "left", "fontSize": 10}
            layers.append(layer(rows, text, text={"field": "label"}))
    return [each for each in layers if each["data"]["values"]]


def _log_axis(field: str, title: str) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": f"{title} (log scale)",
        "scale": {"type": "log", "nice": False, "padding": 18},
        "axis": {"format": ",.4~r"},
    }


def _layer(mark: Spec, encoding: Spec, only: str = "") -> Spec:
    """Return a layer for the rows whose field `only` is true, or false if it starts with "!"."""
    test = f"!datum.{only[1:]}" if only.startswith("!") else f"datum.{only}"
    return {"mark": mark, "encoding": encoding, "transform": [{"filter": test}] if only else []}
