"""A user's table, column by column. Each refusal names the file, the line and the column.

A sheet's columns as Arrow arrays, which hold a million cells in a few megabytes.

Reads a column of numbers as `sheets.Numbers` does each cell, but the plain cells all at once.
"""

import csv
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cotenant.common.errors import InputError
from cotenant.common.tables import sheets
from cotenant.common.tables.sheets import Numbers, columns_in_other_units, has_units, unit_in_cell
from cotenant.common.tables.units import split_heading
from cotenant.common.yaml_input import decode_text, read_limited

Cells = Any
_Rows = Iterator[tuple[int, list[str]]]
# So few that they are gone before the garbage collector looks at them.
_BATCH_ROWS = 256
_ENDS_OF_TOTALS = ("otal", "OTAL")


class Columns(NamedTuple):
    separator: str
    # All that the file has, in its spelling.
    headings: list[str]
    # The known columns' headings and cells, by our name. A blank cell is empty.
    known: dict[str, str]
    cells: dict[str, Cells]
    lines: NDArray[np.int64]
    # Of the known columns whose heading has another unit than ours. Empty if it has none.
    heading_units: dict[str, str]


def bare_name(name: str) -> str:
    return sheets.column_key(name).replace("_", "")


def are_blank(cells: Cells) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(cells, ""))


def read_columns(
    text: str, source: str, keys: Mapping[str, tuple[str, str]], max_rows: int
) -> Columns:
    """Read by the rules of `read_sheet`. `keys` gives our name and unit for each known heading."""
    spellings = {bare_name(key): name for key, (name, _) in keys.items()}
    header_line, separator = sheets.find_header(text, source, spellings)
    rows = sheets.raw_rows(text, separator, strict=True)
    try:
        header = sheets.clean_row(next(row for number, row in rows if number >= header_line))
        known = _known(sheets.column_names(header, source), spellings, source)
        unknown = [each for each in header if each not in known.values()]
        alike = columns_in_other_units(unknown, keys)
        alike = {name: columns for name, columns in alike.items() if name not in known}
        wanted = [*known.values(), *(each.heading for found in alike.values() for each in found)]
        places = {heading: header.index(heading) for heading in wanted}
        lines, cells = _gather(islice(_body(rows, header, source), max_rows + 1), places)
    except csv.Error as error:
        raise InputError(f"{source}, {error}") from None
    if len(lines) > max_rows:
        raise InputError(f"{source}: past the limit of {max_rows} rows")
    if not len(lines):
        raise InputError(f"{source}: there is no row under the header")
    heading_units = {}
    for name, found in alike.items():
        for heading, unit in found:
            if unit or has_units(pc.unique(cells[heading]).to_pylist()):
                if known.setdefault(name, heading) != heading:
                    raise _given_twice(source, name, known[name], heading)
                heading_units[name] = unit
    by_name = {name: cells[heading] for name, heading in known.items()}
    return Columns(separator, list(filter(None, header)), known, by_name, lines, heading_units)


def _given_twice(source: str, name: str, first: str, second: str) -> InputError:
    return InputError(f"{source}: the columns {first!r} and {second!r} both mean {name}; keep one")


def _known(headings: list[str], spellings: Mapping[str, str], source: str) -> dict[str, str]:
    known: dict[str, str] = {}
    for heading in headings:
        name = spellings.get(bare_name(heading))
        if name in known:
            raise _given_twice(source, name, known[name], heading)
        if name:
            known[name] = heading
    return known


def _body(rows: _Rows, header: list[str], source: str) -> _Rows:
    """Most rows are plainly data, and their cells are cleaned later, all at once."""
    width, heading = len(header), header[0]
    last: tuple[int, list[str]] = (0, [])
    for numbered in rows:
        number, row = numbered
        if row and row[0].endswith(_ENDS_OF_TOTALS):
            _refuse_totals(number, row[:1], source)
        if len(row) == width and row[0][:1].isalnum() and row[0].rstrip() != heading:
            yield (last := numbered)
        elif (cells := sheets.clean_row(row)) and cells != header:
            yield (last := (number, sheets.fit_to_header(number, cells, header, source)))
    _refuse_totals(*last, source)


