"""The report of a node job, whichever its kind."""

from typing import Any, Protocol

from cotenant.reporting.formats import Format
from cotenant.warehouse.reading import Reader, Row


class JobReport(Protocol):
    def page(self, base: str | None = None) -> str:
        """`base` is where the plugin is mounted; without it, the page links to nothing."""

    def as_data(self) -> dict[str, Any]: ...
    def table(self, name: str) -> list[Row]: ...
    def print(self, form: Format) -> None: ...


def job_report(connection: Reader, job: Row) -> JobReport:
    """`job` is its row, as `describe_job` gives it."""
    if job["kind"] == "power":
        from cotenant.power.report.report import PowerReport

        return PowerReport.of(connection, job)
    from cotenant.probes.report import ProbeReport

    return ProbeReport.of(connection, job)
