"""Every stored row of a study or of a run, from one moment."""

from datetime import UTC, datetime
from uuid import UUID

from sqlalchemy import ColumnElement, Connection, Engine, Table, or_, select

from cotenant.errors import InputError
from cotenant.exchange.bundle.contents import STORED
from cotenant.exchange.bundle.table_files import TableData
from cotenant.warehouse.tables import runs, studies


def read_stored(engine: Engine, subject_id: UUID) -> dict[str, TableData]:
    """A run that is taken out of its study becomes a lone run."""
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        tables = {name: _read(connection, table, subject_id) for name, table in STORED.items()}
    for row in (*tables["studies"].rows, *tables["runs"].rows):
        if row["status"] == "running":
            raise InputError(f"{row['dag_run_id']} is still running; export it when it has ended")
    if not tables["runs"].rows:
        raise InputError(f"{subject_id} has no run, so there is nothing to export")
    if not tables[studies.name].rows:
        [run] = tables["runs"].rows
        if run["origin"] != "measured":
            raise InputError(f"an imported run is exported with its study, {run['study_id']}")
        run |= {"study_id": None, "round": None}
    # That it came here in a bundle is true of this warehouse alone.
    tables["imports"].rows[:] = [row for row in tables["imports"].rows if row["kind"] != "bundle"]
    return tables


def _read(connection: Connection, table: Table, subject_id: UUID) -> TableData:
    own = select(table).where(_belongs(table, subject_id)).order_by(*table.primary_key)
    rows = [
        {
            str(name): value.astimezone(UTC) if isinstance(value, datetime) else value
            for name, value in row.items()
        }
        for row in connection.execute(own).mappings()
    ]
    return TableData(table.c.keys(), rows)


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
