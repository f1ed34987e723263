"""Every stored row of a study or of a run, from one moment."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from psycopg.rows import dict_row
from sqlalchemy import Column, ColumnElement, Connection, Engine, Select, Table, Text, or_, select
from sqlalchemy.dialects.postgresql import JSONB

from cotenant.errors import InputError
from cotenant.exchange.bundle.contents import STORED
from cotenant.exchange.bundle.large_tables import GROUPED_BY
from cotenant.exchange.bundle.table_files import BATCH_BYTES, BATCH_ROWS, TableData
from cotenant.exchange.entries import Row
from cotenant.warehouse.bulk import driver_connection
from cotenant.warehouse.tables import runs, studies


@contextmanager
def stored_rows(engine: Engine, subject_id: UUID) -> Iterator["StoredRows"]:
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.exec_driver_sql("SET LOCAL TimeZone = 'UTC'")
        # Every row will be fetched, so the quickest start is not the quickest way.
        connection.exec_driver_sql("SET LOCAL cursor_tuple_fraction = 1")
        yield StoredRows(connection, subject_id)


class StoredRows:
    def __init__(self, connection: Connection, subject_id: UUID) -> None:
        self._connection = connection
        imported = select(runs.c.study_id).where(runs.c.origin != "measured")
        # An imported run's figures can be checked only against the sources of its whole study.
        self.subject_id: UUID = (
            connection.scalar(imported.filter_by(run_id=subject_id)) or subject_id
        )

    def small_tables(self) -> dict[str, TableData]:
        """Read all but the large ones. A run that is taken out of its study becomes a lone run."""
        tables = {name: self._read(each) for name, each in STORED.items() if name not in GROUPED_BY}
        for row in (*tables["studies"].rows, *tables["runs"].rows):
            if row["status"] == "running":
                name = row["dag_run_id"]
                raise InputError(f"{name} is still running; export it when it has ended")
        if not tables["runs"].rows:
            raise InputError(f"{self.subject_id} has no run, so there is nothing to export")
        if not tables[studies.name].rows:
            tables["runs"].rows[0] |= {"study_id": None, "round": None}
        # That it came here in a bundle is true of this warehouse alone.
        imports = tables["imports"].rows
        imports[:] = [row for row in imports if row["kind"] != "bundle"]
        return tables

    def batches(self, table: Table) -> Generator[list[Row], None, None]:
        return self._fetch(self._own(table))

    def distinct_texts(self, table: Table) -> Iterator[list[Row]]:
        own = select(*text_columns(table)).where(_belongs(table, self.subject_id))
        return self._fetch(own.distinct())

    def _own(self, table: Table) -> Select[Any]:
        return select(table).where(_belongs(table, self.subject_id)).order_by(*table.primary_key)

    def _read(self, table: Table) -> TableData:
        rows = [
            {
                str(name): value.astimezone(UTC) if isinstance(value, datetime) else value
                for name, value in row.items()
            }
            for row in self._connection.execute(self._own(table)).mappings()
        ]
        return TableData(table.c.keys(), rows)

    def _fetch(self, query: Select[Any]) -> Generator[list[Row], None, None]:
        compiled = query.compile(self._connection)
        driver = driver_connection(self._connection)
        with driver.cursor("export", row_factory=dict_row, binary=True) as cursor:
            cursor.execute(str(compiled).encode(), compiled.params)
            size = 16
            while rows := cursor.fetchmany(size):
                yield rows
                # A long reply has thousands of gaps, of eight bytes each.
                gaps = max(len(row.get("chunk_gaps_ms") or ()) for row in rows)
                size = max(1, min(BATCH_ROWS, BATCH_BYTES // (8 * gaps + 1)))


def text_columns(table: Table) -> list[Column[Any]]:
    """Return the columns of a large table that could hold a private text."""
    return [each for each in table.columns if isinstance(each.type, Text | JSONB)]


def _belongs(table: Table, subject_id: UUID) -> ColumnElement[bool]:
    if table is runs:
        return or_(runs.c.run_id == subject_id, runs.c.study_id == subject_id)
    for name in ("subject_id", "study_id"):
        if name in table.c:
            return table.c[name] == subject_id
    if "run_id" in table.c:
        return table.c.run_id.in_(select(runs.c.run_id).where(_belongs(runs, subject_id)))
    [link] = table.foreign_keys
    return link.parent.in_(select(link.column).where(_belongs(link.column.table, subject_id)))
