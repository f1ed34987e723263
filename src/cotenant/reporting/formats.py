"""Prints rows as a table for people, or as CSV, JSON or YAML for programs."""

import json
import math
import re
import shutil
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from enum import StrEnum
from typing import Any, TextIO, TypeVar

import yaml
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cotenant.common.text import format_csv, printable

# A row of any table, by column name. Code that reads fixed columns takes a TypedDict instead.
AnyRow = Mapping[str, Any]
Cells = Sequence[object]
_R = TypeVar("_R", bound=AnyRow)
_FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@]")


class Format(StrEnum):
    """The values of a command's option `--format`."""

    TABLE = "table"
    CSV = "csv"
    JSON = "json"


class NumberText(str):
    """A number that is already formatted, and that a table aligns as a number."""


def print_rows(columns: Sequence[str], rows: Sequence[Cells], form: Format) -> None:
    """Print rows, each a sequence of cells in the order of `columns`, in the given format."""
    if form is Format.JSON:
        names = _unique_names(columns)
        print_json([dict(zip(names, row, strict=True)) for row in rows])
    elif form is Format.CSV:
        text = csv_text(columns, rows)
        print(printable(text) if sys.stdout.isatty() else text, end="")
    else:
        print_table(columns, rows)


def print_records(
    rows: Sequence[AnyRow], form: Format, columns: Sequence[str] | None = None
) -> None:
    """Print rows that are mappings. The columns are by default those of the first row."""
    names = list(rows[0] if rows else ()) if columns is None else columns
    print_rows(names, cells_of(rows, names), form)


def cells_of(rows: Iterable[AnyRow], columns: Sequence[str]) -> list[Cells]:
    """Return the values of the named columns, row by row."""
    return [[row[name] for name in columns] for row in rows]


def print_json(data: object) -> None:
    print(json_text(data))


def json_text(data: object) -> str:
    """Return indented JSON, with times, ids and non-finite numbers as strings."""
    return json.dumps(_json_value(data), indent=2)


def csv_text(columns: Sequence[str], rows: Sequence[Cells]) -> str:
    """Return CSV with a header. Text that a spreadsheet takes for a formula gets a leading `'`."""
    return format_csv([_csv_cell(value) for value in row] for row in (columns, *rows))


def print_table(columns: Sequence[str], rows: Sequence[Cells], decimals: int = 3) -> None:
    """Print an aligned table, wrapped to fit the terminal without cutting a word or a number."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    cells = [[_table_cell(value, decimals) for value in row] for row in rows]
    narrowest = 0
    for index, name in enumerate(map(printable, columns)):
        numeric = any(_is_number(row[index]) for row in rows)
        # Text may wrap between words, but no number or id is ever cut to fit.
        words = [word for text in (name, *(row[index] for row in cells)) for word in text.split()]
        width = max(map(len, words), default=1)
        narrowest += width + 2
        table.add_column(Text(name), justify="right" if numeric else "left", min_width=width)
    for row in cells:
        table.add_row(*map(Text, row))
    available = shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000
    Console(width=max(available, narrowest), highlight=False).print(table, crop=False)


def print_note(text: str, file: TextIO, bullet: str = "- ") -> None:
    """Print text after a bullet, wrapped at 88 columns, with control characters escaped."""
    indent = " " * len(bullet)
    print(
        textwrap.fill(printable(text), 88, initial_indent=bullet, subsequent_indent=indent),
        file=file,
    )


def note_stream(form: Format) -> TextIO:
    """Return the stream for notes: stdout beside a table, and stderr beside CSV or JSON."""
    return sys.stdout if form is Format.TABLE else sys.stderr


def print_yaml(documents: Sequence[object]) -> None:
    """Print each item as one YAML document."""
    # A round trip through JSON keeps YAML from writing a value that occurs twice as an alias.
    yaml.safe_dump_all(json.loads(json.dumps(documents)), sys.stdout, sort_keys=False)


def grouped(rows: Iterable[_R], *keys: str) -> dict[tuple[Any, ...], list[_R]]:
    """Group rows by their values in the columns `keys`, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return dict(groups)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal | NumberText) and not isinstance(value, bool)


def _json_value(value: object) -> object:
    """Convert a value, and everything in it, to types that JSON can hold."""
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            return str(value)
        is_whole = isinstance(value, Decimal) and value == value.to_integral_value()
        return int(value) if is_whole else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    return value if value is None or isinstance(value, bool | int | str) else str(value)


def _text(value: object) -> str:
    plain = _json_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _csv_cell(value: object) -> str:
    if isinstance(value, str) and _FORMULA_START.match(value):
        return f"'{value}"  # A spreadsheet would run the text as a formula.
    return "" if value is None else _text(value)


def _table_cell(value: object, decimals: int) -> str:
    if isinstance(number := _json_value(value), float):
        return f"{number:.{decimals}f}" if number == 0 or abs(number) >= 0.1 else f"{number:.3g}"
    return "-" if value is None else printable(_text(value))


def _unique_names(columns: Sequence[str]) -> list[str]:
    """Add `_2`, `_3`... to repeated column names, since a JSON object would keep only one."""
    names: list[str] = []
    for column in columns:
        name, count = column, 1
        while name in names:
            count += 1
            name = f"{column}_{count}"
        names.append(name)
    return names
