"""The report's section on how a shared GPU's power divides among its tenants."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from markupsafe import Markup

from cotenant.reporting.charts import draw
from cotenant.reporting.formats import grouped

Row = Mapping[str, Any]
_MOST_BARS = 30
_TENANT_COLOURS = ("#3f8fd2", "#2fa58b", "#8d78d6", "#6fb7e8", "#79b94f", "#c57bc0")
_IDLE_COLOUR, _UNATTRIBUTED_COLOUR, _PREDICTED_COLOUR = "#8a919c", "#e0b04a", "#e0483e"


def energy_section(rows: Sequence[Row]) -> dict[str, Any] | None:
    """None unless a model was applied to some point. `rows` are of `results.tenant_energy`."""
    models = {row["model_id"]: row for row in rows if row["model_id"]}
    if not models:
        return None
    # A mean over points with different parts known would not add up.
    alike = defaultdict(list)
    for point in grouped(rows, "point_id").values():
        known = tuple((row["part"], row["tenant"], row["energy_j"] is None) for row in point)
        alike[(*(point[0][key] for key in ("arm", "load", "verified", "model_id")), known)].append(
            point
        )
    lines = [_line(points) for points in alike.values()]
    return {
        "lines": lines,
        "models": list(models.values()),
        "caveats": sorted(
            {each for row in rows for each in (row["model_caveat"] or "").split("; ")} - {""}
        ),
        "chart": _chart(lines) if len(lines) <= _MOST_BARS else None,
    }


def _line(points: Sequence[Sequence[Row]]) -> dict[str, Any]:
    firsts = [point[0] for point in points]
    idle, *tenants, rest = (
        {
            "name": rows[0]["tenant"] or rows[0]["part"],
            "watts": _mean(row["power_mean_w"] for row in rows),
            "joules_per_token": _mean(row["dynamic_joules_per_token"] for row in rows),
        }
        for rows in zip(*points, strict=True)
    )
    reasons = (each for point in points for each in (point[-1]["reason"] or "").split("; "))
    return {key: firsts[0][key] for key in ("arm", "load", "verified")} | {
        "points": len(points),
        "measured_w": _mean(row["measured_power_w"] for row in firsts),
        "predicted_w": _mean(row["predicted_power_w"] for row in firsts),
        "idle": idle,
        "tenants": [each for each in tenants if each["watts"] is not None],
        "unattributed": rest,
        "reason": "; ".join(dict.fromkeys(filter(None, reasons))),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else fmean(each or 0 for each in listed)


def _chart(lines: Sequence[Row]) -> Markup:
    labels = [f"{line['arm']}, load {line['load']:g}" for line in lines]
    # Vega-Lite would stack two lines of one label into one bar.
    labels = [
        f"{label} ({labels[:index].count(label) + 1})" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]
    bars = [
        {"line": label, "part": part["name"], "watts": part["watts"], "place": place}
        for label, line in zip(labels, lines, strict=True)
        for place, part in enumerate([line["idle"], *line["tenants"], line["unattributed"]])
        if part["watts"]
    ]
    ticks = [
        {"line": label, "part": "predicted whole", "watts": line["predicted_w"]}
        for label, line in zip(labels, lines, strict=True)
        if line["predicted_w"] is not None
    ]
    tenants = dict.fromkeys(each["name"] for line in lines for each in line["tenants"])
    colours = {
        "idle": _IDLE_COLOUR,
        **{name: _TENANT_COLOURS[n % len(_TENANT_COLOURS)] for n, name in enumerate(tenants)},
        "unattributed": _UNATTRIBUTED_COLOUR,
        "predicted whole": _PREDICTED_COLOUR,
    }
    scale = {"domain": list(colours), "range": list(colours.values())}
    encoding = {
        "y": {"field": "line", "type": "nominal", "title": None, "scale": {"domain": labels}},
        "x": {
            "field": "watts",
            "type": "quantitative",
            "title": "Measured power, W, in estimated parts",
        },
        "color": {"field": "part", "scale": scale, "legend": {"title": None, "columns": 6}},
    }
    layers = [
        {"data": {"values": bars}, "mark": "bar", "encoding": {"order": {"field": "place"}}},
        {
            "data": {"values": ticks},
            "mark": {"type": "tick", "thickness": 3, "size": 24, "opacity": 1},
        },
    ]
    return draw({"width": 640, "height": {"step": 26}, "encoding": encoding, "layer": layers})
