"""Shows what probes found: as a probe job's report, as a log's page, and in a study's page."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from cotenant.common.text import duration, listed
from cotenant.common.validation import match_name
from cotenant.probes.findings import (
    Findings,
    ProbeRow,
    SeriesRow,
    probes_of_job,
    read_findings,
    rows_under,
    without_bulk,
)
from cotenant.probes.report.charts import charts_of
from cotenant.reporting.caveats import Caveat, status_caveats
from cotenant.reporting.formats import (
    Format,
    note_stream,
    print_note,
    print_records,
    print_table,
)
from cotenant.reporting.pages import Templates
from cotenant.reporting.report import OFFLINE, PageContext, Report
from cotenant.warehouse.reading import Reader, Row

TABLES = ("probes", "pods", "figures", "sections", "values")
# A study can have hundreds of probes beside its runs, so its page draws only this many of the
# last. The page of a single run has that run's plots.
MOST_DRAWN = 8
_FIGURE_KEYS = ("pod", "node", "metric", "labels", "unit", "mean", "lowest", "highest", "samples")
_PROBE_KEYS = ("probe", "status", "origin", "device_kind")
_DAY_S = 86_400
_TEMPLATES = Templates("probes")


@dataclass(frozen=True)
class ProbeReport(Report):
    """The report of a probe job. Only its tables need the connection to be still open."""

    connection: Reader
    job: Row
    found: list[Findings]

    @classmethod
    def of(cls, connection: Reader, job: Row) -> Self:
        """Read the report of a probe job. `job` is its row, as `describe_job` gives it."""
        probes = probes_of_job(connection, job["job_id"])
        return cls(connection, job, read_findings(connection, probes))

    @property
    def caveats(self) -> list[Caveat]:
        """The caveats of the job as a whole. Each probe's own are in its `Findings`."""
        return status_caveats("This job", self.job["status"], self.job["failure"])

    def table(self, name: str) -> list[Row]:
        name = match_name("table", name, TABLES)
        if name == "probes":
            return without_bulk([findings.probe for findings in self.found])
        if name == "figures":
            return _figure_rows(self.found)
        ids = [findings.probe["probe_id"] for findings in self.found]
        return rows_under(self.connection, name, ids)

    def as_data(self) -> dict[str, Any]:
        """Return the job and every table, with the probes' templates and manifests."""
        subject = {key: value for key, value in self.job.items() if key != "dag_ids"}
        tables = {name: self.table(name) for name in TABLES}
        return {"subject": subject, **tables, "probes": [findings.probe for findings in self.found]}

    def page(self, context: PageContext = OFFLINE) -> str:
        return _TEMPLATES.render(
            "probes/report.html",
            subject=self.job,
            caveats=self.caveats,
            found=self.found,
            charts_of=charts_of,
            tables=TABLES,
            base=context.base,
            refresh=context.should_refresh(self.job["status"]),
        )

    def print(self, form: Format) -> None:
        if not self.found:
            print_note("No probe has stored anything.", note_stream(form), "")
        print_findings(self.found, form)
        for caveat in self.caveats:
            print_note(caveat.text, note_stream(form))

    def failure_causes(self) -> list[str]:
        return [self.job["failure"]] if self.job["failure"] else []


def log_page(findings: Findings, file_name: str) -> str:
    """Return the offline page of a probe that was read from a log file."""
    values = {"findings": findings, "charts": charts_of(findings), "source": file_name}
    return _TEMPLATES.render("probes/log.html", **values, refresh=False)


def probes_section(
    connection: Reader, beside: Sequence[ProbeRow], nearest: Sequence[ProbeRow]
) -> dict[str, Any] | None:
    """Return the values for the probes' section of a study's page, or None if there is no probe.

    `beside` ran beside the study's runs, and `nearest` on the same node at another time.
    """
    if not beside and not nearest:
        return None
    return {
        "listed": read_findings(connection, beside[:-MOST_DRAWN], with_values=False),
        "beside": read_findings(connection, beside[-MOST_DRAWN:]),
        "nearest": read_findings(connection, nearest),
        "charts_of": charts_of,
        "age": _age_in_words,
    }


def print_findings(found: Sequence[Findings], form: Format) -> None:
    """Print each probe's values and warnings. With CSV or JSON, the warnings go to stderr."""
    if form is not Format.TABLE:
        print_records(_figure_rows(found), form, [*_PROBE_KEYS, *_FIGURE_KEYS])
    for findings in found:
        if form is Format.TABLE:
            _print_figures(findings)
        _print_warnings(findings, form)


def _figure_rows(found: Sequence[Findings]) -> list[Row]:
    return [
        {**{key: findings.probe.get(key) for key in _PROBE_KEYS}, **row}
        for findings in found
        for row in findings.figures
    ]


def _print_warnings(findings: Findings, form: Format) -> None:
    file, name = note_stream(form), findings.probe["probe"]
    if failure := findings.probe["failure"]:
        ending = "was stopped" if findings.probe["status"] == "stopped" else "failed"
        print_note(f"{name} {ending}: {failure}", file)
    for pod, flag, reason in findings.flags:
        print_note(f"{name}, {pod}: {flag}: {reason}", file)
    for caveat in findings.caveats:
        print_note(f"{name}: {caveat.text}", file)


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

    def cells(row: SeriesRow) -> list[object]:
        return [
            row["metric"],
            findings.subject_of(row),
            *(row.get(name) for name in numbers),
            row["unit"],
        ]

    print()
    header = ["metric", "of", *(numbers if has_series else ["value"]), "unit"]
    print_table(header, [cells(row) for row in figures], decimals=2)


def _age_in_words(after_runs_s: float) -> str:
    """Say how long before (if negative) or after a study's runs a probe started."""
    if not after_runs_s:
        return "between the runs"
    seconds = abs(after_runs_s)
    span = f"{round(seconds / _DAY_S)} days" if seconds >= 2 * _DAY_S else duration(seconds)
    return f"{span} {'after' if after_runs_s > 0 else 'before'} the measurement"
