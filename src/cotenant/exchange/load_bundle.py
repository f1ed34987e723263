"""Stores a verified bundle, as the rows that it was made from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psycopg
from sqlalchemy import Connection, Engine, Table, insert, or_, select

from cotenant.common.errors import InputError
from cotenant.common.paths import home_dir
from cotenant.exchange.bundle.contents import PROVENANCE, STORED, Contents, raw_file
from cotenant.exchange.entries import Row
from cotenant.exchange.verify.bundle import verify_bundle
from cotenant.study.store.judging import judge
from cotenant.warehouse.artifacts import Artifacts
from cotenant.warehouse.bulk import copy_rows
from cotenant.warehouse.connection import Lock
from cotenant.warehouse.tables import attempts, fault_trials, imports, points, runs, studies

_COPY_BYTES = 16 * 2**20


class Verified(NamedTuple):
    contents: Contents
    provenance: Row


def open_bundle(folder: Path) -> Verified:
    found = verify_bundle(folder)
    if found.problems or not found.contents:
        listed = "\n".join(found.problems[:10])
        raise InputError(f"{folder} does not verify, so nothing was imported:\n{listed}")
    return Verified(found.contents, found.provenance)


def store_bundles(engine: Engine, bundles: list[Verified]) -> list[bool]:
    """For each, whether it was not there before."""
    kept: list[Path] = []
    try:
        with engine.begin() as connection:
            Lock.IMPORT.hold(connection)
            added = [_store(connection, *bundle, kept) for bundle in bundles]
            # If the answer to the commit is lost, the rows that name them may be there.
            kept = []
    except (psycopg.IntegrityError, psycopg.DataError) as error:
        raise InputError(f"the bundle's rows do not fit into this warehouse: {error}") from None
    finally:
        for path in kept:
            path.unlink(missing_ok=True)
    for bundle in bundles:
        judge(engine, bundle.contents.subject_id)
    return added


def _store(connection: Connection, contents: Contents, provenance: Row, kept: list[Path]) -> bool:
    """Store a bundle's rows and raw files, and add each new file's path to `kept`."""
    if _is_there(connection, contents):
        return False
    for name, table in STORED.items():
        if (large := contents.large.get(name)) is not None:
            # In parts, since the driver holds in memory whatever the server has yet to take.
            for part in large.parts(_COPY_BYTES):
                _copy(connection, table, large.columns, part)
        elif name in contents.tables:
            names, rows = contents.tables[name]
            if name == "artifacts":
                rows = [row | {"uri": _keep(connection, contents, row, kept)} for row in rows]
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


def _keep(connection: Connection, contents: Contents, artifact: Row, kept: list[Path]) -> str:
    store = home_dir() / "artifacts"
    path = store / raw_file(artifact).removeprefix("runs/")
    if not path.exists():
        kept.append(path)
    files = Artifacts(connection.engine, store, artifact["run_id"], artifact["attempt"])
    return str(files.write(artifact["kind"], artifact["name"], contents.raw_path(artifact))["uri"])


def _is_there(connection: Connection, contents: Contents) -> bool:
    """It may have been measured here. Rows of another state of it are never mixed in."""
    subject, run_ids = contents.subject_id, [run["run_id"] for run in contents.rows("runs")]
    own = select(runs.c.run_id).where(or_(runs.c.run_id.in_(run_ids), runs.c.study_id == subject))
    has_study = bool(connection.scalar(select(studies.c.study_id).filter_by(study_id=subject)))
    if not (has_study or connection.scalar(select(own.exists()))):
        return False
    identifying = {
        attempts: ("run_id", "attempt"),
        points: ("point_id", "digest"),
        fault_trials: ("trial_id", "verdict"),
    }
    for table, names in identifying.items():
        stored = connection.execute(select(*table.c[names]).where(table.c.run_id.in_(own)))
        bundled = {tuple(row[name] for name in names) for row in contents.rows(table.name)}
        if set(map(tuple, stored)) != bundled or has_study != bool(contents.rows("studies")):
            raise InputError(
                f"the warehouse holds a part or another state of {subject}, which is never "
                "overwritten; import the bundle into another COTENANT_HOME"
            )
    return True
