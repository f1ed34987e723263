"""Reads the views, as an analyst would."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg.rows import class_row, dict_row

from cotenant.analysis.comparison import StoredPoint, StoredRun
from cotenant.errors import CotenantError, InputError


class Answer(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]


class Outcome(NamedTuple):
    """What one DAG run left in the warehouse: a study's runs, or a lone run."""

    baseline: str | None
    failure: str | None
    runs: list[StoredRun]
    skipped_arms: Mapping[str, str] = {}


def ask(
    url: str, query: str, params: Sequence[object] | Mapping[str, object] | None = None
) -> Answer:
    """Runs one statement in a read-only transaction."""
    with _connect(url) as connection:
        try:
            # Prepared, so that a second statement cannot follow the first.
            cursor = connection.execute(query.encode(errors="replace"), params, prepare=True)
        except psycopg.OperationalError as error:
            raise CotenantError(f"The query was broken off: {error}") from None
        except psycopg.Error as error:
            raise InputError(str(error)) from None
        if cursor.description is None:
            raise InputError("That statement returns no rows; only queries can be run")
        return Answer([column.name for column in cursor.description], cursor.fetchall())


def read_outcome(url: str, study_or_run: UUID) -> Outcome:
    with _connect(url) as connection:
        rows = connection.cursor(row_factory=dict_row)
        study = rows.execute(_STUDY, [study_or_run]).fetchone()
        runs = []
        for run in rows.execute(_RUNS, [study_or_run]).fetchall():
            points = connection.cursor(row_factory=class_row(StoredPoint))
            runs.append(
                StoredRun(points=points.execute(_POINTS, [run.pop("run_id")]).fetchall(), **run)
            )
    if study is None:
        return Outcome(None, None, runs)
    runs.sort(key=lambda run: study["arms"].index(run.arm))
    return Outcome(study["arms"][0], study["failure"], runs, study["skipped_arms"])


def read_faults(url: str, study_or_run: UUID) -> list[dict[str, Any]]:
    with _connect(url) as connection:
        return connection.cursor(row_factory=dict_row).execute(_FAULTS, [study_or_run]).fetchall()


def _connect(url: str) -> psycopg.Connection[Any]:
    try:
        connection = psycopg.connect(url, connect_timeout=10)
    except psycopg.Error as error:
        raise CotenantError(f"Cannot reach the warehouse: {error}") from None
    connection.read_only = True
    return connection


_STUDY = "SELECT arms, skipped_arms, failure FROM results.studies WHERE study_id = %s"
_RUNS = """
    SELECT run_id, mode, arm, failure, origin, device_kind, tenants, load_shares_device, deviations,
           versions || fingerprints || (settings - 'tenants' - 'share') || jsonb_build_object(
               'load_node', load_node,
               'node', node, 'device', device, 'model_revision', model_revision,
               'usable_cores', usable_cores) AS setup
    FROM results.runs
    WHERE %s IN (study_id, run_id)
    ORDER BY started_at
"""
_POINTS = """
    SELECT concurrency, requests, failed_requests, cached_tokens, tokens_per_s, flags, verified,
           other_cpu_cores, edge_error_pct, device, joules_per_token, throttled_pct,
           coalesce(own.ttft_ms, '{}') AS ttft_ms, coalesce(own.itl_ms, '{}') AS itl_ms
    FROM results.points p, LATERAL (
        SELECT array_agg(ttft_ms) AS ttft_ms, array_agg(itl_ms) AS itl_ms
        FROM results.requests r WHERE r.point_id = p.point_id AND succeeded) own
    WHERE run_id = %s
"""
_FAULTS = """
    SELECT fault, victim, arm, origin, device_kind,
           (array_agg(verdict ORDER BY array_position(ARRAY['fatal', 'disturbed', 'slowed',
               'survived', 'isolated', 'node_fault', 'inconclusive'], verdict)))[1] AS verdict,
           sum(trials) AS trials, sum(conclusive_trials) AS conclusive_trials,
           sum(survived_trials) AS survived_trials, max(worst_slowdown) AS worst_slowdown,
           max(longest_stall_ms) AS longest_stall_ms, max(longest_recovery_s) AS longest_recovery_s,
           string_agg(DISTINCT reason, '; ') AS reason
    FROM results.faults
    WHERE %s IN (study_id, run_id)
    GROUP BY 1, 2, 3, 4, 5
    ORDER BY fault, victim DESC, arm
"""
