"""Reads and edits exported bundles. An edit also updates the hashes, so they do not reveal it."""

import hashlib
import json

from cotenant.exchange.bundle.contents import JUDGED, STORED, table_file
from cotenant.exchange.bundle.table_files import read_parquet, write_table
from cotenant.warehouse.schema import view_definitions


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def reseal(folder, **changes):
    """Recompute the bundle's hashes, and apply `changes` to its provenance."""
    path = folder / "provenance.json"
    provenance = json.loads(path.read_text())
    provenance["files"] = {name: sha256(folder / name) for name in provenance["files"]}
    path.write_text(json.dumps(provenance | changes))
    (folder / "provenance.sha256").write_text(f"{sha256(path)}  provenance.json\n")


def edit_table(folder, name, change):
    """Let `change` edit the rows of one table in place, then rewrite and reseal the bundle."""
    table = (STORED | JUDGED)[name]
    data = read_parquet(table, folder / table_file(name))
    change(data.rows)
    write_table(table, data.columns, [data.rows], folder / table_file(name))
    reseal(folder)


def raised(column):
    """Return an edit for `edit_table` that adds 1 to the last non-null value of `column`."""

    def change(rows):
        row = next(row for row in reversed(rows) if row[column] is not None)
        row[column] += 1

    return change


def text_of(folder):
    """Return the text of all files but the Parquet ones, whose content the CSV files repeat."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".parquet")
    return "\n".join(path.read_text() for path in files)


def rows_in_views(rows, study_id):
    """Return a study's rows in every view, for comparison across warehouses.

    File locations and the record of the bundle itself are left out, since an import changes them.
    """
    run_ids = [run["run_id"] for run in rows(_RUNS, study_id)]
    found = {}
    for name, view in view_definitions().items():
        keys = [key for key in ("study_id", "run_id", "subject_id") if key in view["columns"]]
        if "simulation_id" in view["columns"] or name == "latest_study" or not keys:
            continue
        key = keys[0]
        ids = run_ids if key == "run_id" else [study_id]
        view_rows = rows(f"SELECT * FROM results.{name} WHERE {key} = ANY (%s)", ids)
        comparable = (row | {"uri": None} for row in view_rows if row.get("kind") != "bundle")
        found[name] = sorted(map(repr, comparable))
    return found


_RUNS = "SELECT run_id FROM results.runs WHERE study_id = %s"
