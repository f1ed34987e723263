"""The content of a report: named tables of plain rows, which every format is made from.

What a report shows besides its judgement, read from the views.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from cotenant.common.errors import InputError
from cotenant.common.validation import match_keys, match_name
from cotenant.config.goal import Goal
from cotenant.exchange.importers.published import beside
from cotenant.planning.store.simulations import simulations_resting_on
from cotenant.power.store.tenant_energy import tenant_energy_rows
from cotenant.probes.findings import nearest_probes, probes_beside, without_bulk
from cotenant.study.store.facts import read_study
from cotenant.study.verdict.arms import ONLY_SCENARIO, baseline_names
from cotenant.study.verdict.judgement import Judgement
from cotenant.warehouse.reading import MAX_LISTED, Reader, Row, can_read, rows_of

_TIMELINE_STEPS = 400


def list_subjects(connection: Reader) -> list[Row]:
    """Studies and lone runs, the latest first, each with its stored verdict and caveats."""
    query = f"{_SUBJECTS} AND is_listed ORDER BY started_at DESC LIMIT %s"
    subjects, verdicts = rows_of(connection, query, MAX_LISTED), defaultdict(list)
    if can_read(connection, "recommendations"):
        query = (
            "SELECT * FROM results.recommendations WHERE subject_id = ANY (%s) ORDER BY scenario"
        )
        for row in rows_of(connection, query, [each["id"] for each in subjects]):
            verdicts[row["subject_id"]].append(row)
    return [each | _verdict(each, verdicts[each["id"]]) for each in subjects]


def _verdict(subject: Row, scenarios: Sequence[Row]) -> Row:
    """A study has no stored verdict until its first run has ended."""
    planned = subject["settings"].get("models") or [subject["settings"].get("model")]
    return {
        "models": (scenarios and scenarios[0]["models"]) or list(filter(None, planned)),
        "headlines": [
            f"With {row['scenario']}: " * (row["scenario"] != ONLY_SCENARIO) + row["headline"]
            for row in scenarios
        ],
        "caveats": list(dict.fromkeys(text for row in scenarios for text in row["caveats"])),
    }


def describe_subject(connection: Reader, subject_id: UUID) -> Row | None:
    return next(iter(rows_of(connection, f"{_SUBJECTS} AND id = %s", subject_id)), None)


def subject_of_dag_run(connection: Reader, dag_id: str, dag_run_id: str) -> UUID | None:
    query = f"{_SUBJECTS} AND (dag_id, dag_run_id) = (%s, %s) ORDER BY started_at DESC LIMIT 1"
    return next((row["id"] for row in rows_of(connection, query, dag_id, dag_run_id)), None)


def run_rows(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    query = "SELECT * FROM results.runs WHERE run_id = ANY (%s) ORDER BY started_at, arm"
    return rows_of(connection, query, list(run_ids))


def capacity_rows(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    query = "SELECT * FROM results.capacities WHERE run_id = ANY (%s) AND outcome <> 'no_slo'"
    return rows_of(connection, f"{query} ORDER BY arm, round", list(run_ids))


def tenant_capacity_rows(connection: Reader, study_id: UUID) -> list[Row]:
    query = "SELECT * FROM results.tenant_capacities WHERE study_id = %s"
    return rows_of(connection, f"{query} ORDER BY searched_arm, round", study_id)


def evidence_rows(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    return rows_of(connection, _EVIDENCE, list(run_ids))


def fault_rows(connection: Reader, subject_id: UUID) -> list[Row]:
    """The mode x fault matrix, added up over rounds."""
    return rows_of(connection, _FAULTS, subject_id)


def injection_rows(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    return rows_of(connection, _INJECTIONS, list(run_ids))


def timeline_rows(connection: Reader, runs: Sequence[Row]) -> list[Row]:
    """Means over steps so wide that all the runs together make a few hundred."""
    span: dict[str, Any] = rows_of(connection, _SPAN, [run["run_id"] for run in runs])[0]
    if span["seconds"] is None:
        return []
    step_s = max(1.0, float(span["seconds"]) / _TIMELINE_STEPS)
    return rows_of(connection, _TIMELINE, step_s, [run["run_id"] for run in runs])


_SUBJECTS = """
    SELECT * FROM (
        SELECT study_id AS id, 'study' AS kind, true AS is_listed, NULL::uuid AS study_id,
               coalesce(name, dag_run_id) AS name, origin, credit, status, failure, arms, rounds,
               planned_runs, succeeded_runs, skipped_arms, estimated_device_s, settings,
               started_at, ended_at, 'compare_modes' AS dag_id, dag_run_id,
               own.device_kind, own.dag_ids
        FROM results.studies s, LATERAL (
            SELECT min(device_kind) AS device_kind,
                   array_remove(array_agg(DISTINCT dag_id), NULL) AS dag_ids
            FROM results.runs r WHERE r.study_id = s.study_id) own
        UNION ALL
        SELECT run_id, 'run', study_id IS NULL, study_id,
               coalesce(dag_run_id, arm), origin,
               (SELECT credit FROM results.studies s WHERE s.study_id = r.study_id),
               status, failure, ARRAY[arm], 1, 1, (status = 'succeeded')::integer, '{}', NULL,
               settings, started_at, ended_at, coalesce(dag_id, 'compare_modes'), dag_run_id,
               device_kind, NULL
        FROM results.runs r) subjects
    WHERE true