def _refuse_totals(number: int, row: list[str], source: str) -> None:
    """A spreadsheet labels them `Total` or `team A Total`, in the first cell that it fills."""
    label = next((cell.strip() for cell in row if cell.strip()), "")
    is_total = (sheets.column_key(cell) in ("total", "grand_total") for cell in row)
    if sheets.names_a_summary(label) or label.endswith(" Total") or any(is_total):
        raise InputError(f"{source}, line {number}: a row of totals would count twice; delete it")


def _gather(rows: _Rows, places: Mapping[str, int]) -> tuple[NDArray[np.int64], dict[str, Cells]]:
    lines = [np.zeros(0, np.int64)]
    chunks: dict[str, list[Cells]] = {name: [] for name in places}
    while batch := list(islice(rows, _BATCH_ROWS)):
        numbers, cells = zip(*batch, strict=True)
        lines.append(np.array(numbers, np.int64))
        for name, place in places.items():
            chunks[name].append(pa.array([row[place] for row in cells], pa.string()))
    columns = {name: _cleaned(chunks.pop(name)) for name in places}
    return np.concatenate(lines), columns


def _cleaned(chunks: list[Cells]) -> Cells:
    cells = pa.chunked_array(chunks, pa.string()).combine_chunks()
    cells = pc.utf8_trim_whitespace(pc.utf8_trim(cells, sheets.STRAY_MARKS))
    if pc.any(pc.starts_with(cells, "'")).as_py():
        cells = pc.replace_substring_regex(cells, sheets.FORMULA_GUARD, r"\1")
    is_blank = pc.is_in(pc.utf8_lower(cells), pa.array(sorted(sheets.NOTHING)))
    return pc.if_else(is_blank, "", cells)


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


MAX_FILE_BYTES = 256 * 2**20
_LARGEST = 1e12
# The columns whose name does not end in their unit.
_UNITS = {
    **dict.fromkeys(("rate", "rate_per_model_rps"), "req/s"),
    **dict.fromkeys(("gpus", "gpu", "num_gpu"), "GPUs"),
    **dict.fromkeys(("cpus", "cpu"), "cores"),
    **dict.fromkeys(("arrival_min", "runtime_min"), "min"),
    "cpu_milli": "millicores",
    "gpu_milli": "permille",
    "slo_percentile": "%",
    "share": "fraction",
    "memory_mib": "MiB",
    "power_w": "W",
}


def unit_of(name: str) -> str:
    """Return the unit of one of our columns, or an empty text for a plain number."""
    return _UNITS.get(name) or split_heading(name)[1]


class InputFile(NamedTuple):
    """Held whole, so that a worker on another machine can be given it."""

    name: str
    content: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(str(path), read_limited(path, MAX_FILE_BYTES))


