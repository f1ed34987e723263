"""Shows each service against its own SLO and against running alone, in tables and charts."""

import sys
from collections.abc import Callable, Mapping, Sequence

from markupsafe import Markup

from cotenant.common.text import listed, number, printable
from cotenant.reporting.charts import GREY, Spec, draw_titled
from cotenant.reporting.formats import (
    AnyRow,
    Format,
    NumberText,
    grouped,
    print_note,
    print_records,
    print_table,
)
from cotenant.study.verdict.arms import ONLY_SCENARIO
from cotenant.study.verdict.facts import ALONE_PREFIX, FIGURES, LATENCY_LABELS
from cotenant.study.verdict.judgement import Judgement
from cotenant.study.verdict.rows import ServiceResultRow
from cotenant.study.verdict.service_results import PROGRESS
from cotenant.study.verdict.wording import at_factors, limit_text

# No arm can have this name, since it holds a space.
_ALONE = "run alone"
_LIMIT_COLOUR = "#d33"
_VERDICTS = {True: "met", False: "MISSED", None: "unknown"}


def shown(rows: Sequence[ServiceResultRow]) -> list[ServiceResultRow]:
    """Return the rows by service, load and metric.

    The rows of a service alone are left out if it has others, since those repeat their values.
    """
    by_service = (each for _, each in sorted(grouped(rows, "service").items()))
    return [
        row
        for of_service in by_service
        for row in sorted(
            [row for row in of_service if not _is_alone(row)] or of_service,
            key=lambda row: (row["load"], [*LATENCY_LABELS, PROGRESS].index(row["metric"])),
        )
    ]


def _is_alone(row: ServiceResultRow) -> bool:
    return row["tenants"] == 1 and row["arm"].startswith(ALONE_PREFIX)


def only_load(rows: Sequence[ServiceResultRow]) -> str | None:
    """Name the load that all rows have, as in "at the stated load". With several, return None."""
    loads = {row["load"] for row in rows}
    return at_factors(loads) if len(loads) == 1 else None


def notes(rows: Sequence[ServiceResultRow]) -> list[str]:
    """Return each remark in the rows' notes once."""
    return list(dict.fromkeys(x for row in rows if row["note"] for x in row["note"].split("; ")))


def metric_label(row: ServiceResultRow) -> str:
    """Name a row's metric, such as "TTFT p99"."""
    if row["metric"] == PROGRESS:
        return PROGRESS
    return f"{LATENCY_LABELS[row['metric']]} p{row['percentile']:g}"


def print_results(judgement: Judgement, form: Format) -> None:
    """Print each service's latency against its limit and against its latency alone."""
    if form is not Format.TABLE:
        print_records(judgement.service_results, form, list(ServiceResultRow.__annotations__))
        return
    for (scenario,), of_scenario in grouped(judgement.service_results, "scenario").items():
        rows = shown(of_scenario)
        at = only_load(rows)
        title = "Each service, against its SLO and alone" + f", {at}" * bool(at)
        print(printable(title + f", with {scenario}" * (scenario != ONLY_SCENARIO)), end="\n\n")
        known = {
            heading: cell
            for heading, cell in _COLUMNS.items()
            if any(cell(row) is not None for row in rows) and not (at and heading == "load")
        }
        print_table(list(known), [[cell(row) for cell in known.values()] for row in rows])
        print()
    if rows := shown(judgement.service_results):
        print_note(
            "Load is the factor on each service's stated load. "
            * (not only_load(rows))
            + "A latency is that of the worst copy, trial and round, and a throughput that of "
            "one copy.",
            sys.stdout,
        )
    for note in notes(rows):
        names = dict.fromkeys(row["service"] for row in rows if note in notes([row]))
        print_note(f"For {listed(names)}: {note}.", sys.stdout)
    if any(row["barred_by"] for row in rows):
        print_note("* Excluded, so it cannot show a pass. The caveats below say why.", sys.stdout)


def _number(value: float | None, suffix: str = "") -> NumberText | None:
    return None if value is None else NumberText(number(value) + suffix)


def _interval(row: ServiceResultRow) -> str | None:
    low, high = row["slowdown_low"], row["slowdown_high"]
    return None if low is None else f"{number(low)} to {number(high)}"


def _percent(ratio: float | None) -> int | None:
    return None if ratio is None else round(100 * ratio)


_COLUMNS: dict[str, Callable[[ServiceResultRow], object]] = {
    "service": lambda row: row["service"],
    "load": lambda row: NumberText(f"{row['load']:g}"),
    "mode": lambda row: row["arm"],
    "SLO": lambda row: _VERDICTS[row["met"]] if row["limit_ms"] else None,
    "metric": metric_label,
    "ms": lambda row: _number(row["latency_ms"], "*" * bool(row["barred_by"])),
    "limit\nms": lambda row: row["limit_ms"] and NumberText(limit_text(row["limit_ms"])),
    "alone\nms": lambda row: _number(row["alone_latency_ms"]),
    "times\nas slow": lambda row: _number(row["slowdown"]),
    "95%\ninterval": _interval,
    "requests": lambda row: row["requests"],
    "throughput": lambda row: _number(
        row["throughput"], f" {FIGURES[row['throughput_figure']].label}"
    ),
    "% of\nalone": lambda row: _percent(row["throughput_ratio"]),
}