"""
_EVIDENCE = """
    SELECT r.arm, r.round, e.run_id, stage, tenant, check_name, verdict, expected, observed
    FROM results.evidence e JOIN results.runs r USING (run_id, attempt)
    WHERE run_id = ANY (%s) ORDER BY r.started_at, stage DESC, tenant, check_name
"""
_FAULTS = """
    SELECT fault, victim, arm, min(mode) AS mode, origin, device_kind,
           (array_agg(verdict ORDER BY array_position(ARRAY['fatal', 'disturbed', 'slowed',
               'survived', 'isolated', 'node_fault', 'inconclusive'], verdict)))[1] AS verdict,
           sum(trials) AS trials, sum(conclusive_trials) AS conclusive_trials,
           sum(survived_trials) AS survived_trials, max(worst_slowdown) AS worst_slowdown,
           max(longest_stall_ms) AS longest_stall_ms, max(longest_recovery_s) AS longest_recovery_s,
           string_agg(DISTINCT reason, '; ') AS reason
    FROM results.faults
    WHERE %s IN (study_id, run_id)
    GROUP BY fault, victim, arm, origin, device_kind
    ORDER BY fault, victim DESC, arm
"""
_INJECTIONS = """
    SELECT run_id, arm, fault, victim, verdict, injected_at, watched_until
    FROM results.fault_trials WHERE run_id = ANY (%s) AND injected_at IS NOT NULL
    ORDER BY injected_at
"""
_SPAN = """
    SELECT extract(epoch FROM max(coalesce(ended_at, now())) - min(started_at)) AS seconds
    FROM results.runs WHERE run_id = ANY (%s)
"""
_TIMELINE = """
    SELECT run_id, attempt, device,
           min(sampled_at) AS sampled_at, avg(utilization_pct) AS utilization_pct,
           avg(other_cpu_cores) AS other_cpu_cores, avg(power_w) AS power_w,
           avg(gpu_memory_used_mib) AS gpu_memory_used_mib, avg(temperature_c) AS temperature_c
    FROM (SELECT *, date_bin(%s * interval '1 second', sampled_at, 'epoch') AS step
          FROM results.device_samples
          WHERE run_id = ANY (%s) AND tenant IS NULL AND device <> 'host') s
    GROUP BY run_id, attempt, device, step ORDER BY 4
"""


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
        if (subject := describe_subject(connection, subject_id)) is None:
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
        return run_rows(self.connection, self._run_ids)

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
        return fault_rows(self.connection, self.subject["id"])

    @cached_property
    def evidence(self) -> list[Row]:
        return evidence_rows(self.connection, self._run_ids)

    @cached_property
    def injections(self) -> list[Row]:
        return injection_rows(self.connection, self._run_ids)

    @cached_property
    def timeline(self) -> list[Row]:
        return timeline_rows(self.connection, self.runs)

    @cached_property
    def published(self) -> list[Row]:
        return beside(self.connection, self.subject["id"])

    @cached_property
    def capacities(self) -> list[Row]:
        return capacity_rows(self.connection, self._run_ids)

    @cached_property
    def tenant_energy(self) -> list[Row]:
        return tenant_energy_rows(self.connection, self.subject["id"])

    @cached_property
    def tenant_capacities(self) -> list[Row]:
        return tenant_capacity_rows(self.connection, self.subject["id"])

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
