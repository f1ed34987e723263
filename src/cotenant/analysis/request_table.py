"""Requests as columns of numbers, so that a million of them are quick to reckon with."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from cotenant.analysis.records import NS_PER_MS, Request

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