class Table:
    def __init__(
        self,
        file: InputFile,
        columns: Mapping[str, Sequence[str]],
        required: Collection[str],
        max_rows: int,
    ) -> None:
        """`columns` has each column's other names. Any further column of the file is ignored.

        A heading may also have another unit than ours, or none if its cells have one.
        """
        keys = {key: (name, unit_of(name)) for name in columns for key in (name, *columns[name])}
        read = read_columns(decode_text(file.content), file.name, keys, max_rows)
        self._heading_units = read.heading_units
        self.source, self.lines = file.name, read.lines
        self.headings, self._headings, self._cells = read.headings, read.known, read.cells
        self.ignored = [each for each in read.headings if each not in read.known.values()]
        if missing := [name for name in required if name not in self]:
            raise self.lacks(", ".join(missing))
        self._numbers = ColumnNumbers(read.cells.values(), read.separator)

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self._headings

    def heading(self, name: str) -> str:
        """As the file spells it."""
        return self._headings.get(name, name)

    def only(self, wanted: NDArray[np.bool_]) -> Self:
        """The same table, less the other rows."""
        part = copy(self)
        part.lines = self.lines[wanted]
        part._cells = {name: cells.filter(wanted) for name, cells in self._cells.items()}
        return part

    def texts(self, name: str) -> list[str]:
        """Empty where a cell is blank, or the file lacks the column."""
        if name not in self:
            return [""] * len(self)
        encoded = self._cells[name].dictionary_encode()
        distinct = encoded.dictionary.to_pylist()
        return [distinct[code] for code in np.asarray(encoded.indices).tolist()]

    def numbers(
        self,
        name: str,
        *,
        least: float = 0,
        most: float = _LARGEST,
        whole: bool = False,
        default: float | None = None,
        units: tuple[str, str] | None = None,
    ) -> NDArray[np.float64]:
        """Return a column in its unit. A blank cell is refused, unless there is a `default`.

        `units` gives the wanted unit and the heading's, where the column's name does not.
        """
        unit, heading_unit = units or (unit_of(name), self._heading_units.get(name))
        given = None if heading_unit == unit else heading_unit
        values = np.full(len(self), np.nan)
        if name in self:
            values = self._numbers.read(self._cells[name], unit, given)
        if whole and unit == "MiB":
            # A size in KiB or GiB need not be a whole number of MiB.
            for row in np.flatnonzero(values % 1 > 0).tolist():
                if given or unit_in_cell(self._cells[name][row].as_py()):
                    values[row] //= 1
        is_wrong = ~((least <= values) & (values <= most)) | (whole & (np.floor(values) != values))
        if default is not None:
            is_blank = are_blank(self._cells[name]) if name in self else is_wrong
            values[is_blank] = default
            is_wrong = is_wrong & ~is_blank
        if is_wrong.any():
            row = int(is_wrong.argmax())
            cell = self._cells[name][row].as_py() if name in self else ""
            fault = self._fault(cell, unit, given, least, most)
            raise self.refusal(row, name, f"{cell!r:.40}: {fault}")
        return values

    def has_units(self, name: str) -> bool:
        """Return whether any cell of the column is a number with a unit, or a duration."""
        return has_units(cells_unlike_numbers(self._cells[name]))

    def times(self, name: str, optional: bool = False) -> NDArray[np.datetime64]:
        """Dates start with the year, since 01/02 is ambiguous. Without a zone they are UTC.

        If `optional`, an absent column and a cell that is blank, Unknown or None give NaT.
        """
        import pandas as pd

        if optional and name not in self:
            return np.full(len(self), np.datetime64("NaT", "s"))
        cells = self._cells[name].to_pandas()
        dated = cells.where(cells.str.match(r"\d{4}\D\d\d?\D\d"))
        read = pd.to_datetime(dated, format="ISO8601", errors="coerce", utc=True)
        times: NDArray[np.datetime64] = read.dt.tz_localize(None).to_numpy()
        is_wrong = np.isnat(times)
        if optional:
            is_wrong &= ~cells.str.lower().isin(("", "unknown", "none", "nat")).to_numpy()
        if is_wrong.any():
            row = int(is_wrong.argmax())
            raise self.refusal(
                row, name, f"{cells[row]!r:.40}: write a time as 2020-06-09 18:41:01"
            )
        return times

    def lacks(self, what: str) -> InputError:
        return InputError(
            f"{self.source}: no column {what}; it has {', '.join(self.headings):.300}"
        )

    def refusal(self, row: int, name: str, why: str) -> InputError:
        """`row` counts from 0, as the columns' values do."""
        return InputError(f"{self.place_of(row)}, column {self.heading(name)}: {why}")

    def place_of(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}"

    def _fault(
        self, cell: str, unit: str, heading_unit: str | None, least: float, most: float
    ) -> str:
        try:
            value = self._numbers.read_cell(cell, unit, heading_unit)
        except ValueError as error:
            return str(error)
        if value < least:
            return f"it must be at least {least:g}"
        return f"it is past the limit of {most:g}" if value > most else "it must be a whole number"
