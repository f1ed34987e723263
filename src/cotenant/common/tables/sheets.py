"""Reads a table of text as people and spreadsheets save it.

Finds known columns whose heading has another unit than ours, or leaves the unit to its cells.
"""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from cotenant.common.errors import InputError
from cotenant.common.tables import units

MAX_TABLE_BYTES = 16 * 2**20
MAX_ROWS = 20_000
MAX_COLUMNS = 1000
# Blank ones too, of which a spreadsheet may save a million.
MAX_LINES = 5_000_000
MAX_LINE_CHARS = 2**20
STRAY_MARKS = "\ufeff\x1a"
# `sql --format csv` guards with an apostrophe what a spreadsheet would run.
FORMULA_GUARD = r"^'([=+\-@])"
_HEADER_WITHIN_ROWS = 30
_SEPARATORS = ",;\t|"
NOTHING = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "\\n"})
_SUMMARIES = {"total", "totals", "grand_total", "subtotal", "sum", "average", "avg", "mean"}
_GROUPED = {mark: rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+" for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}


class _TooLargeError(Exception):
    pass


class Line(NamedTuple):
    number: int
    # By the header's own spelling.
    cells: dict[str, str]


@dataclass(frozen=True)
class Sheet:
    source: str
    columns: list[str]
    lines: list[Line]
    separator: str = ","
    # Columns that an earlier import of the same table did not read, and that stay unread.
    skipped: Collection[str] = ()


def column_key(name: str) -> str:
    """`TTFT p50 (ms)` and `ttft_p50_ms` are one name."""
    spelled = unicodedata.normalize("NFKC", name).lower().replace("%", " pct ")
    return "_".join(re.findall(r"[^\W_]+", spelled.replace("/", " per ")))


def names_a_summary(cell: str) -> bool:
    return column_key(cell) in _SUMMARIES


def is_blank(cell: str) -> bool:
    return cell.lower() in NOTHING


def read_sheet(text: str, source: str, known: Collection[str], max_rows: int = MAX_ROWS) -> Sheet:
    header_line, separator = find_header(text, source, known)
    try:
        rows = (each for each in _rows(text, separator, strict=True) if each[0] >= header_line)
        (_, header), *body = islice(rows, max_rows + 2)
    except csv.Error as error:
        raise InputError(f"{source}, {error}") from None
    if len(body) > max_rows:
        raise InputError(f"{source}: past the limit of {max_rows} rows")
    names = column_names(header, source)
    fitted = {
        number: fit_to_header(number, row, header, source) for number, row in body if row != header
    }
    if not fitted:
        raise InputError(f"{source}: there is no row under the header")
    used = {
        name: place
        for place, name in enumerate(names)
        if header[place] or any(row[place] for row in fitted.values())
    }
    lines = [
        Line(number, {name: row[place] for name, place in used.items()})
        for number, row in fitted.items()
    ]
    return Sheet(source, list(used), lines, separator)


def find_header(text: str, source: str, known: Collection[str]) -> tuple[int, str]:
    """The line and separator of the first row with the most `known` columns; above is a title."""
    if "\0" in text:
        raise InputError(f"{source} is not a text file; save it as CSV")
    if not text.strip():
        raise InputError(f"{source}: the file is empty")
    if max(map(text.count, "\r\n")) > MAX_LINES:
        raise InputError(f"{source}: past the limit of {MAX_LINES} lines")
    spelled = {name.replace("_", "") for name in known}
    candidates = [
        (len({column_key(cell).replace("_", "") for cell in row} & spelled), -number, separator)
        for separator in _SEPARATORS
        for number, row in _first_rows(text[: MAX_LINE_CHARS - 1], separator)
    ]
    recognised, negated, separator = max(candidates, key=lambda each: each[:2], default=(0, 0, ""))
    if not recognised:
        raise InputError(f"{source}: no row names a column that cotenant knows")
    return -negated, separator


def raw_rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with its line's number. Raises `csv.Error`."""
    # Strict, or a quote that is never closed would swallow the rest of the file.
    padded = re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', text)
    # A StringIO would take four bytes a letter.
    content = io.BytesIO(padded.encode(errors="surrogatepass"))
    file = io.TextIOWrapper(content, "utf-8", "surrogatepass", newline="")
    reader = csv.reader(
        _short_lines(file), delimiter=separator, skipinitialspace=True, strict=strict
    )
    try:
        for row in reader:
            if len(row) > MAX_COLUMNS:
                if strict and any(row[MAX_COLUMNS:]):
                    raise _TooLargeError(f"past the limit of {MAX_COLUMNS} columns")
                del row[MAX_COLUMNS:]
            yield reader.line_num, row
    except _TooLargeError as error:
        raise csv.Error(f"line {reader.line_num}: {error}") from None
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: not whole CSV: {error}") from None


def _short_lines(file: io.TextIOWrapper) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARS):
        if len(line) == MAX_LINE_CHARS:
            yield ""  # So that the reader has counted it.
            raise _TooLargeError(f"past the limit of {MAX_LINE_CHARS} characters in a line")
        yield line


def clean_row(row: list[str]) -> list[str]:
    """Empty for a blank row or a comment."""
    cells = [re.sub(FORMULA_GUARD, r"\1", cell.strip(STRAY_MARKS).strip()) for cell in row]
    return cells if any(cells) and not cells[0].startswith(("# ", "```")) else []


