"""Stores a run's raw files in a folder or an object store, and lists them in the warehouse."""

import hashlib
import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, Protocol, Self
from uuid import UUID

from sqlalchemy import Connection, Engine, func, select
from sqlalchemy.dialects.postgresql import insert

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.files import whole_file
from cotenant.warehouse.connection import retry_on_disconnect
from cotenant.warehouse.tables import artifacts

Kind = Literal["plan", "manifest", "records", "aiperf", "samples", "observation", "log"]
_CHUNK_BYTES = 2**20


class StoreError(CotenantError):
    """The artifact store is full or unreachable, or one of its files has changed."""


class StorePath(Protocol):
    """The methods that `pathlib.Path` and Airflow's `ObjectStoragePath` have in common."""

    @property
    def parent(self) -> Self: ...
    def __truediv__(self, name: str, /) -> Self: ...
    def mkdir(self, *, parents: bool, exist_ok: bool) -> None: ...
    def unlink(self) -> None: ...
    def read_bytes(self) -> bytes: ...
    def open(self, mode: Literal["wb"], /) -> Any: ...


class Artifacts:
    """The raw files of one attempt, stored under `<root>/<run_id>/attempt-<n>/`."""

    def __init__(self, engine: Engine, root: StorePath, run_id: UUID, attempt: int) -> None:
        self._engine = engine
        self._folder = root / str(run_id) / f"attempt-{attempt}"
        self._key = {"run_id": run_id, "attempt": attempt}

    def names(self) -> set[str]:
        """Return the names of the attempt's files that the warehouse lists."""
        with self._engine.connect() as connection:
            return set(connection.scalars(select(artifacts.c.name).filter_by(**self._key)))

    def read(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except OSError as error:
            raise StoreError(f"The artifact store did not give {name} back: {error}") from error

    @retry_on_disconnect
    def add(self, kind: Kind, name: str, content: bytes) -> None:
        """Store a file and list it in the warehouse, in a transaction of its own."""
        row = self.write(kind, name, content)
        with self._engine.begin() as connection:
            _upsert_row(connection, row)

    def add_within(
        self, connection: Connection, kind: Kind, name: str, content: bytes | Path
    ) -> None:
        """Store a file and list it in the warehouse, in the caller's transaction."""
        _upsert_row(connection, self.write(kind, name, content))

    def write(self, kind: Kind, name: str, content: bytes | Path) -> dict[str, object]:
        """Store a file, and return its row for the table `artifacts` without inserting it.

        The file is written first, so that no row ever names a missing file.
        """
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CotenantError(f"The file name {name!r} leads out of the run's folder")
        path = self._folder / name
        if isinstance(content, Path) and _is_same_file(content, path):
            # The stored copy itself is being imported again. Opening it for writing would empty it.
            with content.open("rb") as stored:
                sha256, size = hashlib.file_digest(stored, "sha256").hexdigest(), stored.tell()
        else:
            size, sha256 = _write_atomically(content, path)
        described = {"size_bytes": size, "sha256": sha256}
        return {"name": name, "kind": kind, "uri": str(path), **described, **self._key}


def _is_same_file(source: Path, target: StorePath) -> bool:
    with suppress(OSError):
        return source.samefile(str(target).removeprefix("file://"))
    return False


def _write_atomically(content: bytes | Path, path: StorePath) -> tuple[int, str]:
    """Write a file completely or not at all, and return its size in bytes and its SHA-256."""
    local = Path(str(path).removeprefix("file://"))
    is_local = isinstance(path, Path) or str(path).startswith(("/", "file:///"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(local) if is_local else path.open("wb") as target:
            return _copy_and_hash(content, target)
    except OSError as error:
        if not is_local:
            with suppress(OSError):  # A partial upload would look like a complete file.
                path.unlink()
        cause = error.strerror if is_local and error.filename == str(local) else error
        raise StoreError(f"The artifact store did not take {path}: {cause}") from error


def _copy_and_hash(content: bytes | Path, target: IO[bytes]) -> tuple[int, str]:
    """Copy content in chunks, since it may not fit in memory. Return its size and its SHA-256."""
    digest = hashlib.sha256()
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as source:
        while chunk := source.read(_CHUNK_BYTES):
            target.write(chunk)
            digest.update(chunk)
        return source.tell(), digest.hexdigest()


def find_artifact(row: Mapping[str, Any], store: Path | None = None) -> Path:
    """Return the local path of a raw file, after checking its SHA-256 against its row.

    The file is looked for in `store` if that is given, and otherwise where it was written.
    """
    relative_path = Path(str(row["run_id"]), f"attempt-{row['attempt']}", row["name"])
    path = store / relative_path if store else Path(row["uri"].removeprefix("file://"))
    try:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(
            f"the raw file {relative_path} cannot be read: {error.strerror}. If the artifact store "
            "is not a folder of this machine, copy it here and name the copy with --artifacts"
        ) from None
    if sha256 != row["sha256"]:
        raise StoreError(f"{path} has changed since it was stored")
    return path


def _upsert_row(connection: Connection, row: dict[str, object]) -> None:
    """Insert a file's row, or update the row if the file's content or place has changed."""
    changeable = ("uri", "size_bytes", "sha256")
    connection.execute(
        insert(artifacts)
        .values(row)
        .on_conflict_do_update(
            constraint=artifacts.primary_key,
            set_={"stored_at": func.now()} | {key: row[key] for key in changeable},
            where=(artifacts.c.sha256 != row["sha256"]) | (artifacts.c.uri != row["uri"]),
        )
    )
