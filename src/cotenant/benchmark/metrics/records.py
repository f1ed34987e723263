"""What a load generator observed: the input of every figure.

Requests as columns of numbers, so that a million of them are quick to reckon with.

Keeps requests in a temporary file, since a million of them would take a gigabyte of memory.
"""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from cotenant.common.errors import NoRoomError

if TYPE_CHECKING:
    pass

NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000


class Request(NamedTuple):
    """One request. Times are Unix nanoseconds; what was not observed is None."""

    request_id: str
    phase: str
    is_warmup: bool
    start_ns: int
    end_ns: int
    error_type: str | None = None
    error_message: str | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None
    chunk_gaps_ms: list[float] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # Its place in its phase, from 0, and when the load generator decided to send it.
    number: int | None = None
    issued_ns: int | None = None

    @property
    def succeeded(self) -> bool:
        return self.error_type is None

    @property
    def itl_ms(self) -> float | None:
        """The request's mean time between tokens."""
        if self.ttft_ms is None or self.latency_ms is None or (self.output_tokens or 0) < 2:
            return None
        return (self.latency_ms - self.ttft_ms) / ((self.output_tokens or 0) - 1)

    @property
    def last_token_ns(self) -> int:
        if self.latency_ms is None:
            return self.end_ns
        return self.start_ns + round(self.latency_ms * NS_PER_MS)


@dataclass(frozen=True)
class GeneratorAccount:
    """What one tenant's load generator measured of itself during a phase."""

    # The requests that it was to keep in flight; None in an open loop.
    concurrency: int | None = None
    workers: int = 1
    # Of the scheduler's periods, those in which the load pod hit its CPU limit.
    throttled_pct: float | None = None
    # The lists are by each request's number, and hold None for a request without a first token.
    # How long the first token may have waited to be read.
    read_lag_ms: list[float | None] = field(default_factory=list)
    # By how much the recorded TTFT may be too long, because later tokens hid the first one's stamp.
    ttft_error_ms: list[float | None] = field(default_factory=list)
    # How long the worker waited for a CPU, to send the request and to read its first token.
    run_queue_wait_ms: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Phase:
    """The load generator's account of one stretch of load, apart from its records."""

    start_ns: int
    end_ns: int
    # None where the phase ran for a number of requests instead.
    duration_s: float | None = None
    sent: int | None = None
    cancelled: bool = False
    # Of one core, by the load generator's busiest process.
    busy_pct: float | None = None
    # An open loop's schedule, by each request's number: when it was due, and its reply's length.
    due_ns: list[int] | None = None
    asked_tokens: list[int] | None = None
    # None for imported records, and for those that version 0.1 measured.
    generator: GeneratorAccount | None = None

    @property
    def is_open(self) -> bool:
        return self.due_ns is not None


@dataclass(frozen=True)
class TenantLoad:
    """One tenant's records for one point."""

    tenant: str
    phase: Phase
    requests: Sequence[Request]
    # The length that every reply should have, where one was asked for.
    asked_output_tokens: int | None = None

    @cached_property
    def measured(self) -> "RequestTable":

        requests = self.requests
        table = requests if isinstance(requests, RequestTable) else RequestTable.of(requests)
        return table.take(~table.is_warmup)

    @cached_property
    def successes(self) -> "RequestTable":
        """The only requests that count toward a latency or a throughput."""
        return self.measured.take(self.measured.succeeded)

    @property
    def offered(self) -> int:
        """How many requests it should have served, with a record or without."""
        return max(len(self.measured), self.phase.sent or 0, len(self.phase.due_ns or []))

    def due_ns(self, request: Request) -> int | None:
        return _scheduled(self.phase.due_ns, request) or request.issued_ns

    def asked_tokens(self, request: Request) -> int | None:
        return _scheduled(self.phase.asked_tokens, request) or self.asked_output_tokens


def _scheduled(values: list[int] | None, request: Request) -> int | None:
    number = request.number
    return values[number] if values and number is not None and 0 <= number < len(values) else None


