"""Explain a failure of the machine in one line: a full disk, no memory, or no warehouse."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from cotenant.common.errors import CotenantError, NoRoomError, causes_of, full_disk_in
from cotenant.common.paths import cache_dir, home_dir

# Python and its compiled libraries use these words when a memory limit stops them.
_NO_MEMORY = ("failed to map segment", "can't start new thread", os.strerror(errno.ENOMEM))
# Postgres stops when it cannot add a file of this size to its log.
_MIN_FREE_BYTES = 16 * 2**20


@contextmanager
def explain_machine_failures() -> Iterator[None]:
    """Raise a CotenantError in place of any error that the machine is to blame for."""
    try:
        with _checked_output():
            yield
    except Exception as error:
        if (line := _explanation(error)) is None:
            raise
        raise CotenantError(line) from None


def _explanation(error: Exception) -> str | None:
    """Return the line that explains the error, or None to leave the error as it is."""
    causes = list(causes_of(error))
    if any(isinstance(each, MemoryError) for each in causes) or (
        isinstance(error, ImportError | OSError | RuntimeError)
        and any(reason in str(error) for reason in _NO_MEMORY)
    ):
        return "Out of memory. Close other programs, or raise this command's memory limit."
    if isinstance(error, NoRoomError):
        return None
    if line := _warehouse_failure(error):
        return line
    if isinstance(error, OSError) and error.filename and error.errno != errno.ENOENT:
        return f"{error.filename}: {error.strerror}"
    return _full_disk(error)


def _full_disk(error: Exception) -> str | None:
    """Return a line that names the full folder, if a full disk caused the error."""
    is_ours = isinstance(error, CotenantError)
    if not (reason := full_disk_in(error)) or (is_ours and "\n" not in str(error)):
        return None
    fullest = min(_work_folders(), key=_free_bytes)
    if _free_bytes(fullest) < _MIN_FREE_BYTES:
        return f"Cannot write in {fullest}: {reason}"
    # A CotenantError may carry a run's failure, and so be about another machine's disk.
    return None if is_ours else f"Cannot write: {' '.join(str(error).split())}"


def _warehouse_failure(error: Exception) -> str | None:
    """Return a line about the warehouse, if it is down or its disk is full."""
    # If the driver was never imported, no warehouse was used. Importing it here would be slow.
    if not (psycopg := sys.modules.get("psycopg")):
        return None
    lost = [each for each in causes_of(error) if isinstance(each, psycopg.OperationalError)]
    if not lost:
        return None
    # The last in the chain is the original error. The others come from the attempt to roll back.
    message = str(lost[-1]).strip().partition("\n")[0]
    is_embedded = not os.environ.get("COTENANT_WAREHOUSE_URL")
    folder = _work_folders()[0] / "postgres"
    if full_disk_in(lost[-1]) or (is_embedded and _free_bytes(folder) < _MIN_FREE_BYTES):
        place = f"in {folder}" if is_embedded else "on the server that COTENANT_WAREHOUSE_URL names"
        return f"The warehouse's disk is full: make room {place}, and try again."
    if isinstance(error, CotenantError):
        return str(error).partition("\n")[0] if "\n\t" in str(error) else None
    return f"The warehouse is down or has broken off: {message}"


def _work_folders() -> list[Path]:
    """Return the folders that commands write in by default: home, cache and temporary folder."""
    try:
        temporary = tempfile.gettempdir()
    except OSError:  # None of the usual temporary folders is writable.
        temporary = os.environ.get("TMPDIR", "/tmp")
    return [home_dir(), cache_dir(), Path(temporary)]


def _free_bytes(folder: Path) -> int:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    return shutil.disk_usage(nearest).free


@contextmanager
def _checked_output() -> Iterator[None]:
    """Turn a failure to print into a CotenantError, even if it shows only in the last flush."""
    if sys.stdout is None:
        yield
        return
    output = _CheckedOutput(sys.stdout)
    try:
        with redirect_stdout(output):
            yield
    finally:
        with suppress(BrokenPipeError):
            output.flush()


class _CheckedOutput:
    """A wrapper of standard output that raises NoRoomError when a write fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            # Click tries a stream out with an empty text, and would swallow our error.
            if not text:
                return 0
            raise self._abandon(error) from None

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            raise self._abandon(error) from None

    def _abandon(self, error: OSError) -> Exception:
        """Send further output to /dev/null, and return the error to raise."""
        # Python flushes once more on its way out, and would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        if isinstance(error, BrokenPipeError):  # The reader has seen enough, as `head` does.
            return error
        return NoRoomError(f"Cannot write to standard output: {error.strerror}")
