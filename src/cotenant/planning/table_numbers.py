"""Reads a column of numbers as `sheets.Numbers` does each cell, but the plain cells all at once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cotenant.analysis.sheets import Numbers, unit_in_cell
from cotenant.planning.table_columns import Cells

_PLAIN = r"^-?[0-9]{1,30}([.,][0-9]{1,30})?([eE][-+]?[0-9]{1,2})?$"
# Such a mark may be decimal, or for thousands.
_DOUBTFUL = r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"
# A point in a name or a time says nothing of the decimal mark.
_NOT_NUMERIC = r"[^\PLeE]|:"
_MARKS = ".,"


class ColumnNumbers:
    def __init__(self, columns: Iterable[Cells], separator: str) -> None:
        self._numbers = Numbers((cell for each in columns for cell in _evidence(each)), separator)

    def read_cell(self, cell: str, unit: str = "", heading_unit: str | None = None) -> float:
        """Raises ValueError, with the cause."""
        if not cell:
            raise ValueError("a number is needed")
        return self._numbers.read(cell, unit, heading_unit)

    def read(
        self, cells: Cells, unit: str = "", heading_unit: str | None = None
    ) -> NDArray[np.float64]:
        """NaN where `read_cell` would refuse."""
        is_clear = pc.and_(pc.match_substring_regex(cells, _PLAIN), heading_unit is None)
        for mark in _MARKS:
            if (
                self._value(f"1{mark}500") != 1.5
                and pc.any(pc.match_substring(cells, mark)).as_py()
            ):
                is_doubtful = pc.match_substring_regex(cells, _DOUBTFUL.replace(_MARKS, mark))
                is_clear = pc.and_not(is_clear, is_doubtful)
        clear = pc.replace_substring(pc.if_else(is_clear, cells, "0"), ",", ".")
        values = np.array(pc.cast(clear, pa.float64()), np.float64)
        others = cells.filter(pc.invert(is_clear)).dictionary_encode()
        distinct = others.dictionary.to_pylist()
        read = np.array([self._value(cell, unit, heading_unit) for cell in distinct], np.float64)
        values[~np.asarray(is_clear)] = read[np.asarray(others.indices)]
        return values

    def _value(self, cell: str, unit: str = "", heading_unit: str | None = None) -> float:
        with suppress(ValueError):
            return self.read_cell(cell, unit, heading_unit)
        return np.nan


def cells_unlike_numbers(cells: Cells) -> list[str]:
    """Return the distinct cells that may have a unit: all but plain numbers and dates."""
    is_other = pc.invert(
        pc.match_substring_regex(cells, rf"{_PLAIN}|^[0-9]{{4}}[-/][0-9]{{1,2}}[-/]")
    )
    return list(pc.unique(cells.filter(is_other)).to_pylist())


def _evidence(cells: Cells) -> Iterator[str]:
    """Cells that tell of the decimal mark all that the whole column does."""
    marked = cells.filter(pc.match_substring_regex(cells, "[.,\uff0e\uff0c]"))
    is_plain = pc.match_substring_regex(marked, _PLAIN)
    evident = marked.filter(pc.and_not(is_plain, pc.match_substring_regex(marked, _DOUBTFUL)))
    for mark in _MARKS:
        yield from evident.filter(pc.match_substring(evident, mark))[:1].to_pylist()
    others = marked.filter(pc.invert(is_plain))
    yield from others.filter(pc.invert(pc.match_substring_regex(others, _NOT_NUMERIC))).to_pylist()
    may_have_unit = others.filter(pc.match_substring_regex(others, r"^[^:]*[0-9] ?\pL[^0-9]*$"))
    yield from filter(unit_in_cell, pc.unique(may_have_unit).to_pylist())
