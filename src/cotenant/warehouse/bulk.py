"""Binary COPY into the large tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg import sql
from sqlalchemy import Column, Connection, Table


def driver_connection(connection: Connection) -> psycopg.Connection[Any]:
    """The psycopg connection underneath, in the same transaction."""
    raw = connection.connection.driver_connection
    assert isinstance(raw, psycopg.Connection)
    return raw


def copy_rows(
    connection: Connection,
    table: Table,
    rows: Iterable[Sequence[object]],
    columns: Sequence[Column[Any]] = (),
) -> None:
    """Each row holds `columns`, or else every column in the table's order."""
    columns = columns or list(table.columns)
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)").format(
        sql.Identifier(str(table.schema), table.name),
        sql.SQL(", ").join(sql.Identifier(column.name) for column in columns),
    )
    types = [column.type.compile(connection.dialect).lower() for column in columns]
    with driver_connection(connection).cursor() as cursor, cursor.copy(statement) as copy:
        copy.set_types(types)
        for row in rows:
            copy.write_row(row)
