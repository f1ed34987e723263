"""Loads many rows quickly, with Postgres's binary COPY."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import sql
from psycopg.adapt import Dumper
from psycopg.pq import Format
from sqlalchemy import Column, Connection, Table

_FLOAT = psycopg.adapters.types["float8"]


def driver_connection(connection: Connection) -> psycopg.Connection[Any]:
    """Return the psycopg connection under a SQLAlchemy connection, in the same transaction."""
    raw = connection.connection.driver_connection
    assert isinstance(raw, psycopg.Connection)
    return raw


def copy_rows(
    connection: Connection,
    table: Table,
    rows: Iterable[Sequence[object]],
    columns: Sequence[Column[Any]] = (),
) -> None:
    """Insert rows whose values are in the order of `columns`, by default all the table's."""
    columns = columns or list(table.columns)
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)").format(
        sql.Identifier(str(table.schema), table.name),
        sql.SQL(", ").join(sql.Identifier(column.name) for column in columns),
    )
    types = [column.type.compile(connection.dialect).lower() for column in columns]
    with driver_connection(connection).cursor() as cursor:
        cursor.adapters.register_dumper(None, _FloatArray)
        with cursor.copy(statement) as copy:
            copy.set_types(types)
            for row in rows:
                copy.write_row(row)


class _FloatArray(Dumper):
    """Encodes a flat float8[] without NULLs in one call.

    psycopg's own dumper is slower, since it makes several calls for each element.
    """

    format = Format.BINARY
    oid = _FLOAT.array_oid

    def dump(self, obj: Sequence[float]) -> bytes:
        sizes_and_values: list[float] = [8, 0] * len(obj)
        sizes_and_values[1::2] = obj
        # The header: one dimension, no NULLs, the element type, the length and the first index.
        return _layout(len(obj)).pack(1, 0, _FLOAT.oid, len(obj), 1, *sizes_and_values)


@lru_cache(maxsize=1024)
def _layout(length: int) -> struct.Struct:
    return struct.Struct(">5i" + "id" * length)
