"""What a verification has found."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cotenant.exchange.bundle.contents import JUDGED, LABELS, STORED, table_file
from cotenant.exchange.bundle.table_files import LargeTable

_Row = Mapping[str, Any]
_TABLES = STORED | JUDGED
# Another machine's arithmetic may differ in the last digits.
_TOLERANCE = 1e-9
_MOST_LISTED = 1000


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    # Rows that agreed, by table.
    recomputed: Counter[str] = field(default_factory=Counter)
    # What was not recomputed, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    # A million wrong rows must not fill the memory.
    unlisted_problems: int = 0
    # For each row of a large table, whether a raw file has it.
    _is_explained: dict[str, bytearray] = field(default_factory=dict)

    def skip(self, what: str, why: str) -> None:
        self.skipped[what] = why

    def compare(self, table: str, stored: _Row, expected: _Row, source: str) -> None:
        """A bundle of an earlier version may lack some of the columns."""
        wrong = [name for name in expected if name in stored]
        wrong = [name for name in wrong if not _same(stored[name], expected[name])]
        for name in wrong:
            self.problems.append(
                f"{table_file(table)}: {name} of {_key(table, stored)} is {stored[name]!r:.80}, "
                f"but {expected[name]!r:.80} follows from {source}"
            )
        self.recomputed[table] += not wrong

    def compare_all(
        self,
        table: str,
        stored: Iterable[_Row],
        expected: Iterable[_Row],
        source: str,
        apart_from: Collection[str] = (),
    ) -> None:
        """The same rows, and a column that does not follow from `source` must be empty."""
        wanted = {_key(table, row): row for row in expected}
        for row in stored:
            if (own := wanted.pop(_key(table, row), None)) is None:
                problem = f"{_key(table, row)} does not follow from {source}"
                self.problems.append(f"{table_file(table)}: {problem}")
                continue
            names = (name for name in row if name not in apart_from)
            values = {name: own.get(name) for name in names if name in own or name not in LABELS}
            self.compare(table, row, values, source)
        for key in wanted:
            self.problems.append(f"{table_file(table)}: it lacks {key}, which is in {source}")

    def compare_large(
        self, table: LargeTable, expected: Iterable[Sequence[object]], source: str
    ) -> None:
        """Look up each expected row, whose values are in the order of the warehouse's columns."""
        names, file = _TABLES[table.name].c.keys(), table_file(table.name)
        is_explained = self._explained(table)
        for values in expected:
            row = dict(zip(names, values, strict=True))
            place, stored = table.find(table.key_of(row)) or (0, None)
            if stored == row:
                self.recomputed[table.name] += not is_explained[place]
            elif stored is not None:
                self.compare(table.name, stored, row, source)
            else:
                self.problems.append(
                    f"{file}: it lacks {_key(table.name, row)}, which is in {source}"
                )
            if stored is not None:
                is_explained[place] = True
            self._limit_problems()

    def require_compared(self, table: LargeTable, source: str, **equal_to: object) -> None:
        """Report each of these rows that `compare_large` has not been asked for."""
        is_explained = self._explained(table)
        for place in (place for place in table.places(**equal_to) if not is_explained[place]):
            problem = f"{_key(table.name, table[place])} does not follow from {source}"
            self.problems.append(f"{table_file(table.name)}: {problem}")
            self._limit_problems()

    def _explained(self, table: LargeTable) -> bytearray:
        if table.name not in self._is_explained:
            self._is_explained[table.name] = bytearray(len(table))
        return self._is_explained[table.name]

    def _limit_problems(self) -> None:
        if len(self.problems) > _MOST_LISTED:
            self.unlisted_problems += len(self.problems) - _MOST_LISTED
            del self.problems[_MOST_LISTED:]


def _key(table: str, row: _Row) -> str:
    columns = _TABLES[table].primary_key
    values = (row[column.name] for column in columns)
    return " / ".join(f"{each:.12g}" if isinstance(each, float) else str(each) for each in values)


def _same(stored: Any, expected: Any) -> bool:
    if stored == expected:
        return True
    if isinstance(stored, float) and isinstance(expected, int | float):
        both_nan = math.isnan(stored) and math.isnan(expected)
        return both_nan or math.isclose(stored, expected, rel_tol=_TOLERANCE, abs_tol=1e-12)
    if isinstance(stored, list) and isinstance(expected, list | tuple):
        return len(stored) == len(expected) and all(map(_same, stored, expected))
    return False
