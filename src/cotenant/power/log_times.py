"""When each row of a power log was read, and how precisely the log says so."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cotenant.analysis import units
from cotenant.analysis.unit_columns import heading_and_unit
from cotenant.power.features import Floats

_TIME = re.compile(
    r"(.*_)?(timestamp|datetime)(_.*)?|(unix_|sample_|date_)?time|ts|epoch|elapsed|date"
)
_CLOCK = re.compile(
    r"(.*?)[ T]?(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)? ?([AP]M)?(Z|[-+]\d\d:?\d\d| UTC)?"
)
_NUMBER = re.compile(r"(\d{1,19})(?:[.,](\d{1,20}))?")
_LEAST_EPOCH_S = 1e9
_DAY_S = 86400


class LogTimes(NamedTuple):
    heading: str
    # NaN where a cell cannot be read.
    seconds: Floats
    # The smallest step that the cells can show.
    resolution_s: float
    # False for times that may start again with each run.
    is_absolute: bool


def is_time(heading: str) -> bool:
    return bool(_TIME.fullmatch(heading_and_unit(heading)[0]))


def read_times(cells: Mapping[str, Sequence[str]]) -> LogTimes | None:
    """Return the times of the first column that has some. `cells` are by heading."""
    dates = next((column for heading, column in cells.items() if heading.lower() == "date"), None)
    for heading in filter(is_time, cells):
        column = cells[heading]
        if _CLOCK.fullmatch(next(filter(None, column), "")[:60]):
            return _of_clock(heading, column, dates)
        times = None if heading.lower() == "date" else _of_numbers(heading, column)
        # Small numbers under `epoch` count the passes of a training run.
        if times and (times.is_absolute or heading.lower() != "epoch"):
            return times
    return None


def _of_clock(heading: str, cells: Sequence[str], dates: Sequence[str] | None) -> LogTimes:
    days: dict[str, float] = {}
    seconds, digits, is_dated = np.full(len(cells), np.nan), 0, False
    for row, cell in enumerate(cells):
        if found := _CLOCK.fullmatch(cell[:60]):
            date, hour, minute, second, fraction, half, _ = found.groups("")
            date = date or (dates[row] if dates else "")
            day = days.setdefault(date, _day(date) or len(days) * _DAY_S)
            hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
            seconds[row] = day + 3600 * hours + 60 * int(minute) + float(f"0{second}.{fraction}")
            digits, is_dated = max(digits, len(fraction)), is_dated or bool(date)
    is_in_minutes = not digits and not np.nansum(seconds % 60)
    return LogTimes(heading, seconds, 60 if is_in_minutes else 10**-digits, is_dated)


@lru_cache(maxsize=1024)
def _day(date: str) -> float | None:
    try:
        return datetime.fromisoformat(date.replace("/", "-")).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None


def _of_numbers(heading: str, cells: Sequence[str]) -> LogTimes | None:
    """Read numbers as times: in the heading's unit, one that makes them dates, or seconds."""
    found = [_NUMBER.fullmatch(units.split_unit(cell)[0]) for cell in cells]
    if not any(found):
        return None
    values = np.array([float(f"{each[1]}.{each[2] or 0}") if each else np.nan for each in found])
    digits = max(len((each[2] or "").rstrip("0")) for each in found if each)
    unit = heading_and_unit(heading)[1] or units.split_unit(cells[0])[1]
    least = float(np.nanmin(values))
    if units.quantity_of(unit) == "time":
        scale = units.convert(1.0, unit, "s")
    else:
        scale = next((each for each in (1e-9, 1e-6, 1e-3) if least * each >= _LEAST_EPOCH_S), 1)
    return LogTimes(heading, values * scale, scale * 10**-digits, least * scale >= _LEAST_EPOCH_S)
