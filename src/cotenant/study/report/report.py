"""The report of a study or run, with its charts and its HTML page for Airflow or offline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from markupsafe import Markup

from cotenant.config.identity import PROBE_DAG_ID
from cotenant.config.services import SETTINGS_OF_KIND
from cotenant.power.report.tenant_energy import energy_section
from cotenant.probes.report.report import probes_section
from cotenant.reporting.charts import GREY, Spec, draw, mode_colours
from cotenant.reporting.formats import AnyRow, Format, grouped
from cotenant.reporting.pages import Templates
from cotenant.reporting.report import NOTICE_CODES, OFFLINE, PageContext, Report
from cotenant.study.report import services, terminal
from cotenant.study.report.content import (
    TABLES,
    InjectionRow,
    PointRow,
    RunRow,
    StudyContent,
    TimelineRow,
)
from cotenant.study.verdict.arms import ONLY_SCENARIO, arms_by_fact, by_scenario
from cotenant.study.verdict.capacity import common_throughput
from cotenant.study.verdict.facts import CHAT_FIGURES, COUNTERPARTS, FIGURES, LATENCY_LABELS
from cotenant.study.verdict.isolation import ISOLATION_LEVELS
from cotenant.study.verdict.judgement import Judgement
from cotenant.study.verdict.rows import ComparisonRow, EstimateRow, FrontierRow
from cotenant.study.verdict.wording import causes, limit_text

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
    """Plot throughput against latency for each arm and load, or return None with no data.

    Marks that are not on the Pareto frontier are faded.
    """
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
    """Draw the device's telemetry over time, with measurement windows and faults marked.

    Returns None if there is no telemetry.
    """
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
    """Return a Vega-Lite layer, limited to the rows whose field `only` is true if one is named.

    With a leading "!", it is limited to the rows where that field is false.
    """
    test = f"!datum.{only[1:]}" if only.startswith("!") else f"datum.{only}"
    return {"mark": mark, "encoding": encoding, "transform": [{"filter": test}] if only else []}


def _excluded_metrics(bars: Sequence[str], kind: str) -> str:
    """Name the metrics of one kind of tenant that an audit flag excludes."""
    if set(bars) >= set(CHAT_FIGURES):
        return "every metric"
    own = (name for name in bars if kind == "chat" or name in COUNTERPARTS)
    return "; ".join(FIGURES[name].label for name in own) or "nothing"


_TEMPLATES = Templates(
    "study",
    "power",
    "probes",
    causes=causes,
    excluded_metrics=_excluded_metrics,
    limit_text=limit_text,
    metric_label=services.metric_label,
    notes=services.notes,
    goal_in_words=terminal.goal_in_words,
    label=lambda figure: FIGURES[figure].label if figure in FIGURES else figure,
)


class StudyReport(StudyContent, Report):
    """The report of a study, or of one run."""

    def page(self, context: PageContext = OFFLINE) -> str:
        judgement = self.judgement
        modes = {arm.name: arm.mode for arm in judgement.arms}
        colours = mode_colours(modes.values())
        styles, colour = ArmStyles(modes, colours), {a: colours[m] for a, m in modes.items()}
        general = [caveat for caveat in self.caveats if caveat.scenario is None]
        may_see_probes = context.may_see({"dag_id": PROBE_DAG_ID, "dag_ids": []})
        nearest = self.nearest_probes if may_see_probes else []
        return _TEMPLATES.render(
            "study/report.html",
            report=self,
            subject=self.subject,
            goal=judgement.goal,
            base=context.base,
            query=context.query and f"?{context.query}",
            is_live=self.subject["status"] == "running",
            refresh=context.should_refresh(self.subject["status"]),
            colour=colour,
            scenarios=[
                _scenario(self, name, styles, colour) for name in by_scenario(judgement.arms)
            ],
            timeline=timeline_chart(self.timeline, self.runs, self.points, self.injections, styles),
            energy=energy_section(self.tenant_energy),
            setup=arms_by_fact(judgement.study.runs),
            tables=TABLES,
            probes=probes_section(self.connection, self.sidecar_probes, nearest),
            simulations=list(filter(context.may_see, self.simulations)),
            notices=[caveat for caveat in general if caveat.code in NOTICE_CODES],
            caveats=[caveat for caveat in general if caveat.code not in NOTICE_CODES],
            kinds={(a.scenario, a.service_name): a.kind for a in judgement.parts if a.runs},
            latencies=_latencies_in_form(judgement),
            single_tenant_arms={arm.name for arm in judgement.arms if arm.tenants == 1},
        )

    def print(self, form: Format) -> None:
        terminal.print_standings(self, form)

    def print_result(self, form: Format) -> None:
        terminal.print_result(self, form)

    def failure_causes(self) -> list[str]:
        of_runs = [f"{run['arm']}: {run['failure']}" for run in self.runs if run["failure"]]
        of_study = self.subject["failure"] if self.subject["kind"] == "study" else None
        return [of_study, *of_runs] if of_study else of_runs


def _latencies_in_form(judgement: Judgement) -> list[str]:
    """Return the params of the latency limits that some tenant of the study can have."""
    kinds = {part.kind for part in judgement.parts}
    usable = {key for kind, keys in SETTINGS_OF_KIND.items() if kind in kinds for key in keys}
    return [key for name in LATENCY_LABELS if (key := f"slo_{name}_ms") in usable]


def _scenario(
    content: StudyContent, name: str, styles: ArmStyles, colour: Mapping[str, str]
) -> dict[str, Any]:
    """Return the page's advice, tables and charts for one set of arms that are ranked together."""
    judgement = content.judgement
    estimates = [row for row in judgement.estimates if row["scenario"] == name]
    frontier = [row for row in judgement.frontier if row["scenario"] == name]
    results = services.shown([row for row in judgement.service_results if row["scenario"] == name])
    if name in judgement.mixes:
        charts = services.charts(results, colour)
    else:
        throughput = common_throughput(by_scenario(judgement.arms)[name])
        charts = _tradeoff_charts(estimates, throughput, judgement.goal.limits_ms, styles)
    # Where the loads are equal, the comparison per tenant would repeat the one per device.
    comparisons = [
        row
        for row in judgement.comparisons
        if row["scenario"] == name
        if row["basis"] == "per_device" or row["load"] != row["baseline_load"] or row["service"]
    ]
    return {
        "name": None if name == ONLY_SCENARIO else name,
        "advice": next(advice for advice in judgement.advice if advice.scenario == name),
        "caveats": [caveat for caveat in content.caveats if caveat.scenario == name],
        "standings": [row for row in judgement.standings if row["scenario"] == name],
        "is_mix": name in judgement.mixes,
        "services": results,
        "only_load": services.only_load(results),
        "charts": charts,
        "estimates": _pivot(estimates),
        "comparisons": {
            key: _pivot(rows)
            for key, rows in grouped(comparisons, "baseline", "basis", "service").items()
        },
        "frontier": frontier,
        "frontier_chart": frontier_chart(frontier, styles),
    }


def _tradeoff_charts(
    estimates: Sequence[EstimateRow],
    throughput: str,
    limits_ms: Mapping[str, float],
    styles: ArmStyles,
) -> list[Markup]:
    """Draw throughput against each latency that the estimates have."""
    usable = Counter(row["figure"] for row in estimates if not row["barred_by"])
    charts = []
    for name in LATENCY_LABELS:
        # Draw the p99, unless the median has more values that are not excluded.
        for latency in sorted((f"{name}_p99_ms", f"{name}_p50_ms"), key=lambda f: -usable[f]):
            if chart := tradeoff_chart(
                estimates, throughput, latency, limits_ms.get(name, 0), styles
            ):
                charts.append(chart)
                break
    return charts


def _pivot(rows: Sequence[EstimateRow | ComparisonRow]) -> dict[str, Any]:
    """Arrange rows as a table with a line for each arm and load, and a column for each metric."""
    lines = grouped(rows, "arm", "load").values()
    return {
        "figures": [name for name in FIGURES if any(row["figure"] == name for row in rows)],
        "lines": [(line[0], {row["figure"]: row for row in line}) for line in lines],
        "rows": rows,
    }