Column = NDArray[Any]
NO_TIME = -1
_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "number")
_ROW = np.dtype(
    [
        *((name, "i8") for name in ("start_ns", "end_ns", "issued_ns")),
        *((name, "f8") for name in ("ttft_ms", "latency_ms", "streaming_ms", *_COUNTS)),
        *((name, "?") for name in ("is_warmup", "succeeded")),
        ("phase", "i4"),
    ]
)


class _Stored:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: "RequestTable", owner: type) -> Column:
        return table._columns[self._name][table._rows]


class RequestTable(Sequence[Request]):
    """Each column is named as in `Request`. What is None there is NaN, or NO_TIME, here."""

    start_ns, end_ns, issued_ns = _Stored(), _Stored(), _Stored()
    ttft_ms, latency_ms = _Stored(), _Stored()
    # The sum of the gaps between its chunks.
    streaming_ms = _Stored()
    input_tokens, output_tokens, cached_tokens = _Stored(), _Stored(), _Stored()
    number, is_warmup, succeeded = _Stored(), _Stored(), _Stored()

    def __init__(
        self, records: Sequence[Request], columns: Column, phases: list[str], rows: Column
    ) -> None:
        self._records, self._columns, self._phases, self._rows = records, columns, phases, rows

    @classmethod
    def of(cls, records: Sequence[Request], arriving: Iterable[Request] | None = None) -> Self:
        """`arriving` yields the same records, as they are added to `records`."""
        phases: dict[str, int] = {}
        numbers = (_numbers(each, phases) for each in (records if arriving is None else arriving))
        columns = np.fromiter(numbers, _ROW)
        return cls(records, columns, list(phases), np.arange(len(columns), dtype=np.int32))

    def take(self, rows: Column | slice) -> Self:
        """By a mask, or by places. The records and columns are shared."""
        return type(self)(self._records, self._columns, self._phases, self._rows[rows])

    def in_phase(self, name: str) -> Self:
        return self.take(self._columns["phase"][self._rows] == self._phases.index(name))

    def scheduled(self, by_number: Sequence[int] | None) -> Column:
        """Each request's entry in an open loop's schedule, or 0 if it has none."""
        entries, number = np.array([*(by_number or ()), 0], np.int64), self.number
        is_listed = (number >= 0) & (number < len(entries))
        return entries[np.where(is_listed, number, -1).astype(np.intp)]

    @property
    def phases(self) -> list[str]:
        """In the order of their first requests."""
        codes, firsts = np.unique(self._columns["phase"][self._rows], return_index=True)
        return [self._phases[code] for code in codes[np.argsort(firsts)]]

    @property
    def itl_ms(self) -> Column:
        tokens = self.output_tokens
        itl_ms: Column = (self.latency_ms - self.ttft_ms) / np.where(tokens > 1, tokens - 1, np.nan)
        return itl_ms

    @property
    def last_token_ns(self) -> Column:
        latency_ms = self.latency_ms
        return np.where(np.isnan(latency_ms), self.end_ns, self.start_ns + whole_ns(latency_ms))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Request]:
        return map(self._records.__getitem__, np.ascontiguousarray(self._rows).data)

    @overload
    def __getitem__(self, place: int) -> Request: ...
    @overload
    def __getitem__(self, place: slice) -> Self: ...
    def __getitem__(self, place: int | slice) -> Request | Self:
        return self.take(place) if isinstance(place, slice) else self._records[self._rows[place]]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))


def whole_ns(milliseconds: Column) -> Column:
    """0 for NaN."""
    return np.asarray(np.rint(np.nan_to_num(milliseconds) * NS_PER_MS), np.int64)


def sum_in_order(values: Column) -> float:
    """Not NumPy's pairwise sum, whose last digits would change the digests of stored imports."""
    return float(np.cumsum(values)[-1]) if len(values) else 0.0


def _numbers(request: Request, phases: dict[str, int]) -> tuple[object, ...]:
    gaps_ms = request.chunk_gaps_ms
    return (
        request.start_ns,
        request.end_ns,
        NO_TIME if request.issued_ns is None else request.issued_ns,
        request.ttft_ms,
        request.latency_ms,
        None if gaps_ms is None else sum(gaps_ms),
        request.input_tokens,
        request.output_tokens,
        request.cached_tokens,
        request.number,
        request.is_warmup,
        request.error_type is None,
        phases.setdefault(request.phase, len(phases)),
    )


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