def column_names(header: list[str], source: str) -> list[str]:
    names = [name or f"column {place}" for place, name in enumerate(header, start=1)]
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise InputError(f"{source}: the column {twice[0]!r:.80} is there twice")
    return names


def fit_to_header(number: int, row: list[str], header: list[str], source: str) -> list[str]:
    named = max(place for place, name in enumerate(header, start=1) if name)
    if len(row) < named or any(row[len(header) :]):
        raise InputError(
            f"{source}, line {number}: {len(row)} cells, but the header has {named}. Is the file "
            "cut short, is this a note, or does a cell hold the separator without quotes?"
        )
    return [*row, *[""] * len(header)][: len(header)]


def _first_rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    try:
        return list(islice(_rows(text, separator, strict=False), _HEADER_WITHIN_ROWS))
    except csv.Error:
        return []


def _rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    for number, row in raw_rows(text, separator, strict):
        if cells := clean_row(row):
            yield number, cells


class Numbers:
    """Reads a table's numbers. Those that leave no doubt tell its decimal mark."""

    def __init__(self, cells: Iterable[str], separator: str) -> None:
        numbers = (units.split_unit(_bare(cell))[0] for cell in cells if ":" not in cell)
        marks = {mark for number in numbers if (mark := _evident_mark(number))}
        self._takes_point = separator == "," and not marks
        self._mark = marks.pop() if len(marks) == 1 else None

    def read(self, cell: str, unit: str = "", heading_unit: str | None = None) -> float:
        """Return the cell's value in `unit`. Raises ValueError, with the cause.

        A cell without a unit is in `heading_unit`, which is `unit` by default. If that is empty,
        the heading names none, and such a cell is refused.
        """
        text = _bare(cell)
        if units.quantity_of(unit) == "time":
            if (seconds := units.duration_in_seconds(text)) is not None:
                return units.convert(seconds, "s", unit)
            if re.fullmatch(r"\d+:\d\d", text):
                raise ValueError("it may be hours and minutes, or minutes and seconds; use H:MM:SS")
        number, own_unit = units.split_unit(text)
        value = self._number(number)
        if unit and heading_unit == "" and not own_unit:
            raise ValueError(f"neither it nor its heading has a unit; add one, such as {unit}")
        return units.convert(value, own_unit or heading_unit or unit, unit)

    def _number(self, text: str) -> float:
        known = _evident_mark(text) or self._mark
        if not known and ("," in text or ("." in text and not self._takes_point)):
            raise ValueError("its mark may be decimal (add a 0) or for thousands (drop it)")
        mark = known or "."
        whole, _, fraction = text.partition(mark)
        if re.fullmatch(_GROUPED[_OTHER_MARK[mark]], whole):
            whole = whole.replace(_OTHER_MARK[mark], "")
        plain = f"{whole}.{fraction}" if mark in text else whole
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", plain):
            raise ValueError("it is not a number")
        if not math.isfinite(value := float(plain)):
            raise ValueError("it is too large")
        return value


def unit_in_cell(cell: str) -> str:
    """Return the unit that follows a cell's number, if any. A duration like 1:30:00 has seconds."""
    text = _bare(cell)
    return units.split_unit(text)[1] or ("" if units.duration_in_seconds(text) is None else "s")


def _bare(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()
    return re.sub(r"(?<=\d)[ '\u2019](?=\d{3}(\D|$))", "", text)


def _evident_mark(text: str) -> str | None:
    present = [mark for mark in ".," if mark in text]
    if len(present) != 1:
        return max(present, key=text.rfind, default=None)
    [mark] = present
    if text.count(mark) > 1:
        return _OTHER_MARK[mark]
    return None if re.fullmatch(_GROUPED[mark], text) else mark


class UnitColumn(NamedTuple):
    heading: str
    # The heading's unit. If it is empty, each cell must have one.
    unit: str


def heading_and_unit(heading: str) -> tuple[str, str]:
    """Return the heading's key without its unit, and the unit, which may be empty."""
    return units.split_heading(column_key(heading), heading.rstrip().endswith((")", "]")))


def columns_in_other_units(
    headings: Iterable[str], spellings: Mapping[str, tuple[str, str]]
) -> dict[str, list[UnitColumn]]:
    """Return the headings that may stand for each of our columns, such as `TTFT (s)` or `ttft`.

    `spellings` gives our name and unit for each known key. Where two keys differ only in their
    unit, the first is taken.
    """
    by_stem: dict[str, list[tuple[str, str]]] = {}
    for key, (name, unit) in spellings.items():
        stem = units.split_heading(key)[0].removesuffix("_milli")
        if unit:
            by_stem.setdefault(stem.replace("_", ""), []).append((name, unit))
    found: dict[str, list[UnitColumn]] = {}
    for heading in headings:
        stem, unit = heading_and_unit(heading)
        for name, wanted in by_stem.get(stem.replace("_", ""), []):
            if not unit or units.converts(unit, wanted):
                found.setdefault(name, []).append(UnitColumn(heading, unit))
                break
    return found


def has_units(cells: Iterable[str]) -> bool:
    """Return whether any cell is a number with a unit."""
    return any(map(unit_in_cell, cells))
