"""Shows the fleet that each sharing configuration needs, in the terminal and on the page."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from cotenant.common.text import printable
from cotenant.planning.report import charts
from cotenant.planning.report.caveats import measurement_caveats
from cotenant.planning.report.layout import (
    MAX_CARDS_SHOWN,
    describe_card,
    describe_part,
    distinct_cards,
    print_layout,
    service_limits,
)
from cotenant.planning.sizing.rows import FleetRow, GroupRow
from cotenant.planning.sweep import Outcome
from cotenant.reporting.charts import mode_colours
from cotenant.reporting.formats import (
    AnyRow,
    Format,
    print_json,
    print_note,
    print_records,
    print_table,
)

_MAX_GROUPS_SHOWN = 10
_AMOUNTS = {
    "cost_per_hour": "cost/h",
    "cost_per_million_tokens": "per 1M tokens",
    "energy_kwh_per_day": "kWh/day",
}


def print_fleet(outcomes: Sequence[Outcome], form: Format) -> None:
    """Print the result of `plan size`. JSON also has each fleet's layout and groups of models."""
    rows = [{"origin": "simulated", **each.settings, **each.figures} for each in outcomes]
    if form is Format.JSON:
        print_json([row | {"groups": each.curve} for row, each in zip(rows, outcomes, strict=True)])
    elif form is Format.CSV:
        print_records(rows, form, [name for name in rows[0] if name not in ("layout", "mixes")])
    else:
        for group in outcomes[0].curve[:_MAX_GROUPS_SHOWN]:
            print_note(_demand(cast(GroupRow, group)), sys.stdout, bullet="For ")
        if more := outcomes[0].curve[_MAX_GROUPS_SHOWN:]:
            print(f"And {len(more)} more, which --format json lists.")
        print()
        fleets = [row | {"groups": each.curve} for row, each in zip(rows, outcomes, strict=True)]
        _print_tables(cast(list[FleetRow], fleets))


def _demand(group: GroupRow) -> str:
    """Describe a group of models in one line: their number, load, token lengths and SLO.

    Values that the user left out, and that were taken from the measurements, are included.
    """
    unit = "in flight" if group["burstiness"] is None else "requests/s"
    model, service = group["model"] or "a model", group.get("service")
    parts = [
        f"{group['models']} x {f'{service} ({model})' if service and service != model else model}",
        f"{group['total_load']:.6g} {unit} in all" if group["total_load"] else "a batch job",
    ]
    names = {"input_tokens": "{} tokens in", "output_tokens": "{} out"}
    names |= {"slo_ttft_ms": "TTFT {:g} ms", "slo_itl_ms": "ITL {:g} ms"}
    names |= {"slo_latency_ms": "latency {:g} ms", "slo_percentile": "p{:g}"}
    return ", ".join(
        [*parts, *(form.format(value) for key, form in names.items() if (value := group.get(key)))]
    )


def _print_tables(rows: Sequence[FleetRow]) -> None:
    """Print a table for each type of device, then the recommendation and the notes."""
    devices = defaultdict(list)
    for row in rows:
        devices[row["device"], row["basis"], row["device_kind"]].append(row)
    for (device, basis, kind), fleets in devices.items():
        print(printable(f"Simulated from {basis} {kind.upper()} results: {device}\n"))
        shown = [name for name in _AMOUNTS if any(row.get(name) is not None for row in fleets)]
        header = ["way", "tenants", "verdict", "GPUs" if kind == "gpu" else "devices"]
        print_table(
            [*header, *map(_AMOUNTS.__getitem__, shown), "headroom %"],
            [
                [row["arm"], row["tenants"], row["verdict"], _devices(row)]
                + [_with_interval(row, name, "{:,.2f}".format) for name in shown]
                + [_headroom(row)]
                for row in fleets
            ],
        )
        print()
    for row in (row for row in rows if row["recommended"]):
        print_note(_recommendation(row, rows), sys.stdout, bullet="")
        if _is_packed(row):
            print_layout(row, row["groups"])
    enough = [row for row in rows if row["gpus_at_most"]]
    if enough and not any(row["recommended"] for row in rows):
        fewest = min(enough, key=lambda row: row["gpus_at_most"] or 0)
        text = f"{fewest['gpus_at_most']} are enough with {fewest['arm']}, but fewer may do"
        print_note(f"None is recommended: {text}, which only a run can tell.", sys.stdout, "")
    for note in _notes(rows):
        print_note(note, sys.stdout)
    if gaps := [(row["arm"], run) for row in rows for run in row["gap_runs"]]:
        print("\nWhat would fill the gaps:")
    for arm, run in gaps:
        print(printable(f"  {arm}: {run}"))


def _devices(row: FleetRow) -> str | None:
    if row["gpus_at_most"]:
        return f"at most {row['gpus_at_most']}"
    return _with_interval(row, "gpus", str)


def _headroom(row: FleetRow) -> str | None:
    if row["headroom_is_lower_bound"]:
        return f"at least {row['headroom_pct']:.0f}"
    return _with_interval(row, "headroom_pct", "{:.0f}".format)


def _with_interval(row: AnyRow, name: str, write: Callable[[float], str]) -> str | None:
    """Format a column as "value (low to high)", with "?" for an end that is not known."""
    if row[name] is None:
        return None
    ends = [row.get(f"{name}_{end}") for end in ("low", "high")]
    if ends == [None, None]:
        return write(row[name])
    low, high = ("?" if end is None else write(end) for end in ends)
    return f"{write(row[name])} ({low} to {high})"


