"""Verifies a bundle: first its hashes, then the structure of its tables, then every metric."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from uuid import UUID

from sqlalchemy import Table

from cotenant.common.errors import CotenantError, NoRoomError
from cotenant.exchange.bundle import contents as layout
from cotenant.exchange.bundle.contents import Contents, check_hashes, raw_file, table_file
from cotenant.exchange.bundle.rerun import bundled_templates, rerun_of
from cotenant.exchange.bundle.table_files import CsvCheck, read_parquet
from cotenant.exchange.verify.findings import Findings
from cotenant.exchange.verify.imported import check_imported
from cotenant.exchange.verify.judged import check_judged
from cotenant.exchange.verify.measured import check_attempt
from cotenant.study.store.judging import RULES
from cotenant.warehouse.reading import Row


@dataclass
class Verification(Findings):
    """The findings for a bundle, with its provenance and its contents if they could be read."""

    provenance: Row = field(default_factory=dict)
    contents: Contents | None = None


def verify_bundle(folder: Path) -> Verification:
    """Check a bundle, and return what was recomputed, what was skipped and what is wrong."""
    provenance, problems = check_hashes(folder)
    found = Verification(problems, provenance=provenance)
    if not found.problems:
        with _as_problem(found, "the tables do not fit together"):
            found.contents = _read_tables(folder, found)
            _check_files(found.contents, found)
            _check_rerun(found.contents, found)
            _check_ownership(found.contents, found)
    if found.problems or not (contents := found.contents):
        return found
    for attempt in contents.rows("attempts"):
        if contents.labels_of(attempt)["origin"] == "measured":
            with _as_problem(found, raw_file(attempt | {"name": ""})):
                check_attempt(contents, attempt, found)
    with _as_problem(found, table_file("imported_rows")):
        check_imported(contents, found)
    if provenance["rules"] == RULES:
        with _as_problem(found, "the results cannot be judged"):
            check_judged(contents, found)
    else:
        found.skip(", ".join(layout.JUDGED), "another version's rules judged them")
    return found


@contextmanager
def _as_problem(found: Findings, where: str) -> Iterator[None]:
    """Record an exception as a problem, since an edited bundle can break a check in any way."""
    try:
        yield
    except NoRoomError:
        raise
    except (
        CotenantError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        OSError,
        ArithmeticError,
        RecursionError,
    ) as error:
        found.problems.append(f"{where}: {error}")


def _read_tables(folder: Path, found: Verification) -> Contents:
    contents = Contents(folder, UUID(found.provenance["subject_id"]), {})
    for name, table in (layout.STORED | layout.JUDGED).items():
        if table_file(name) in found.provenance["files"]:
            with _as_problem(found, table_file(name)):
                _read_table(contents, table, found)
    return contents


def _read_table(contents: Contents, table: Table, found: Findings) -> None:
    """Read a table's Parquet file, and check its CSV twin, its keys and its columns."""
    name, csv = table.name, CsvCheck()
    path = contents.folder / table_file(name)
    if (large := contents.large.get(name)) is not None:
        large.read(path, csv)
        columns, has_a_key_twice = large.columns, large.has_a_key_twice()
    else:
        contents.tables[name] = data = read_parquet(table, path)
        csv.add(data)
        keys = {tuple(row[each.name] for each in table.primary_key) for row in data.rows}
        columns, has_a_key_twice = data.columns, len(keys) < len(data.rows)
    if not csv.matches(path.with_suffix(".csv")):
        found.problems.append(f"{table_file(name, 'csv')}: differs from {table_file(name)}")
    if has_a_key_twice:
        found.problems.append(f"{table_file(name)}: a row is there twice")
    if unknown := sorted(set(columns) - {*table.c.keys(), *layout.LABELS}):
        raise ValueError(f"this cotenant has no column {unknown[0]}; upgrade it")


def _check_files(contents: Contents, found: Verification) -> None:
    """Check that the raw files and the provenance agree with the tables."""
    files = found.provenance["files"]
    read = [name for name in (*contents.tables, *contents.large) if table_file(name) in files]
    known = {table_file(name, suffix) for name in read for suffix in ("csv", "parquet")}
    for artifact in contents.rows("artifacts"):
        known.add(name := raw_file(artifact))
        if files.get(name) != artifact["sha256"]:
            found.problems.append(f"{name}: not the file that {table_file('artifacts')} lists")
    for name in sorted(files.keys() - known):
        if name.startswith(("tables/", "runs/")):
            found.problems.append(f"{name}: this cotenant knows no such table or raw file")
    for name, value in layout.provenance_fields(contents).items():
        if found.provenance.get(name) != value:
            found.problems.append(f"{layout.PROVENANCE}: {name} is not as in the tables")


def _check_rerun(contents: Contents, found: Verification) -> None:
    """Check that the templates, settings and command for a rerun follow from the runs."""
    planned = set(bundled_templates(contents, shipped_too=True))
    for name in (name for name in found.provenance["files"] if name.startswith("templates/")):
        if (name, (contents.folder / name).read_bytes()) not in planned:
            found.problems.append(f"{name}: not as in any run's plan")
    rerun = rerun_of(contents)
    if found.provenance["run_again"] != (rerun and rerun.command):
        found.problems.append(f"{layout.PROVENANCE}: run_again is not the command for these runs")
    if rerun and json.loads((contents.folder / layout.SETTINGS).read_bytes()) != rerun.conf:
        found.problems.append(f"{layout.SETTINGS}: not the settings of these runs")


def _check_ownership(contents: Contents, found: Findings) -> None:
    """Check that every row belongs to a finished run of this bundle, and has that run's labels.

    Otherwise an import could add rows to another study, or a row could escape verification.
    """
    subject = contents.subject_id
    is_study = bool(contents.rows("studies"))
    valid: dict[str, set[object]] = {
        "subject_id": {subject},
        "study_id": {subject if is_study else None},
        "run_id": {run["run_id"] for run in contents.rows("attempts")} if is_study else {subject},
        "point_id": {None, *(point["point_id"] for point in contents.rows("points"))},
        "trial_id": {trial["trial_id"] for trial in contents.rows("fault_trials")},
    }
    contents.row("studies", study_id=subject) if is_study else contents.row("runs", run_id=subject)
    attempts = {(row["run_id"], row["attempt"]) for row in contents.rows("attempts")}
    groups = {name: large.groups() for name, large in contents.large.items()}
    for name, (columns, rows) in (contents.tables | groups).items():
        if any(row[key] not in valid[key] for key in valid if key in columns for row in rows) or (
            "attempt" in columns and any((r["run_id"], r["attempt"]) not in attempts for r in rows)
        ):
            found.problems.append(f"{table_file(name)}: a row belongs to no run of this bundle")
        if any(row.get("status") == "running" for row in rows):
            found.problems.append(f"{table_file(name)}: it has not ended")
        for row in rows if name in layout.LABELLED else ():
            if not contents.labels_of(row).items() <= row.items():
                found.problems.append(f"{table_file(name)}: a row's labels are not its run's")
