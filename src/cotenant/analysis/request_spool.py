"""Keeps requests in a temporary file, since a million of them would take a gigabyte of memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec

from cotenant.analysis.records import Request
from cotenant.errors import NoRoomError

_IN_MEMORY_BYTES = 4 * 2**20
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Request).decode


class Spool:
    """One for all the exports of a command, so that a thousand folders need one open file."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._written, self._pending = 0, bytearray()

    def __len__(self) -> int:
        return self._written + len(self._pending)

    def add(self, content: bytes) -> int:
        """Returns where it ends."""
        self._pending += content
        if len(self._pending) > _IN_MEMORY_BYTES:
            self._write_out()
        return self._written + len(self._pending)

    def read(self, start: int, end: int) -> bytes | bytearray:
        if self._descriptor is None or start >= self._written:
            return self._pending[start - self._written : end - self._written]
        return os.pread(self._descriptor, end - start, start)

    def _write_out(self) -> None:
        try:
            if self._descriptor is None:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            while self._pending:
                count = os.write(self._descriptor, self._pending)
                self._written += count
                del self._pending[:count]
        except OSError as error:
            raise NoRoomError(
                f"Cannot keep the records in {tempfile.gettempdir()} while they are read: "
                f"{error.strerror}. Name another folder in TMPDIR"
            ) from None


class SpooledRequests(Sequence[Request]):
    """It must have all its requests before another one begins in the same spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._bounds = spool, array("q", [len(spool)])

    def append(self, request: Request) -> None:
        self._bounds.append(self._spool.add(_encode(request)))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, place: Any) -> Any:
        """Only by a place from 0."""
        return _decode(self._spool.read(self._bounds[place], self._bounds[place + 1]))
