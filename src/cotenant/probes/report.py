"""The report of a node_probe job.

The probes in a benchmark's report: those beside its runs, and the nearest from their node.

What probes found, for the terminal. For programs, standard output holds the figures alone.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cotenant.common.text import duration, listed
from cotenant.common.validation import match_name
from cotenant.probes import findings as queries
from cotenant.probes.charts import charts_of
from cotenant.probes.findings import Findings, read_findings, without_bulk
from cotenant.reporting.formats import Format, grouped, print_note, print_rows, print_table
from cotenant.reporting.pages import render
from cotenant.warehouse.reading import Reader, Row

_FIGURE_KEYS = ("pod", "node", "metric", "labels", "unit", "mean", "lowest", "highest", "samples")
_PROBE_KEYS = ("probe", "status", "origin", "device_kind")


def figure_rows(found: Sequence[Findings]) -> list[dict[str, object]]:
    return [
        {key: each.probe.get(key) for key in _PROBE_KEYS} | row
        for each in found
        for row in each.figures
    ]


def print_findings(found: Sequence[Findings], form: Format) -> None:
    if form is not Format.TABLE:
        columns = [*_PROBE_KEYS, *_FIGURE_KEYS]
        print_rows(columns, [[row[key] for key in columns] for row in figure_rows(found)], form)
    for each in found:
        if form is Format.TABLE:
            _print_figures(each)
        print_remarks(each, form)


def print_remarks(findings: Findings, form: Format) -> None:
    file, name = sys.stdout if form is Format.TABLE else sys.stderr, findings.probe["probe"]
    if failure := findings.probe["failure"]:
        ending = "was stopped" if findings.probe["status"] == "stopped" else "failed"
        print_note(f"{name} {ending}: {failure}", file)
    for flag in findings.flags:
        print_note(f"{name}, {flag['pod']}: {flag['flag']}: {flag['reason']}", file)
    for caveat in findings.caveats:
        print_note(f"{name}: {caveat}", file)


def _print_figures(findings: Findings) -> None:
    probe, figures = findings.probe, findings.figures
    nodes = f" on {listed(probe['nodes'])}" if probe.get("nodes") else ""
    tested = f", testing {probe['storage']}" if probe.get("storage") else ""
    print()
    print_note(f"{probe['probe']}{nodes}{tested}: {probe['status']}", sys.stdout, "")
    if not figures:
        return
    has_series = any(row["samples"] > 1 for row in figures)
    numbers = ["mean", "lowest", "highest", "samples"] if has_series else ["mean"]

    def cells(row: Row) -> list[object]:
        return [row["metric"], findings.subject_of(row), *(row[k] for k in numbers), row["unit"]]

    print()
    header = ["metric", "of", *(numbers if has_series else ["value"]), "unit"]
    print_table(header, [cells(row) for row in figures], decimals=2)


# A study can have hundreds of watchers. Each run's own report draws its own.
MOST_DRAWN = 8
_DAY_S = 86_400


def probes_section(
    connection: Reader, beside: Sequence[Row], nearest: Sequence[Row]
) -> dict[str, Any] | None:
    if not beside and not nearest:
        return None
    ids = [probe["probe_id"] for probe in beside]
    pods = grouped(queries.rows_under(connection, "pods", ids), "probe_id")
    listed = [
        Findings(each, pods.get((each["probe_id"],), []), []) for each in beside[:-MOST_DRAWN]
    ]
    return {
        "listed": listed,
        "beside": read_findings(connection, beside[-MOST_DRAWN:]),
        "nearest": read_findings(connection, nearest),
        "charts_of": charts_of,
        "age": age,
    }


def age(after_runs_s: float) -> str:
    if not after_runs_s:
        return "between the runs"
    seconds = abs(after_runs_s)
    span = f"{round(seconds / _DAY_S)} days" if seconds >= 2 * _DAY_S else duration(seconds)
    return f"{span} {'after' if after_runs_s > 0 else 'before'} the measurement"


TABLES = ("probes", "pods", "figures", "sections", "values")


@dataclass(frozen=True)
class ProbeReport:
    """Only its tables need the connection to be open still."""

    connection: Reader
    job: Row
    found: list[Findings]

    @classmethod
    def of(cls, connection: Reader, job: Row) -> "ProbeReport":
        probes = queries.probes_of_job(connection, job["job_id"])
        return cls(connection, job, read_findings(connection, probes))

    def page(self, base: str | None = None) -> str:
        return render(
            "probes/report.html",
            subject=self.job,
            found=self.found,
            charts_of=charts_of,
            tables=TABLES,
            base=base,
            refresh=self.job["status"] == "running" and base is not None,
        )

    def as_data(self) -> dict[str, Any]:
        subject = {key: value for key, value in self.job.items() if key != "dag_ids"}
        tables = {name: self.table(name) for name in TABLES}
        return {"subject": subject, **tables, "probes": [dict(each.probe) for each in self.found]}

    def table(self, name: str) -> list[Row]:
        name = match_name("table", name, TABLES)
        if name == "probes":
            return without_bulk([dict(each.probe) for each in self.found])
        if name == "figures":
            return figure_rows(self.found)
        ids = [each.probe["probe_id"] for each in self.found]
        return queries.rows_under(self.connection, name, ids)

    def print(self, form: Format) -> None:
        if not self.found:
            file = sys.stdout if form is Format.TABLE else sys.stderr
            print_note("No probe has stored anything.", file, "")
        print_findings(self.found, form)