def print_faults(rows: Sequence[AnyRow]) -> None:
    """Print what each fault did to each service, if the runs list services and had faults."""
    headings = {"offender_service": "offender in\nplace of", "failed_requests": "failed\nrequests"}
    names = ("fault", "victim", "arm", "service", "offender_service", "verdict", "slowdown")
    if rows:
        print("\nWhat each service suffered, at worst\n")
        columns = [*names, "failed_requests"]
        cells = [[row[name] for name in columns] for row in rows]
        print_table([headings.get(name, name) for name in columns], cells, decimals=1)


def charts(rows: Sequence[ServiceResultRow], colour: Mapping[str, str]) -> list[Markup]:
    """Draw each service's metrics in each arm and alone, with the limit of its SLO.

    `colour` has each arm's colour. Excluded values are left out, unless they show a miss.
    """
    drawn = []
    for (service, metric), group in grouped(rows, "service", "metric").items():
        is_batch, marks = metric == PROGRESS, {}
        for row in group:
            alone = row["alone_throughput"] if is_batch else row["alone_latency_ms"]
            own = row["throughput"] if is_batch else row["latency_ms"]
            is_shown = not row["barred_by"] or row["met"] is False
            for arm, value in ((_ALONE, alone), (row["arm"], own if is_shown else None)):
                if value:
                    mark = {"arm": arm, "load": row["load"], "value": value, "text": number(value)}
                    marks[arm, row["load"]] = mark
        if not marks:
            continue
        arms = sorted(dict.fromkeys(arm for arm, _ in marks), key=lambda arm: arm != _ALONE)
        scale = {"domain": arms, "range": [colour.get(arm, GREY) for arm in arms]}
        unit = "steps/s" if is_batch else f"{metric_label(group[0])}, ms"
        draw = _lines if len({load for _, load in marks}) > 1 else _bars
        spec = draw(unit, scale, group[0]["limit_ms"])
        drawn.append(draw_titled(f"{service:.60}", list(marks.values()), spec))
    return drawn


def _bars(unit: str, colours: Spec, limit_ms: float | None) -> Spec:
    """Return a chart of one load, with a bar for each arm."""
    ticks = {"tickCount": 3, "labelFlush": False, "labelSeparation": 8}
    x = {"field": "value", "type": "quantitative", "title": unit, "axis": ticks}
    y = {"field": "arm", "type": "nominal", "title": None, "sort": colours["domain"]}
    colour = {"field": "arm", "type": "nominal", "scale": colours, "legend": None}
    label = {"type": "text", "align": "left", "dx": 4, "fontSize": 11}
    layers = [
        {"mark": "bar", "encoding": {"x": x, "y": y, "color": colour}},
        {"mark": label, "encoding": {"x": x, "y": y, "text": {"field": "text"}}},
        *_limit_layers(limit_ms, {"x": x}, {"y": -7}),
    ]
    return {"width": 240, "height": {"step": 26}, "layer": layers}


def _lines(unit: str, colours: Spec, limit_ms: float | None) -> Spec:
    """Return a chart of several loads, with a line for each arm."""
    log = {"type": "log", "nice": False, "padding": 16}
    x = {"field": "load", "type": "quantitative", "title": "Times the stated load", "scale": log}
    y = {"field": "value", "type": "quantitative", "title": f"{unit} (log scale)", "scale": log}
    y["axis"] = {"format": ",.4~r"}
    by_arm = {"field": "arm", "type": "nominal", "legend": {"title": None, "columns": 2}}
    # Several arms of one mode have the same colour, so their shapes differ.
    styles = {
        "color": by_arm | {"scale": colours},
        "shape": by_arm | {"scale": {"domain": colours["domain"]}},
    }
    point = {"type": "point", "filled": True, "size": 60, "opacity": 1}
    layers = [
        {"mark": "line", "encoding": {"x": x, "y": y, "color": styles["color"]}},
        {"mark": point, "encoding": {"x": x, "y": y} | styles},
        *_limit_layers(limit_ms, {"y": y}, {"x": 4, "dy": -7, "align": "left"}),
    ]
    return {"width": 280, "height": 170, "layer": layers}


def _limit_layers(limit_ms: float | None, encoding: Spec, position: Spec) -> list[Spec]:
    """Return the dashed line at the limit of an SLO, and its label."""
    if not limit_ms:
        return []
    limit = {"data": {"values": [{"value": limit_ms}]}, "encoding": encoding}
    return [
        limit | {"mark": {"type": "rule", "strokeDash": [4, 3], "color": _LIMIT_COLOUR}},
        limit | {"mark": {"type": "text", "text": f"SLO {limit_text(limit_ms)} ms"} | position},
    ]
