"""A sheet's columns as Arrow arrays, which hold a million cells in a few megabytes."""

import csv
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cotenant.analysis import sheets
from cotenant.analysis.unit_columns import columns_in_other_units, has_units
from cotenant.errors import InputError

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
