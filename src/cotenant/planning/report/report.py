"""The content of a simulation's report: named tables of plain rows, stored or not."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from cotenant.common.errors import InputError
from cotenant.common.validation import match_name
from cotenant.planning.report.placement import mean_rows
from cotenant.planning.simulations import case_records, input_records, simulation_record
from cotenant.planning.store import simulations as queries
from cotenant.planning.sweep import Simulation
from cotenant.study.report.report import run_rows
from cotenant.warehouse.reading import Reader, Row

TABLES = ("results", "cases", "curves", "stranded_nodes", "inputs", "runs")
_ORIGIN = "simulated"
_OF_A_RUN = ("run_id", "study_id", "arm", "mode", "round", "origin", "device_kind", "started_at")


@dataclass(frozen=True)
class SimulationReport:
    # As in results.simulations. Its `simulation_id` is None unless it is stored.
    subject: Row
    inputs: list[Row]
    outcomes: list[Row]
    stranded: Row | None
    runs: list[Row]

    @classmethod
    def of(cls, connection: Reader, simulation_id: UUID) -> "SimulationReport":
        if queries.describe_simulation(connection, simulation_id) is None:
            raise InputError(f"there is no simulation {simulation_id}")
        subject = queries.detail_row(connection, simulation_id)
        known = {run["run_id"]: run for run in run_rows(connection, subject["run_ids"])}
        return cls(
            subject,
            queries.input_rows(connection, simulation_id),
            queries.case_rows(connection, simulation_id),
            queries.stranded_answer(connection, simulation_id),
            [_run(run_id, known.get(run_id, {})) for run_id in subject["run_ids"]],
        )

    @classmethod
    def unsaved(cls, simulation: Simulation) -> "SimulationReport":
        subject, cases = simulation_record(simulation), case_records(simulation)
        stranded = subject.pop("stranded")
        subject |= {"simulation_id": None, "origin": _ORIGIN, "status": "succeeded"}
        subject |= {"failure": None, "planned_cases": len(cases), "stored_cases": len(cases)}
        runs = [_run(run_id, {}) for run_id in subject["run_ids"]]
        return cls(subject, input_records(simulation), cases, stranded, runs)

    def table(self, name: str) -> list[Row]:
        rows: list[Row] = getattr(self, match_name("table", name, TABLES))
        return _rectangular(rows)

    def as_data(self) -> dict[str, Any]:
        """Without the curves, which may be a hundred times all the rest."""
        tables = {
            name: self.table(name) for name in TABLES if name not in ("curves", "stranded_nodes")
        }
        return {"subject": self.subject, "stranded": self.stranded, **tables}

    @cached_property
    def cases(self) -> list[Row]:
        return [
            {"case_number": each["case_number"], **each["settings"], **each["figures"]}
            | _labels(each)
            for each in self.outcomes
        ]

    @cached_property
    def results(self) -> list[Row]:
        """A placement's cases are repeats, and only their means count."""
        if self.subject["kind"] == "place":
            return mean_rows(self.outcomes)
        return self.cases

    @cached_property
    def curves(self) -> list[Row]:
        return [
            {"case_number": each["case_number"], **each["settings"], **row} | _labels(each)
            for each in self.outcomes
            for row in each["curve"]
        ]

    @property
    def stranded_nodes(self) -> list[Row]:
        return [row | {"origin": _ORIGIN} for row in (self.stranded or {}).get("nodes", [])]


def _labels(outcome: Row) -> Row:
    return {"origin": _ORIGIN, "device_kind": outcome["device_kind"]}


def _run(run_id: object, stored: Row) -> Row:
    return {name: stored.get(name) for name in _OF_A_RUN} | {"run_id": run_id}


def _rectangular(rows: list[Row]) -> list[Row]:
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]
