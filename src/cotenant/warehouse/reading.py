"""Reads the views, as an analyst would."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg.rows import dict_row

from cotenant.errors import CotenantError, InputError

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
