"""What a bundle holds, and where."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import UUID

from sqlalchemy import Table

from cotenant.exchange.bundle.large_tables import GROUPED_BY, LargeTable
from cotenant.exchange.bundle.table_files import TableData
from cotenant.exchange.entries import Row
from cotenant.warehouse import fault_tables, import_tables, judgement_tables, tables

FORMAT = 1
PROVENANCE = "provenance.json"
PROVENANCE_HASH = "provenance.sha256"
SETTINGS = "settings.json"

_OF_RUNS = {
    each
    for module in (tables, fault_tables, import_tables)
    for each in vars(module).values()
    if isinstance(each, Table)
}
# Parents come before their children.
STORED = {each.name: each for each in tables.metadata.sorted_tables if each in _OF_RUNS}
# History is left out, since it depends on every other study of its warehouse.
JUDGED: dict[str, Table] = {
    name: getattr(judgement_tables, name)
    for name in ("audit", "estimates", "comparisons", "standings", "frontier")
}
# Added to the tables that have figures, so that none is ever read without them.
LABELS = ("arm", "mode", "origin", "device_kind")
LABELLED = ("points", "tenant_points", "fault_trials")


def table_file(name: str, suffix: str = "parquet") -> str:
    return f"tables/{name}.{suffix}"


def raw_file(artifact: Mapping[str, Any]) -> str:
    return f"runs/{artifact['run_id']}/attempt-{artifact['attempt']}/{artifact['name']}"


def _large_tables() -> dict[str, LargeTable]:
    return {name: LargeTable(STORED[name]) for name in GROUPED_BY}


@dataclass
class Contents:
    folder: Path
    subject_id: UUID
    # All but the large ones, which do not fit into the memory.
    tables: dict[str, TableData]
    large: dict[str, LargeTable] = field(default_factory=_large_tables)
    _indexes: dict[tuple[str, ...], dict[object, list[Row]]] = field(default_factory=dict)

    def rows(self, table: str, **equal_to: object) -> list[Row]:
        assert table not in self.large
        every = self.tables[table].rows if table in self.tables else []
        if not equal_to:
            return every
        if (index := self._indexes.get((table, *equal_to))) is None:
            index = self._indexes[table, *equal_to] = defaultdict(list)
            for row in every:
                index[tuple(row[name] for name in equal_to)].append(row)
        return index.get(tuple(equal_to.values()), [])

    def row(self, table: str, **key: object) -> Row:
        if len(found := self.rows(table, **key)) != 1:
            shown = ", ".join(f"{name} {value}" for name, value in key.items())
            raise LookupError(f"{table_file(table)} has {len(found)} rows for {shown}")
        return found[0]

    def labels_of(self, row: Row) -> Row:
        owner = row if "run_id" in row else self.row("points", point_id=row["point_id"])
        run = self.row("runs", run_id=owner["run_id"])
        return {name: run[name] for name in LABELS}

    def raw_path(self, artifact: Row) -> Path:
        return self.folder / raw_file(artifact)

    def raw(self, artifact: Row) -> bytes:
        return self.raw_path(artifact).read_bytes()


def described(contents: Contents) -> Row:
    """The part of the provenance that repeats the tables."""
    study = next(iter(contents.rows("studies")), {})
    return {
        "subject_id": str(contents.subject_id),
        "subject": "study" if study else "run",
        "name": study.get("name") or study.get("dag_run_id"),
        "credit": study.get("credit"),
        "attempts": [
            {"run_id": str(attempt["run_id"]), "attempt": attempt["attempt"]}
            | contents.labels_of(attempt)
            | {name: attempt[name] for name in ("versions", "fingerprints")}
            for attempt in contents.rows("attempts")
        ],
    }
