"""Edits a bundle as a careful person would: with every hash made to fit again."""

import hashlib
import json

from cotenant.exchange.bundle.contents import JUDGED, STORED, table_file
from cotenant.exchange.bundle.table_files import read_parquet, write_table
from cotenant.warehouse.schema import view_definitions


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def reseal(folder, **changes):
    path = folder / "provenance.json"
    provenance = json.loads(path.read_text())
    provenance["files"] = {name: sha256(folder / name) for name in provenance["files"]}
    path.write_text(json.dumps(provenance | changes))
    (folder / "provenance.sha256").write_text(f"{sha256(path)}  provenance.json\n")


def edit_table(folder, name, change):
    table = (STORED | JUDGED)[name]
    data = read_parquet(table, folder / table_file(name))
    change(data.rows)
    write_table(table, data.columns, [data.rows], folder / table_file(name))
    reseal(folder)


def raised(column):
    """Changes the last row that has this figure."""

    def change(rows):
        row = next(row for row in reversed(rows) if row[column] is not None)
        row[column] += 1

    return change


def text_of(folder):
    """Each table's CSV is what its Parquet holds."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".parquet")
    return "\n".join(path.read_text() for path in files)


def rows_in_views(rows, study_id):
    """All that the views show of a study, but for where it is and how it got there."""
    run_ids = [run["run_id"] for run in rows(_RUNS, study_id)]
    found = {}
    for name, view in view_definitions().items():
        keys = [key for key in ("study_id", "run_id", "subject_id") if key in view["columns"]]
        if "simulation_id" in view["columns"] or name == "latest_study" or not keys:
            continue
        key = keys[0]
        ids = run_ids if key == "run_id" else [study_id]
        own = rows(f"SELECT * FROM results.{name} WHERE {key} = ANY (%s)", ids)
        kept = (row | {"uri": None} for row in own if row.get("kind") != "bundle")
        found[name] = sorted(map(repr, kept))
    return found


_RUNS = "SELECT run_id FROM results.runs WHERE study_id = %s"
