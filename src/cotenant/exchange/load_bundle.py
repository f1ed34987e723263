"""Imports a verified bundle, by storing the same rows that it was exported from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psycopg
from sqlalchemy import Connection, Engine, Table, insert, or_, select

from cotenant.common.errors import InputError
from cotenant.common.paths import home_dir
from cotenant.exchange.bundle.contents import PROVENANCE, STORED, Contents, raw_file
from cotenant.exchange.verify.bundle import verify_bundle
from cotenant.study.store.judging import judge
from cotenant.warehouse.artifacts import Artifacts
from cotenant.warehouse.connection import Lock, copy_rows
from cotenant.warehouse.reading import Row
from cotenant.warehouse.tables import attempts, fault_trials, imports, points, runs, studies

_COPY_BYTES = 16 * 2**20


class Verified(NamedTuple):
    """A bundle that has passed verification."""

    contents: Contents
    provenance: Row


def open_bundle(folder: Path) -> Verified:
    """Verify a bundle and return its contents, or raise an error that lists its problems."""
    found = verify_bundle(folder)
    if found.problems or not found.contents:
        listed = "\n".join(found.problems[:10])
        raise InputError(f"{folder} does not verify, so nothing was imported:\n{listed}")
    return Verified(found.contents, found.provenance)


def store_bundles(engine: Engine, bundles: list[Verified]) -> list[bool]:
    """Store bundles in one transaction, then audit and compare their results.

    Return for each bundle whether it was new to the warehouse.
    """
    new_files: list[Path] = []
    try:
        with engine.begin() as connection:
            Lock.IMPORT.hold(connection)
            added = [_store(connection, *bundle, new_files) for bundle in bundles]
            # From here on the files stay: even if the commit seems to fail, it may have succeeded.
            new_files = []
    except (psycopg.IntegrityError, psycopg.DataError) as error:
        raise InputError(f"the bundle's rows do not fit into this warehouse: {error}") from None
    finally:
        for path in new_files:
            path.unlink(missing_ok=True)
    for bundle in bundles:
        judge(engine, bundle.contents.subject_id)
    return added


def _store(
    connection: Connection, contents: Contents, provenance: Row, new_files: list[Path]
) -> bool:
    """Store a bundle unless it is there already, and tell whether it was stored.

    The path of each new raw file is added to `new_files`, for removal if the transaction fails.
    """
    if _is_stored(connection, contents):
        return False
    for name, table in STORED.items():
        if (large := contents.large.get(name)) is not None:
            # The rows go in parts, since the driver buffers whatever the server has not yet read.
            for part in large.parts(_COPY_BYTES):
                _copy(connection, table, large.columns, part)
        elif name in contents.tables:
            names, rows = contents.tables[name]
            if name == "artifacts":
                rows = [
                    row | {"uri": _save_raw_file(connection, contents, row, new_files)}
                    for row in rows
                ]
            _copy(connection, table, names, rows)
    digest = hashlib.sha256((contents.folder / PROVENANCE).read_bytes()).hexdigest()
    connection.execute(
        insert(imports).values(
            subject_id=contents.subject_id,
            source=f"bundle {digest[:12]}",
            kind="bundle",
            digest=digest,
            options={key: provenance.get(key) for key in ("cotenant", "exported_at", "anonymised")},
            unused_columns=[],
        )
    )
    return True


def _copy(connection: Connection, table: Table, names: list[str], rows: Iterable[Row]) -> None:
    names = [name for name in names if name in table.c]
    values = ([row[name] for name in names] for row in rows)
    copy_rows(connection, table, values, [table.c[name] for name in names])


def _save_raw_file(
    connection: Connection, contents: Contents, artifact: Row, new_files: list[Path]
) -> str:
    """Copy a bundle's raw file into the artifact store, and return its URI there."""
    store = home_dir() / "artifacts"
    path = store / raw_file(artifact).removeprefix("runs/")
    if not path.exists():
        new_files.append(path)
    files = Artifacts(connection.engine, store, artifact["run_id"], artifact["attempt"])
    return str(files.write(artifact["kind"], artifact["name"], contents.raw_path(artifact))["uri"])


def _is_stored(connection: Connection, contents: Contents) -> bool:
    """Tell whether the warehouse already holds a bundle's results, imported or measured here.

    If it holds only some of them or a different version, raise an error, so that the two are never
    mixed.
    """
    subject, run_ids = contents.subject_id, [run["run_id"] for run in contents.rows("runs")]
    stored_runs = select(runs.c.run_id).where(
        or_(runs.c.run_id.in_(run_ids), runs.c.study_id == subject)
    )
    has_study = bool(connection.scalar(select(studies.c.study_id).filter_by(study_id=subject)))
    if not (has_study or connection.scalar(select(stored_runs.exists()))):
        return False
    identifying = {
        attempts: ("run_id", "attempt"),
        points: ("point_id", "digest"),
        fault_trials: ("trial_id", "verdict"),
    }
    for table, names in identifying.items():
        stored = connection.execute(select(*table.c[names]).where(table.c.run_id.in_(stored_runs)))
        bundled = {tuple(row[name] for name in names) for row in contents.rows(table.name)}
        if set(map(tuple, stored)) != bundled or has_study != bool(contents.rows("studies")):
            raise InputError(
                f"the warehouse holds a part or another state of {subject}, which is never "
                "overwritten; import the bundle into another COTENANT_HOME"
            )
    return True
