"""The content of a report of power models: named tables of plain rows, stored or not."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

from cotenant.report.formats import Format
from cotenant.report.grouping import grouped
from cotenant.report.power.caveats import caveats
from cotenant.spec.validation import match_name

if TYPE_CHECKING:
    from cotenant.warehouse.reading import Reader

Row = dict[str, Any]
TABLES = ("models", "meters", "workloads", "predictions", "training_rows")
MODELLED = ("energy_source", "component", "output")


@dataclass(frozen=True)
class PowerReport:
    # As in results.node_jobs. That of a table has no `job_id`.
    subject: Row
    models: list[Row]
    # Each says whether it is of a `held_out` or a `test` row.
    predictions: list[Row]
    recording: Row | None = None
    meters: list[Row] = field(default_factory=list)
    training_rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, connection: "Reader", job: Row) -> "PowerReport":
        from cotenant.warehouse import power_model_queries as queries

        job_id = job["job_id"]
        return cls(
            {name: value for name, value in job.items() if name not in ("id", "dag_ids")},
            queries.model_rows(connection, job_id),
            [row | {"on": "held_out"} for row in queries.prediction_rows(connection, job_id)],
            queries.recording_row(connection, job_id),
            queries.training_rows(connection, job_id),
            queries.sample_rows(connection, job_id),
        )

    @property
    def chosen(self) -> list[Row]:
        return [row for row in self.models if row["chosen"]]

    @cached_property
    def caveats(self) -> list[str]:
        return [*caveats(self.subject, self.recording, self.meters, self.models), *self.notes]

    @cached_property
    def workloads(self) -> list[Row]:
        """The chosen models' errors, the worst workload first."""
        summed = [
            {name: rows[0][name] for name in (*MODELLED, "on", "workload", "cluster")}
            | {
                "rows": len(rows),
                "measured_w": fmean(row["measured_w"] for row in rows),
                "predicted_w": fmean(row["predicted_w"] for row in rows),
                "mae_w": fmean(abs(row["predicted_w"] - row["measured_w"]) for row in rows),
            }
            for rows in grouped(self.predictions, *MODELLED, "on", "workload").values()
        ]
        return sorted(summed, key=lambda row: -row["mae_w"])

    def table(self, name: str) -> list[Row]:
        rows: list[Row] = getattr(self, match_name("table", name, TABLES))
        labels = {name: self.subject[name] for name in ("origin", "device_kind")}
        return [row | labels for row in rows]

    def as_data(self) -> dict[str, Any]:
        """Without the two tables that have a row for each second."""
        tables = {name: self.table(name) for name in ("models", "meters", "workloads")}
        return {
            "subject": self.subject,
            "recording": self.recording,
            "caveats": self.caveats,
        } | tables

    def page(self, base: str | None = None) -> str:
        from cotenant.report.power.page import power_page

        return power_page(self, base)

    def print(self, form: Format) -> None:
        from cotenant.report.power.terminal import print_power_run

        print_power_run(self, form)
