"""Commands that judge stored results."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import typer

from cotenant.cli.options import FormatOption, read_params, require_writable, write_page
from cotenant.common.errors import CotenantError, InputError
from cotenant.reporting.formats import Format, print_note, print_rows

_NEWCOMERS_STUDY = "hami-a100"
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
            help="Judge by another slo_ttft_ms, slo_itl_ms, slo_percentile, price_per_hour, "
            "isolation or baseline. Repeatable.",
        ),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Write a report as one offline HTML file, and print its recommendation."""
    from cotenant.cli.warehouse_access import warehouse_url
    from cotenant.study.report.page import report_page
    from cotenant.study.report.report import Report, check_choices
    from cotenant.study.report.terminal import print_standings
    from cotenant.warehouse.reading import connect

    choices = check_choices(read_params(None, assignments))
    require_writable("--out", out)
    url = warehouse_url()
    if any(each(url, subject, out, choices, form) for each in (_report_simulation, _report_job)):
        return
    subject_id = _find_or_import(url, subject)
    with connect(url) as connection:
        found = Report.of(connection, subject_id, choices)
        write_page("--out", out, report_page(found))
        print_standings(found, form)


def history(
    site: Annotated[str | None, typer.Option(help="Only this site.")] = None,
    mode: Annotated[str | None, typer.Option(help="Only this mode.")] = None,
    model: Annotated[str | None, typer.Option(help="Only runs that served this model.")] = None,
    since: Annotated[
        datetime | None,
        typer.Option(help="Leave out earlier runs, to accept a change. In UTC."),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Set the latest runs against earlier ones. Exits with 1 if any has regressed."""
    from cotenant.cli.warehouse_access import warehouse_url
    from cotenant.stack.progress import say
    from cotenant.study.store.history import NO_FIGURE, NOT_CHECKED, latest_history
    from cotenant.warehouse.reading import connect

    wanted = {"site": site, "mode": mode, "model": model}
    with connect(warehouse_url()) as connection:
        rows = latest_history(connection, wanted, since and since.replace(tzinfo=UTC))
    _print_history(rows, form)
    for row in (row for row in rows if row["verdict"] == NOT_CHECKED):
        say(f"Not checked: {row['mode']} on {row['site']}; its last run was stopped or excluded.")
    problems = {"regressed": "regressed beyond the noise", NO_FIGURE: "no longer gives a figure"}
    if found := dict.fromkeys(
        f"{row['mode']} on {row['site']} {problems[row['verdict']]}"
        for row in rows
        if row["verdict"] in problems
    ):
        raise CotenantError("; ".join(found))
    if all(row["verdict"] == "too_little_history" for row in rows):
        say("Nothing could be checked: that takes two earlier runs with the same settings.")


def _print_history(rows: list[dict[str, Any]], form: Format) -> None:
    """Print the history. Caveats do not fit in a table, so they are listed below it."""
    columns = (*_HISTORY_COLUMNS, *(() if form is Format.TABLE else ("caveats",)))
    print_rows(columns, [[row[name] for name in columns] for row in rows], form)
    caveats: dict[str, dict[str, None]] = {}
    for row in rows if form is Format.TABLE else ():
        for text in row["caveats"]:
            caveats.setdefault(text, {})[row["series"]] = None
    for text, series in caveats.items():
        print_note(f"{text} (Series {', '.join(series)}.)", sys.stdout)


def _report_simulation(
    url: str, subject: str | None, out: Path, choices: dict[str, Any], form: Format
) -> bool:
    """Returns whether the subject is one."""
    from cotenant.planning.report.page import simulation_page
    from cotenant.planning.report.report import SimulationReport
    from cotenant.planning.report.terminal import print_simulation
    from cotenant.warehouse.reading import connect, simulation_in

    with connect(url) as connection:
        if (simulation_id := simulation_in(connection, subject)) is None:
            return False
        if choices:
            raise InputError("--set judges measurements again; a simulation must be run again")
        found = SimulationReport.of(connection, simulation_id)
    write_page("--out", out, simulation_page(found))
    print_simulation(found, form)
    return True


def _report_job(
    url: str, subject: str | None, out: Path, choices: dict[str, Any], form: Format
) -> bool:
    """Returns whether the subject is a power run or a probe."""
    from cotenant.jobs.store import describe_job
    from cotenant.orchestration.reports import job_report
    from cotenant.warehouse.reading import connect, job_in

    with connect(url) as connection:
        job_id = job_in(connection, subject)
        if not (job := job_id and describe_job(connection, job_id)):
            return False
        if choices:
            raise InputError("--set judges a study or run again; a power run or probe has no SLO")
        found = job_report(connection, job)
    write_page("--out", out, found.page())
    found.print(form)
    return True


def _find_or_import(url: str, subject: str | None) -> UUID:
    from cotenant.cli.warehouse_access import find_or_import
    from cotenant.stack.progress import say
    from cotenant.warehouse.reading import ask

    if subject is None and not ask(url, "SELECT FROM results.runs LIMIT 1").rows:
        say(f"Nothing has been measured yet, so this is the published study {_NEWCOMERS_STUDY}.")
        subject = _NEWCOMERS_STUDY
    return find_or_import(url, subject)
