"""Compares a bundle's stored rows with recomputed ones, and collects the differences."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cotenant.exchange.bundle.contents import JUDGED, LABELS, STORED, table_file
from cotenant.exchange.bundle.table_files import LargeTable
from cotenant.warehouse.reading import Row

_TABLES = STORED | JUDGED
# Another machine's arithmetic may differ in the last digits.
_TOLERANCE = 1e-9
_MAX_LISTED = 1000


@dataclass
class Findings:
    """The problems that a verification has found, and what it has recomputed or skipped."""

    problems: list[str] = field(default_factory=list)
    # The number of rows that agreed, by table.
    recomputed: Counter[str] = field(default_factory=Counter)
    # What was not recomputed, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    # Problems beyond a limit are only counted, so that a million wrong rows cannot fill the memory.
    unlisted_problems: int = 0
    # For each row of each large table, whether it has been matched with a row from a raw file.
    _is_matched: dict[str, bytearray] = field(default_factory=dict)

    def skip(self, what: str, why: str) -> None:
        """Record that something could not be recomputed, and why."""
        self.skipped[what] = why

    def compare(self, table: str, stored: Row, expected: Row, source: str) -> None:
        """Report each column in which a stored row differs from the `expected` one.

        `source` names the origin of the expected row in messages. A column that the stored row
        lacks is skipped, since bundles of earlier versions have fewer.
        """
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
        stored: Iterable[Row],
        expected: Iterable[Row],
        source: str,
        apart_from: Collection[str] = (),
    ) -> None:
        """Compare two sets of rows by primary key, and report extra, missing and differing rows.

        A stored column that the expected row lacks must be NULL, unless it is in `apart_from` or is
        a label copied from the run, such as the mode.
        """
        wanted = {_key(table, row): row for row in expected}
        for row in stored:
            if (counterpart := wanted.pop(_key(table, row), None)) is None:
                problem = f"{_key(table, row)} does not follow from {source}"
                self.problems.append(f"{table_file(table)}: {problem}")
                continue
            names = (name for name in row if name not in apart_from)
            values = {
                name: counterpart.get(name)
                for name in names
                if name in counterpart or name not in LABELS
            }
            self.compare(table, row, values, source)
        for key in wanted:
            self.problems.append(f"{table_file(table)}: it lacks {key}, which is in {source}")

    def compare_large(
        self, table: LargeTable, expected: Iterable[Sequence[object]], source: str
    ) -> None:
        """Compare each expected row, given in the table's column order, with its stored row."""
        names, file = _TABLES[table.name].c.keys(), table_file(table.name)
        is_matched = self._matched(table)
        for values in expected:
            row = dict(zip(names, values, strict=True))
            position, stored = table.find(table.key_of(row)) or (0, None)
            if stored == row:
                self.recomputed[table.name] += not is_matched[position]
            elif stored is not None:
                self.compare(table.name, stored, row, source)
            else:
                self.problems.append(
                    f"{file}: it lacks {_key(table.name, row)}, which is in {source}"
                )
            if stored is not None:
                is_matched[position] = True
            self._limit_problems()

    def require_compared(self, table: LargeTable, source: str, **equal_to: object) -> None:
        """Report each stored request or sample that `compare_large` has found in no raw file.

        Only rows whose columns equal the given values are checked.
        """
        is_matched = self._matched(table)
        for position in (
            position for position in table.positions(**equal_to) if not is_matched[position]
        ):
            problem = f"{_key(table.name, table[position])} does not follow from {source}"
            self.problems.append(f"{table_file(table.name)}: {problem}")
            self._limit_problems()

    def _matched(self, table: LargeTable) -> bytearray:
        if table.name not in self._is_matched:
            self._is_matched[table.name] = bytearray(len(table))
        return self._is_matched[table.name]

    def _limit_problems(self) -> None:
        if len(self.problems) > _MAX_LISTED:
            self.unlisted_problems += len(self.problems) - _MAX_LISTED
            del self.problems[_MAX_LISTED:]


def _key(table: str, row: Row) -> str:
    """Format a row's primary key for a message."""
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
