"""Keeps a bundle's requests and samples in a temporary file, with some 30 bytes a row in memory."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from sqlalchemy import Table

from cotenant.analysis.request_spool import Spool
from cotenant.exchange.bundle.table_files import (
    CsvCheck,
    TableData,
    decoded,
    decoders_of,
    read_batches,
)
from cotenant.exchange.entries import Row

# The columns by which each table's rows are asked for.
GROUPED_BY = {
    "requests": ("run_id", "attempt", "point_id", "tenant", "is_warmup"),
    "device_samples": ("run_id", "attempt", "device", "tenant"),
}
_TIME = "sampled_at"
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


@dataclass
class _Group:
    values: Row
    places: Any = field(default_factory=partial(array, "I"))
    # Of samples, in Unix seconds.
    times: Any = field(default_factory=partial(array, "d"))


class LargeTable:
    """A row is known by its place in the file. Filters take the columns in `GROUPED_BY`."""

    def __init__(self, table: Table) -> None:
        self.name, self.columns = table.name, table.c.keys()
        self._table, self._key = table, table.primary_key.columns.keys()
        self._decoders = decoders_of(table, self.columns)
        self._spool, self._bounds = Spool(), array("q", [0])
        self._groups: dict[tuple[object, ...], _Group] = {}
        self._indexes: dict[tuple[str, ...], dict[object, list[_Group]]] = {}
        # The hashes of the rows' keys in ascending order, and the place of each one's row.
        self._hashes = self._places = memoryview(b"")

    def read(self, path: Path, csv: CsvCheck | None = None) -> None:
        """Take the rows of a Parquet file, once, and show each to `csv`."""
        hashes = array("q")
        for batch in read_batches(self._table, path):
            data = decoded(self._table, batch)
            self.columns = data.columns
            for values, row in zip(zip(*batch.values(), strict=True), data.rows, strict=True):
                self._add_to_group(row, len(hashes))
                hashes.append(hash(self.key_of(row)))
                self._bounds.append(self._spool.add(_encode(values)))
            if csv:
                csv.add(data)
        self._decoders = decoders_of(self._table, self.columns)
        order = np.argsort(hashes).astype(np.uint32)
        self._hashes, self._places = np.asarray(hashes)[order].data, order.data
        for group in (each for each in self._groups.values() if each.times):
            by_time = np.argsort(group.times, kind="stable")
            group.places = np.asarray(group.places)[by_time].data
            group.times = np.asarray(group.times)[by_time]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, place: int) -> Row:
        values = _decode(self._spool.read(self._bounds[place], self._bounds[place + 1]))
        row = dict(zip(self.columns, values, strict=True))
        for name, decode in self._decoders.items():
            if row[name] is not None:
                row[name] = decode(row[name])
        return row

    def key_of(self, row: Mapping[str, Any]) -> tuple[object, ...]:
        return tuple(map(row.__getitem__, self._key))

    def find(self, key: tuple[object, ...]) -> tuple[int, Row] | None:
        """Return the place and the row that have this primary key."""
        index = bisect_left(self._hashes, wanted := hash(key))
        while index < len(self._hashes) and self._hashes[index] == wanted:
            if self.key_of(row := self[self._places[index]]) == key:
                return self._places[index], row
            index += 1
        return None

    def has_a_key_twice(self) -> bool:
        hashes = np.asarray(self._hashes)
        places = (self._places[index + 1] for index in np.flatnonzero(hashes[1:] == hashes[:-1]))
        return any((self.find(self.key_of(self[place])) or [None])[0] != place for place in places)

    def groups(self) -> TableData:
        """Return each distinct combination of the columns in `GROUPED_BY`."""
        return TableData([*GROUPED_BY[self.name]], [each.values for each in self._groups.values()])

    def count(self, **equal_to: object) -> int:
        return sum(len(group.places) for group in self._groups_with(equal_to))

    def places(self, **equal_to: object) -> Iterator[int]:
        return (place for group in self._groups_with(equal_to) for place in group.places)

    def rows(self, **equal_to: object) -> Iterator[Row]:
        return map(self.__getitem__, self.places(**equal_to))

    def between(self, start: datetime, end: datetime, **equal_to: object) -> list[Row]:
        """Return the samples from `start` to `end`, both included; each attempt's are in order."""
        found: list[Row] = []
        for group in self._groups_with(equal_to):
            first = np.searchsorted(group.times, start.timestamp(), "left")
            last = np.searchsorted(group.times, end.timestamp(), "right")
            found += map(self.__getitem__, group.places[first:last])
        return found

    def parts(self, most_bytes: int) -> Iterator[Iterator[Row]]:
        """Yield all rows, in parts that each take about `most_bytes` in the temporary file."""
        starts = (bisect_left(self._bounds, at) for at in range(0, self._bounds[-1], most_bytes))
        for first, last in pairwise([*starts, len(self)]):
            yield map(self.__getitem__, range(first, last))

    def _add_to_group(self, row: Row, place: int) -> None:
        names = GROUPED_BY[self.name]
        if (group := self._groups.get(values := tuple(map(row.__getitem__, names)))) is None:
            group = self._groups[values] = _Group(dict(zip(names, values, strict=True)))
        group.places.append(place)
        if _TIME in row:
            group.times.append(row[_TIME].timestamp())

    def _groups_with(self, equal_to: Mapping[str, object]) -> list[_Group]:
        if (index := self._indexes.get(tuple(equal_to))) is None:
            index = self._indexes[tuple(equal_to)] = defaultdict(list)
            for group in self._groups.values():
                index[tuple(group.values[name] for name in equal_to)].append(group)
        return index.get(tuple(equal_to.values()), [])
