"""The content of a report: named tables of plain rows, which every format is made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from cotenant.analysis.decision.baselines import baseline_names
from cotenant.analysis.decision.judgement import Judgement
from cotenant.errors import InputError
from cotenant.exchange.published import beside
from cotenant.report.probes.stored import without_bulk
from cotenant.spec.goal import Goal
from cotenant.spec.validation import match_keys, match_name
from cotenant.warehouse import report_queries as queries
from cotenant.warehouse.facts import read_study
from cotenant.warehouse.probe_report_queries import nearest_probes, probes_beside
from cotenant.warehouse.reading import Reader, Row
from cotenant.warehouse.simulation_queries import simulations_resting_on
from cotenant.warehouse.tenant_energy_queries import tenant_energy_rows

TABLES = (
    "standings",
    "recommendations",
    "caveats",
    "comparisons",
    "estimates",
    "capacities",
    "tenant_capacities",
    "frontier",
    "faults",
    "audit",
    "points",
    "runs",
    "evidence",
    "timeline",
    "injections",
    "published",
    "tenant_energy",
    "probes",
)
CHOICES = (*Goal.model_fields, "baseline")


def check_choices(choices: Mapping[str, Any]) -> dict[str, Any]:
    chosen = match_keys("choice", choices, CHOICES)
    Goal.among(chosen)
    return chosen


@dataclass(frozen=True)
class Report:
    """Reads each table when it is first asked for, so its connection must stay open till then."""

    connection: Reader
    subject: Row
    judgement: Judgement

    @classmethod
    def of(cls, connection: Reader, subject_id: UUID, choices: Mapping[str, Any]) -> "Report":
        """`choices` replace the goal and the baseline with which the study ran."""
        if (subject := queries.describe_subject(connection, subject_id)) is None:
            raise InputError(f"there is no study or run {subject_id}")
        study = read_study(connection, subject_id)
        chosen = check_choices(choices)
        named = chosen.pop("baseline", None)
        baselines = [match_name("arm", named, study.arm_names)] if named else []
        subject |= {"models": study.models}
        return cls(connection, subject, Judgement(study, chosen, baselines))

    def table(self, name: str) -> list[Row]:
        name = match_name("table", name, TABLES)
        rows: list[Row] = getattr(self if hasattr(Report, name) else self.judgement, name)
        return rows

    def as_data(self) -> dict[str, Any]:
        return {
            "subject": {k: v for k, v in self.subject.items() if k not in ("is_listed", "dag_ids")},
            "goal": self.judgement.goal.model_dump(),
            "baselines": self.judgement.baselines,
            **{name: self.table(name) for name in TABLES},
        }

    @property
    def is_rejudged(self) -> bool:
        used, study = self.judgement, self.judgement.study
        return (used.goal, used.baselines) != (Goal.among(study.settings), baseline_names(study))

    @cached_property
    def runs(self) -> list[Row]:
        return queries.run_rows(self.connection, self._run_ids)

    @cached_property
    def points(self) -> list[Row]:
        rows = (point.row for run in self.judgement.study.runs for point in run.points)
        return [{k: v for k, v in row.items() if k != "tenant_names"} for row in rows]

    @cached_property
    def audit(self) -> list[Row]:
        points = {
            point.point_id: arm.labels | {"round": run.round, "load": point.load}
            for arm in self.judgement.arms
            for run in arm.runs
            for point in run.points
        }
        return [
            points[row["point_id"]] | row | {"bars": tuple(row["bars"])}
            for row in self.judgement.audit
        ]

    @cached_property
    def faults(self) -> list[Row]:
        return queries.fault_rows(self.connection, self.subject["id"])

    @cached_property
    def evidence(self) -> list[Row]:
        return queries.evidence_rows(self.connection, self._run_ids)

    @cached_property
    def injections(self) -> list[Row]:
        return queries.injection_rows(self.connection, self._run_ids)

    @cached_property
    def timeline(self) -> list[Row]:
        return queries.timeline_rows(self.connection, self.runs)

    @cached_property
    def published(self) -> list[Row]:
        return beside(self.connection, self.subject["id"])

    @cached_property
    def capacities(self) -> list[Row]:
        return queries.capacity_rows(self.connection, self._run_ids)

    @cached_property
    def tenant_energy(self) -> list[Row]:
        return tenant_energy_rows(self.connection, self.subject["id"])

    @cached_property
    def tenant_capacities(self) -> list[Row]:
        return queries.tenant_capacity_rows(self.connection, self.subject["id"])

    @cached_property
    def simulations(self) -> list[Row]:
        """No table of the report, since they take rights of their own."""
        return simulations_resting_on(self.connection, self._run_ids)

    @cached_property
    def watchers(self) -> list[Row]:
        """The probes that ran beside its runs."""
        return probes_beside(self.connection, self._run_ids)

    @property
    def probes(self) -> list[Row]:
        return without_bulk(self.watchers)

    @cached_property
    def nearest_probes(self) -> list[Row]:
        """Like simulations, they take rights of their own."""
        return nearest_probes(self.connection, self._run_ids)

    @property
    def _run_ids(self) -> list[UUID]:
        return [run.run_id for run in self.judgement.study.runs]
