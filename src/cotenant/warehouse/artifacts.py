"""A run's raw files: kept in a folder or an object store, and listed in the warehouse."""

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
    """The store is full, or cannot be reached."""


class StorePath(Protocol):
    """What `pathlib.Path` and Airflow's `ObjectStoragePath` have in common."""

    @property
    def parent(self) -> Self: ...
    def __truediv__(self, name: str, /) -> Self: ...
    def mkdir(self, *, parents: bool, exist_ok: bool) -> None: ...
    def unlink(self) -> None: ...
    def read_bytes(self) -> bytes: ...
    def open(self, mode: Literal["wb"], /) -> Any: ...


class Artifacts:
    def __init__(self, engine: Engine, root: StorePath, run_id: UUID, attempt: int) -> None:
        self._engine = engine
        self._folder = root / str(run_id) / f"attempt-{attempt}"
        self._key = {"run_id": run_id, "attempt": attempt}

    def names(self) -> set[str]:
        with self._engine.connect() as connection:
            return set(connection.scalars(select(artifacts.c.name).filter_by(**self._key)))

    def read(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except OSError as error:
            raise StoreError(f"The artifact store did not give {name} back: {error}") from error

    @retry_on_disconnect
    def add(self, kind: Kind, name: str, content: bytes) -> None:
        row = self.write(kind, name, content)
        with self._engine.begin() as connection:
            _list(connection, row)

    def add_within(
        self, connection: Connection, kind: Kind, name: str, content: bytes | Path
    ) -> None:
        _list(connection, self.write(kind, name, content))

    def write(self, kind: Kind, name: str, content: bytes | Path) -> dict[str, object]:
        """The file comes first, so that no row ever names a file that is not there."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CotenantError(f"The file name {name!r} leads out of the run's folder")
        path = self._folder / name
        if isinstance(content, Path) and _is_same_file(content, path):
            # A kept copy that is imported again. To open it for writing would empty it.
            with content.open("rb") as kept:
                sha256, size = hashlib.file_digest(kept, "sha256").hexdigest(), kept.tell()
        else:
            size, sha256 = _put_whole(content, path)
        described = {"size_bytes": size, "sha256": sha256}
        return {"name": name, "kind": kind, "uri": str(path), **described, **self._key}


def _is_same_file(source: Path, target: StorePath) -> bool:
    with suppress(OSError):
        return source.samefile(str(target).removeprefix("file://"))
    return False


def _put_whole(content: bytes | Path, path: StorePath) -> tuple[int, str]:
    local = Path(str(path).removeprefix("file://"))
    is_local = isinstance(path, Path) or str(path).startswith(("/", "file:///"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(local) if is_local else path.open("wb") as target:
            return _put(content, target)
    except OSError as error:
        if not is_local:
            with suppress(OSError):  # What was sent of it would pass for the whole.
                path.unlink()
        cause = error.strerror if is_local and error.filename == str(local) else error
        raise StoreError(f"The artifact store did not take {path}: {cause}") from error


def _put(content: bytes | Path, target: IO[bytes]) -> tuple[int, str]:
    """A file goes in pieces, since it may be larger than the memory."""
    digest = hashlib.sha256()
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as source:
        while piece := source.read(_CHUNK_BYTES):
            target.write(piece)
            digest.update(piece)
        return source.tell(), digest.hexdigest()


def find_artifact(row: Mapping[str, Any], store: Path | None = None) -> Path:
    """Return a raw file's path, where it was written or else in `store`, if it is unchanged."""
    within = Path(str(row["run_id"]), f"attempt-{row['attempt']}", row["name"])
    path = store / within if store else Path(row["uri"].removeprefix("file://"))
    try:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(
            f"the raw file {within} cannot be read: {error.strerror}. If the artifact store is "
            "not a folder of this machine, copy it here and name the copy with --artifacts"
        ) from None
    if sha256 != row["sha256"]:
        raise StoreError(f"{path} has changed since it was stored")
    return path


def _list(connection: Connection, row: dict[str, object]) -> None:
    connection.execute(
        insert(artifacts)
        .values(row)
        .on_conflict_do_update(
            constraint=artifacts.primary_key,
            set_={"stored_at": func.now()} | {key: row[key] for key in ("size_bytes", "sha256")},
            where=artifacts.c.sha256 != row["sha256"],
        )
    )
