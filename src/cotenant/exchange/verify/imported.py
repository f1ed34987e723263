"""Verifies an imported study, by parsing its sources again and comparing the rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath
from uuid import UUID

from cotenant.benchmark.store.measurements import request_rows
from cotenant.common.tables.sheets import Line, Sheet
from cotenant.exchange.bundle.contents import Contents, table_file
from cotenant.exchange.entries import Entry, RunFacts, Source
from cotenant.exchange.importers.tables import read_table
from cotenant.exchange.importers.tool_sources import KEPT_AS_FILES, NOT_CHECKED, read_again
from cotenant.exchange.verify.findings import Findings
from cotenant.warehouse.reading import Row

_SOURCES = f"the sources in {table_file('imports')}"
_COMPARED_TABLES = ("points", "tenant_points", "fault_trials", "fault_neighbours")


def check_imported(contents: Contents, found: Findings) -> None:
    """Compare the rows of a bundle's imported runs with what their sources give."""
    expected: dict[str, list[Row]] = defaultdict(list)
    facts: dict[UUID, RunFacts] = {}
    folders = _raw_folders(contents)
    for imported in contents.rows("imports"):
        name = imported["source"]
        for entry in _read_again(contents, imported, folders, found).entries:
            origin = contents.row("imported_rows", source=name, line=entry.line)
            facts[origin["run_id"]] = entry.run
            for table, row in _rows(entry, origin):
                expected[table].append(row)
            requests = request_rows(origin["run_id"], 1, origin["point_id"], entry.loads)
            found.compare_large(contents.large["requests"], requests, _SOURCES)
    for run_id, run in facts.items():
        stored_run = contents.row("runs", run_id=run_id)
        named = {name: getattr(run, name) for name in ("arm", "round", "tenants")}
        named |= {name: run.settings.get(name) for name in ("model", "execution", "gpus")}
        named["settings"] = stored_run["settings"] | run.settings
        found.compare("runs", stored_run, named, _SOURCES)
    run_ids = {run["run_id"] for run in contents.rows("runs") if run["origin"] != "measured"}
    owners = run_ids | {
        row[key]
        for table, key in (("points", "point_id"), ("fault_trials", "trial_id"))
        for row in contents.rows(table)
        if row["run_id"] in run_ids
    }
    for large, run_id in product(contents.large.values(), run_ids):
        found.require_compared(large, _SOURCES, run_id=run_id)
    for table in _COMPARED_TABLES if run_ids else ():
        stored = [row for row in contents.rows(table) if _owner(row) in owners]
        found.compare_all(table, stored, expected[table], _SOURCES, apart_from=["digest"])


def _owner(row: Row) -> object:
    """Return the id of the run, point or fault trial that a row belongs to."""
    return row.get("run_id") or row.get("point_id") or row["trial_id"]


def _read_again(
    contents: Contents, imported: Row, folders: Mapping[str, Path], found: Findings
) -> Source:
    """Parse an import's source again, from its raw files or from its stored cells."""
    options, name = imported["options"], imported["source"]
    if imported["kind"] in KEPT_AS_FILES:
        source = read_again(imported["kind"], options, partial(_folder, folders))
        if imported["kind"] == "aiperf" and "edition" not in options:
            found.skip(f"the load of {name}", NOT_CHECKED)
    else:
        lines = [
            Line(row["line"], row["cells"]) for row in contents.rows("imported_rows", source=name)
        ]
        sheet = Sheet(
            name, list(lines[0].cells), lines, options["separator"], imported["unused_columns"]
        )
        source = read_table(sheet, options["given"])
    if not all(entry.loads for entry in source.entries):
        found.skip(name, "it has no records; the figures were only compared with those it states")
    return source


def _raw_folders(contents: Contents) -> dict[str, Path]:
    """Return the path in the bundle of each folder of raw files, by its name in the store."""
    return {
        str(folder_name): contents.raw_path(artifact | {"name": folder_name})
        for artifact in reversed(contents.rows("artifacts"))
        for folder_name in PurePosixPath(artifact["name"]).parents
    }


def _folder(folders: Mapping[str, Path], folder_name: str) -> Path:
    if folder_name not in folders:
        raise LookupError(f"no run has the files of {folder_name}")
    return folders[folder_name]


def _rows(entry: Entry, origin: Row) -> Iterator[tuple[str, Row]]:
    """Yield the table name and the expected row for everything that an entry was stored as."""
    of_run = {"run_id": origin["run_id"], "attempt": 1, "superseded": False}
    key = {"point_id": origin["point_id"]}
    if entry.point:
        yield "points", entry.point | of_run | key
    yield from (("tenant_points", row | key) for row in entry.tenant_points)
    for trial_id, trial in zip(origin["trial_ids"] or [], entry.trials, strict=True):
        yield "fault_trials", trial.row | of_run | {"trial_id": trial_id}
        yield from (("fault_neighbours", row | {"trial_id": trial_id}) for row in trial.neighbours)
