"""Reads the views, as an analyst would.

Finds the study or the run that a user means.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg.rows import dict_row

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.validation import canonical

Reader = psycopg.Connection[Any]
Row = dict[str, Any]
MAX_LISTED = 500


class Answer(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]


def ask(
    url: str, query: str, params: Sequence[object] | Mapping[str, object] | None = None
) -> Answer:
    """Runs one statement in a read-only transaction."""
    with connect(url) as connection:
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


def connect(url: str) -> Reader:
    try:
        connection = psycopg.connect(url, connect_timeout=10)
    except psycopg.Error as error:
        raise CotenantError(f"Cannot reach the warehouse: {error}") from None
    connection.read_only = True
    return connection


def rows_of(connection: Reader, query: str, *params: object) -> list[Row]:
    return connection.cursor(row_factory=dict_row).execute(query, params, binary=True).fetchall()


def can_read(connection: Reader, view: str) -> bool:
    """A warehouse that awaits its upgrade still gives the reports of its studies."""
    query = "SELECT has_table_privilege(to_regclass(%s::text), 'SELECT') AS can"
    return bool(rows_of(connection, query, f"results.{view}")[0]["can"])


_SHORTEST_PREFIX = 4
_MOST_SHOWN = 5
_SUBJECTS = """
    SELECT study_id, name, dag_run_id, true AS stands_alone, started_at FROM results.studies
    UNION ALL
    SELECT run_id, NULL, dag_run_id, study_id IS NULL, started_at FROM results.runs
    ORDER BY started_at DESC, 1
"""
_SIMULATIONS = "SELECT simulation_id, NULL, dag_run_id FROM results.simulations"
_JOBS = "SELECT job_id, NULL, dag_run_id FROM results.node_jobs"


def find_subject(url: str, text: str | None) -> UUID:
    with connect(url) as connection:
        return subject_in(connection, text)


def subject_in(connection: psycopg.Connection[Any], text: str | None) -> UUID:
    """By a study's name, an Airflow run id, or an id or its first digits.

    None means the latest study or lone run.
    """
    for what, find in (("simulation", simulation_in), ("power run or a probe", job_in)):
        if other_id := find(connection, text):
            short = other_id.hex[:8]
            raise InputError(
                f"{short} is a {what}, and this takes a measured or imported study or run. For its "
                f"page: cotenant report {short} --out FILE; add --format csv or json for its "
                "figures"
            )
    rows = connection.execute(_SUBJECTS).fetchall()
    latest = [(key, name or dag_run_id) for key, name, dag_run_id, alone, _ in rows if alone]
    if not latest:
        raise InputError("the warehouse holds no study or run yet; run or import one first")
    if text is None:
        return UUID(str(latest[0][0]))
    if found := _named(text, rows):
        return found
    listed = ", ".join(f"{key} ({name})" for key, name in latest[:_MOST_SHOWN])
    raise InputError(f"there is no study or run {text.strip()!r:.80}; the latest are {listed}")


def anything_in(connection: psycopg.Connection[Any], text: str) -> UUID | None:
    """Return the study, run, simulation or node job that `text` names, if there is one."""
    own = _named(text, connection.execute(_SUBJECTS).fetchall())
    return own or simulation_in(connection, text) or job_in(connection, text)


def simulation_in(connection: psycopg.Connection[Any], text: str | None) -> UUID | None:
    return _other(connection, text, _SIMULATIONS) if can_read(connection, "simulations") else None


def job_in(connection: psycopg.Connection[Any], text: str | None) -> UUID | None:
    return _other(connection, text, _JOBS) if can_read(connection, "node_jobs") else None


def _other(connection: psycopg.Connection[Any], text: str | None, query: str) -> UUID | None:
    """Only ever one that is named, and a study or run of the same name comes first."""
    if text is None or _named(text, connection.execute(_SUBJECTS).fetchall()):
        return None
    return _named(text, connection.execute(query).fetchall())


def _named(text: str, rows: Sequence[tuple[Any, ...]]) -> UUID | None:
    wanted = text.strip()
    digits = wanted.lower().replace("-", "")
    is_prefix = re.fullmatch(rf"[0-9a-f]{{{_SHORTEST_PREFIX},32}}", digits)
    found: list[UUID] = (
        [key for key, name, dag_run_id, *_ in rows if wanted in (name, dag_run_id)]
        or [key for key, name, *_ in rows if name and canonical(name) == canonical(wanted)]
        or [key for key, *_ in rows if is_prefix and key.hex.startswith(digits)]
    )
    if len(found) > 1:
        listed = ", ".join(map(str, found[:_MOST_SHOWN]))
        raise InputError(f"{wanted!r:.80} may mean any of {len(found)}; give its id: {listed}")
    return next(iter(found), None)
