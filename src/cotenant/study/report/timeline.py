"""The chart of a device's telemetry over time, with load points and faults marked."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from markupsafe import Markup

from cotenant.reporting.charts import ArmStyles, Row, Spec, draw

_READINGS = {
    "utilization_pct": "Busy, %",
    "power_w": "Power, W",
    "gpu_memory_used_mib": "Memory, MiB",
    "temperature_c": "Temp., °C",
    "other_cpu_cores": "Other work, cores",
}
# More would run into each other.
_MOST_LABELS = 16


def timeline_chart(
    samples: Sequence[Row],
    runs: Sequence[Row],
    points: Sequence[Row],
    injections: Sequence[Row],
    styles: ArmStyles,
) -> Markup | None:
    readings = [name for name in _READINGS if any(row[name] is not None for row in samples)]
    if not readings:
        return None
    start: datetime = samples[0]["sampled_at"]
    arms = {run["run_id"]: run["arm"] for run in runs}

    def minute(time: datetime, ahead_ms: float | None = None) -> float:
        return round((time - timedelta(milliseconds=ahead_ms or 0) - start).total_seconds() / 60, 4)

    lines = [
        {name: row[name] and round(row[name], 2) for name in readings}
        | {"at": minute(row["sampled_at"]), "arm": arms[row["run_id"]]}
        | {"line": f"{row['run_id'].hex[:8]} {row['attempt']} {row['device']}"}
        for row in samples
    ]
    phases = [
        {
            "at": minute(point["window_start"], point["clock_offset_ms"]),
            "until": minute(point["window_end"], point["clock_offset_ms"]),
            "label": f"{point['load']:g}",
        }
        for point in points
        if point["window_start"]
    ]
    faults = [{"at": minute(row["injected_at"]), "label": row["fault"]} for row in injections]
    last = max(row.get("until", row["at"]) for row in (*lines, *phases, *faults))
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
        marks = _marks(x, phases, faults, with_labels=name == readings[0])
        panels.append({"width": 1020, "height": 95, "layer": [*marks, line]})
    return draw({"data": {"values": lines}, "vconcat": panels, "spacing": 10})


def _marks(x: Spec, phases: list[Spec], faults: list[Spec], with_labels: bool) -> list[Spec]:
    def layer(rows: list[Spec], mark: Spec, **encoding: Spec) -> Spec:
        return {"data": {"values": rows}, "mark": mark, "encoding": {"x": x, **encoding}}

    layers = [
        layer(phases, {"type": "rect", "color": "#888", "opacity": 0.2}, x2={"field": "until"}),
        layer(faults, {"type": "rule", "color": "#d33", "strokeDash": [3, 2]}),
    ]
    for rows, above in ((phases, 6), (faults, 20)):
        if with_labels and len(rows) <= _MOST_LABELS * (3 if rows is phases else 1):
            text = {"type": "text", "y": -above, "align": "left", "fontSize": 10}
            layers.append(layer(rows, text, text={"field": "label"}))
    return [each for each in layers if each["data"]["values"]]
