"""The report of a node_probe job."""

import sys
from dataclasses import dataclass
from typing import Any

from cotenant.report.formats import Format, print_note
from cotenant.report.pages import render
from cotenant.report.probes.charts import charts_of
from cotenant.report.probes.findings import Findings
from cotenant.report.probes.stored import read_findings, without_bulk
from cotenant.report.probes.terminal import figure_rows, print_findings
from cotenant.spec.validation import match_name
from cotenant.warehouse import probe_report_queries as queries
from cotenant.warehouse.reading import Reader, Row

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
