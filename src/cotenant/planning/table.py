"""A user's table, column by column. Each refusal names the file, the line and the column."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.analysis.sheets import unit_in_cell
from cotenant.analysis.unit_columns import has_units
from cotenant.analysis.units import split_heading
from cotenant.errors import InputError
from cotenant.planning.table_columns import are_blank, read_columns
from cotenant.planning.table_numbers import ColumnNumbers, cells_unlike_numbers
from cotenant.spec.yaml_input import decode_text, read_limited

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
