"""A row of a table under our own names, with every value checked."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cotenant.analysis.sheets import Line, Numbers, Sheet, column_key, is_blank
from cotenant.analysis.unit_columns import heading_and_unit
from cotenant.errors import InputError
from cotenant.exchange.columns import AMOUNTS, Amount, is_known
from cotenant.spec.validation import match_name

_MAX_TEXT_LENGTH = 200
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)


@dataclass(frozen=True)
class Cells:
    source: str
    line: Line
    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def error(self, problem: str) -> InputError:
        line = f", line {self.line.number}" if self.line.number else ""
        return InputError(f"{self.source}{line}: {problem}")

    def choice(self, name: str, valid: Collection[str]) -> str | None:
        try:
            return match_name(name, column_key(self.get(name)), valid) if self.get(name) else None
        except InputError as error:
            raise self.error(str(error)) from None


def read_cells(sheet: Sheet, names: Mapping[str, str], given: Mapping[str, Any]) -> Iterator[Cells]:
    """`given` holds for every row that says nothing else."""
    numeric = [column for name, column in names.items() if name in AMOUNTS]
    numbers = Numbers(
        (line.cells[column] for line in sheet.lines for column in numeric), sheet.separator
    )
    heading_units = {each: heading_and_unit(each)[1] for each in numeric if not is_known(each)}
    for line in sheet.lines:
        values = dict(given)
        for name, column in names.items():
            if is_blank(cell := line.cells[column]):
                continue
            try:
                values[name] = read_value(name, cell, numbers, heading_units.get(column))
            except ValueError as error:
                where = f"{sheet.source}, line {line.number}"
                raise InputError(f"{where}: {column} cannot be {cell!r:.80}: {error}") from None
        yield Cells(sheet.source, line, values)


def read_value(name: str, cell: str, numbers: Numbers, heading_unit: str | None = None) -> Any:
    """Raises ValueError, with the cause."""
    if amount := AMOUNTS.get(name):
        return _within(numbers.read(cell, amount.unit, heading_unit), amount)
    if name in ("verified", "slo_met", "rankable", "streaming"):
        if cell.lower() not in _TRUTHS:
            raise ValueError("it must be true or false")
        return _TRUTHS[cell.lower()]
    if name in ("flags", "flag_reasons", "audit_flags", "barred"):
        return _flags(cell)
    if len(cell) > _MAX_TEXT_LENGTH:
        raise ValueError(f"it is longer than {_MAX_TEXT_LENGTH} characters")
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", cell).split())


def _within(value: float, amount: Amount) -> float:
    if not amount.least <= value <= amount.most:
        raise ValueError(f"it must be from {amount.least:g} to {amount.most:g}")
    if amount.whole and not value.is_integer():
        raise ValueError("it must be a whole number")
    return int(value) if amount.whole else value


def _flags(cell: str) -> dict[str, str]:
    """An object of reasons, or names in any kind of list."""
    if re.match(r'\{\s*"[^"]*"\s*:', cell):
        if "\\u0000" in cell:
            raise ValueError("it holds a NUL character")
        return {flag: str(reason) for flag, reason in json.loads(cell).items()}
    return dict.fromkeys(re.findall(r"\w+", cell), "so the imported table says")
