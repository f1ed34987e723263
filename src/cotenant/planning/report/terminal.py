"""A simulation's results, for the terminal."""

import sys
from collections.abc import Sequence

from cotenant.planning.report.charts import Row, varying
from cotenant.planning.report.report import SimulationReport
from cotenant.planning.report.stranded import print_stranded
from cotenant.planning.stranded.analysis import Stranded
from cotenant.reporting.formats import Format, print_note, print_rows, print_table

_MOST_ROWS = 100
_SHOWN = {
    "place": "policy repeats allocation_at_100 allocation_at_130 fragmentation_at_100 work_at_100",
    "burst": "avg_cloud_cost saving_pct avg_wait 90_wait avg_jct cluster_utilization",
    "size": "arm tenants verdict recommended gpus gpus_low gpus_high cost_per_hour headroom_pct",
}


def print_simulation(report: SimulationReport, form: Format) -> None:
    """A table has what differs and the main figures; CSV and JSON have everything."""
    has_cases = report.subject["planned_cases"] > 0
    rows = report.table("results" if has_cases else "stranded_nodes")
    columns = list(rows[0]) if rows else []
    if form is not Format.TABLE:
        print_rows(columns, [list(row.values()) for row in rows], form)
        return
    if report.stranded:
        print_stranded(Stranded(**report.stranded))
        print()
    if report.outcomes:
        _print_main_figures(report, rows)
    elif has_cases:
        print_note("No case has been stored.", sys.stdout, "")


def _print_main_figures(report: SimulationReport, rows: Sequence[Row]) -> None:
    shown = _SHOWN[report.subject["kind"]].split()
    axes = varying(rows, report.outcomes[0]["settings"])
    columns = [name for name in dict.fromkeys([*axes, *shown]) if name in rows[0]]
    print_table(columns, [[row[name] for name in columns] for row in rows[:_MOST_ROWS]])
    print()
    for note in _notes(report, len(rows)):
        print_note(note, sys.stdout)


def _notes(report: SimulationReport, count: int) -> list[str]:
    subject = report.subject
    notes = ["These figures are simulated.", *(subject["notes"] or ())]
    if subject["device_kind"] == "cpu":
        notes.append("They rest on measurements of CPU cores, which say nothing about a GPU.")
    if subject["stored_cases"] < subject["planned_cases"]:
        notes.append(f"Only {subject['stored_cases']} of {subject['planned_cases']} cases are in.")
    if count > _MOST_ROWS:
        notes.append(f"These are the first {_MOST_ROWS} of {count} rows; --format csv gives all.")
    credits = dict.fromkeys(row["credit"] for row in report.cases if row.get("credit"))
    return [*notes, *(f"Credit: {each}" for each in credits)]