def _recommendation(best: FleetRow, rows: Sequence[FleetRow]) -> str:
    """Say how many devices the best configuration needs, and which others may need no more."""
    unit, count = "GPU" if best["device_kind"] == "gpu" else "device", best["gpus"] or 0
    text = f"{best['arm']} does it with {count} {unit}{'s' * (count > 1)}"
    if not all(device in best["arm"] for device in best["device"].split(" + ")):
        text += f" ({best['device']})"
    text += ", the best of the ways that fit."
    text = " ".join([text, *_count_safety(best)])
    rivals = [
        row["arm"]
        for row in rows
        if row is not best and row["verdict"] == "fits" and row["device"] == best["device"]
        if (row["gpus_low"] or row.get("gpus_likely") or row["gpus"] or 0) <= count
    ]
    return text + f" {' and '.join(rivals)} may need no more." * bool(rivals)


def _count_safety(row: FleetRow) -> list[str]:
    """Say with what confidence or margin a fleet's count of devices meets the SLO."""
    if _is_packed(row):
        return _packing_safety(row)
    if (likely := row.get("gpus_likely")) is None:
        return [
            "An earlier version stored this plan. Its counts are the likeliest ones and have no "
            "margin. Buy the upper end of the range, or run `plan size` again for a safe count."
        ]
    sentences = []
    if row.get("confidence_pct"):
        sentences.append(f"That count meets the SLO with {row['confidence_pct']:g}% confidence.")
    elif row.get("margin_pct"):
        sentences.append(
            f"That count has a margin for servers that take {row['margin_pct']:g}% longer than "
            "those measured; more rounds would give a confidence."
        )
    # Without a latency model, the likeliest count is only that of the highest load that passed.
    if row.get("error_pct") is not None and likely < (row["gpus"] or 0):
        sentences.append(f"With {likely:g}, about half of all deployments could miss the SLO.")
    return sentences


def _is_packed(row: FleetRow) -> bool:
    """Tell whether the integer program made this fleet, which is then no way of equal tenants."""
    return row.get("optimality_gap_pct") is not None


def _packing_safety(row: FleetRow) -> list[str]:
    """Say whether a packed fleet has been verified, and how near its cost is to the optimum."""
    sentences = [f"The plan is {row['label']}."]
    if error_pct := row["error_pct"]:
        sentences.append(
            f"Its loads allow for an error of up to {error_pct:.0f}% in its predictions."
        )
    if gap_pct := row["optimality_gap_pct"]:
        return [*sentences, f"It costs at most {gap_pct:.3g}% more than the best possible packing."]
    return [*sentences, "No packing of these replicas costs less."]


def _notes(rows: Sequence[FleetRow]) -> Iterator[str]:
    """Yield the reasons and caveats of the fleets, and the notes that explain the table."""
    arms_by_remark: dict[str, list[str]] = {row["reason"]: [] for row in rows}
    for row in rows:
        for remark in (row["reason"], *row["caveats"]):
            arms_by_remark.setdefault(remark, []).append(row["arm"])
    yield from (f"{', '.join(arms)}: {remark}." for remark, arms in arms_by_remark.items())
    if any(row["gpus_low"] for row in rows):
        yield "Brackets hold the range that the rounds allow. ? is an end that they do not bound."
    if any(row["headroom_pct"] is not None for row in rows):
        yield "Headroom is how far all traffic may grow before another device is needed."
    for row in (row for row in rows if row["run_ids"]):
        yield f"{row['arm']} rests on the runs {', '.join(each[:8] for each in row['run_ids'])}."
    yield from (caveat.text for caveat in measurement_caveats(rows))


def fleet_parts(rows: Sequence[AnyRow]) -> dict[str, Any]:
    """Return the charts and recommended fleets for `size.html`, the page of `plan size`.

    Rows that an earlier version stored may lack some columns.
    """
    cases = cast(Sequence[FleetRow], rows)
    colours = mode_colours(row["mode"] for row in cases)
    sized = [row for row in cases if row.get("gpus") is not None]
    is_priced = any(row.get("cost_per_hour") is not None for row in sized)
    unit = "CPU device" if any(row["device_kind"] == "cpu" for row in cases) else "GPU"
    figures = {"cost_per_hour": "Fleet cost an hour"} if is_priced else {}
    drawn = [
        charts.fleet_chart([_bar(row, figure, colours) for row in sized], title)
        for figure, title in (figures | {"gpus": f"{unit}s needed"}).items()
    ]
    return {
        "unit": unit,
        "has_safe_counts": all(row.get("gpus_likely") or _is_packed(row) for row in sized),
        "recommended": [
            {**row, "safety": _count_safety(row)} for row in cases if row.get("recommended")
        ],
        "distinct_cards": distinct_cards,
        "describe_card": describe_card,
        "describe_part": describe_part,
        "service_limits": service_limits,
        "most_cards": MAX_CARDS_SHOWN,
        "charts": list(filter(None, drawn)),
        "colours": colours,
    }


def _bar(row: FleetRow, figure: str, colours: dict[str, str]) -> AnyRow:
    """Return the chart's bar for one metric of a fleet, pale unless the fleet meets the SLO."""
    fits = row["verdict"] == "fits"
    return {
        "case": row.get("case_number"),
        "label": row["arm"] + ("" if fits else f" ({row['verdict'].replace('_', ' ')})"),
        "colour": colours[row["mode"]],
        "opacity": 1 if fits else 0.4,
        "value": row.get(figure),
        "low": row.get(f"{figure}_low"),
        "high": row.get(f"{figure}_high"),
    }
