"""The commands `report` and `history`, which judge stored results."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import typer

from cotenant.cli.options import FormatOption, read_params, require_writable, write_page
from cotenant.cli.warehouse_access import find_or_import, warehouse_url
from cotenant.common.errors import CotenantError, InputError
from cotenant.reporting.formats import Format, print_note, print_records
from cotenant.stack.progress import say
from cotenant.study.store.judging import NO_FIGURE, NOT_CHECKED, latest_history
from cotenant.warehouse.reading import ask, connect, job_in, simulation_in

# The published study that `report` shows while the warehouse is empty.
_DEFAULT_STUDY = "hami-a100"
_HISTORY_COLUMNS = (
    "series",
    "site",
    "mode",
    "model",
    "tenants",
    "origin",
    "device_kind",
    "measured_at",
    "load",
    "figure",
    "value",
    "usual_value",
    "change_pct",
    "noise_pct",
    "verdict",
    "setup_changes",
)


def report(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="A study, run, simulation, power run or probe, or a published study such as "
            "hami-a100. By default the latest study or run.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file.")] = Path("report.html"),
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Judge by another slo_ttft_ms, slo_itl_ms, slo_latency_ms, slo_percentile, "
            "price_per_hour, isolation or baseline. A limit applies to each service that has that "
            "latency. Repeatable.",
        ),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Write a report as one offline HTML file, and print its recommendation."""
    # These load every feature and its numeric libraries, which `history` does not need.
    from cotenant.reports import find_result
    from cotenant.study.report.content import check_choices

    choices = check_choices(read_params(None, assignments))
    require_writable("--out", out)
    url = warehouse_url()
    result_id = _result_id(url, subject)
    with connect(url) as connection:
        if (result := find_result(connection, result_id)) is None:
            raise InputError(f"there is no study or run {result_id}")
        if choices and result.kind == "simulation":
            raise InputError("--set judges measurements again; a simulation must be run again")
        if choices and result.kind != "study":
            raise InputError("--set judges a study or run again; a power run or probe has no SLO")
        found = result.report(connection, choices)
        write_page("--out", out, found.page())
        found.print(form)


def history(
    site: Annotated[str | None, typer.Option(help="Only this site.")] = None,
    mode: Annotated[str | None, typer.Option(help="Only this mode.")] = None,
    model: Annotated[str | None, typer.Option(help="Only runs that served this model.")] = None,
    service: Annotated[str | None, typer.Option(help="Only the service of this name.")] = None,
    since: Annotated[
        datetime | None,
        typer.Option(help="Leave out earlier runs, to accept a change. In UTC."),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Compare the latest runs with earlier ones. Exits with 1 if any has regressed."""
    wanted = {"site": site, "mode": mode, "model": model, "service": service}
    with connect(warehouse_url()) as connection:
        rows = latest_history(connection, wanted, since and since.replace(tzinfo=UTC))
    _print_history(rows, form)
    for row in (row for row in rows if row["verdict"] == NOT_CHECKED):
        say(f"Not checked: {_series_in_words(row)}; its last run was stopped or excluded.")
    problems = {"regressed": "regressed beyond the noise", NO_FIGURE: "no longer gives a figure"}
    if found := dict.fromkeys(
        f"{_series_in_words(row)} {problems[row['verdict']]}"
        for row in rows
        if row["verdict"] in problems
    ):
        raise CotenantError("; ".join(found))
    if all(row["verdict"] == "too_little_history" for row in rows):
        say("Nothing could be checked: that takes two earlier runs with the same settings.")


def _series_in_words(row: dict[str, Any]) -> str:
    """Name a row's service, mode and site, as in "search in mps on lab"."""
    service, site = row["service"], row["site"]
    return f"{service} in " * bool(service) + str(row["mode"]) + f" on {site}" * bool(site)


def _print_history(rows: list[dict[str, Any]], form: Format) -> None:
    """Print the rows that compare the latest runs with earlier ones.

    Caveats do not fit in a table, so they are listed below it.
    """
    columns = [*_HISTORY_COLUMNS, "caveats", "service"]
    if form is Format.TABLE:
        columns = ["service"] * any(row["service"] for row in rows) + list(_HISTORY_COLUMNS)
    print_records(rows, form, columns)
    caveats: dict[str, dict[str, None]] = {}
    for row in rows if form is Format.TABLE else ():
        for text in row["caveats"]:
            caveats.setdefault(text, {})[row["series"]] = None
    for text, series in caveats.items():
        print_note(f"{text} (Series {', '.join(series)}.)", sys.stdout)


def _result_id(url: str, subject: str | None) -> UUID:
    """Return the id of the result that the user means, importing a published study if need be."""
    with connect(url) as connection:
        if found := simulation_in(connection, subject) or job_in(connection, subject):
            return found
    if subject is None and not ask(url, "SELECT FROM results.runs LIMIT 1").rows:
        say(f"Nothing has been measured yet, so this is the published study {_DEFAULT_STUDY}.")
        subject = _DEFAULT_STUDY
    return find_or_import(url, subject)
