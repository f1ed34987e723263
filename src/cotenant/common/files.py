"""Writes a file or a folder whole or not at all, so that a full disk leaves nothing cut."""

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/")


def write_whole(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Write `content` as `whole_file` does. Text becomes UTF-8, with ? for what has none."""
    with whole_file(path, private=private) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def whole_file(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once all of it is on the disk.

    After a failure, an earlier file is as it was, and the OSError names `path`. A link is
    followed and an earlier file's permissions are kept, but a `private` file is always a new one
    that only its owner can read.
    """
    writer: AbstractContextManager[IO[bytes]]
    try:
        if private:
            writer = _replacing(path, private)
        elif _is_stream(path):
            writer = path.open("wb")
        elif path.exists() and not _can_replace(path.resolve()):
            writer = _overwriting(path)
        else:
            writer = _replacing(Path(os.path.realpath(path)), private)
        with writer as file:
            yield file
    except OSError as error:
        if error.errno and (error.filename is None or _is_draft(Path(error.filename))):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


@contextmanager
def whole_folder(path: Path, last: str) -> Iterator[Path]:
    """Yield a folder whose contents become those of `path`, a new or empty folder, at the end.

    After a failure, nothing is left. A folder that exists may be a disk of its own, so it is
    filled from a draft inside it. The file `last` then comes last, as the sign that all is there.
    """
    path = Path(os.path.realpath(path))
    made = [each for each in path.parents if not each.exists()]
    draft = _draft_in(path if path.exists() else path.parent)
    try:
        draft.mkdir(parents=True)
        yield draft
        if draft.parent != path:
            draft.rename(path)
        else:
            for each in sorted(draft.iterdir(), key=lambda each: each.name == last):
                each.rename(path / each.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        for folder in made:
            with suppress(OSError):  # It is empty only after a failure.
                folder.rmdir()


def _draft_in(folder: Path) -> Path:
    return folder / f".cotenant-{secrets.token_hex(4)}.partial"


def _is_draft(path: Path) -> bool:
    return path.match(".cotenant-*.partial")


def _is_stream(path: Path) -> bool:
    """Tell whether `path` is a device, a pipe or a file that the shell has opened for us."""
    return path.exists() and (not path.is_file() or str(path).startswith(_DESCRIPTORS))


def _can_replace(path: Path) -> bool:
    """Tell whether a new file can take its place: not if it is read-only, or is mounted there."""
    own, folder = path.stat(), path.parent.stat()
    is_guarded = folder.st_mode & stat.S_ISVTX and os.geteuid() not in (0, own.st_uid)
    may_write = all(os.access(each, os.W_OK) for each in (path, path.parent))
    return may_write and not is_guarded and own.st_dev == folder.st_dev


@contextmanager
def _replacing(path: Path, private: bool) -> Iterator[IO[bytes]]:
    draft = _draft_in(path.parent)
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        if path.exists() and not private:
            shutil.copymode(path, draft)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Else a power cut could leave it empty.
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _overwriting(path: Path) -> Iterator[IO[bytes]]:
    """Write over a file that cannot be replaced, but only once its room has been reserved."""
    with path.open("r+b") as target, tempfile.TemporaryFile() as draft:
        yield draft
        earlier_size = path.stat().st_size
        try:
            os.posix_fallocate(target.fileno(), 0, draft.tell() or 1)
        except OSError:
            target.truncate(earlier_size)
            raise
        draft.seek(0)
        shutil.copyfileobj(draft, target)
        target.truncate()
