"""The arrivals and runtimes in a table of jobs, in hours. No unit is guessed."""

import re
from typing import NamedTuple

import numpy as np

from cotenant.errors import InputError
from cotenant.planning.burst.jobs import Flags, Floats
from cotenant.planning.table import Table

_MAX_HOURS = 1e8
_PER_HOUR = {"h": 1, "min": 60, "s": 3600}
_UNIT_NAMES = {
    "h": ("h", "hr", "hrs", "hours"),
    "min": ("min", "mins", "minutes"),
    "s": ("s", "sec", "secs", "seconds"),
}
_TIME_NAMES = {
    "arrival": ("arrival", "arrival_time", "submit", "submit_time", "submitted"),
    "runtime": ("runtime", "duration", "elapsed"),
}
_WITHOUT_UNIT = {"arrival": ("arrival", "submit_time"), "runtime": _TIME_NAMES["runtime"]}
TIME_COLUMNS = {
    **{
        f"{time}_{unit}": [f"{name}_{suffix}" for name in names for suffix in _UNIT_NAMES[unit]]
        for time, names in _TIME_NAMES.items()
        for unit in _PER_HOUR
    },
    "arrival": ["arrival_time"],
    "submit_time": ["submitted", "submitted_time", "submitted_at", "submit"],
    **{name: [] for name in _WITHOUT_UNIT["runtime"]},
    "start_time": ["start", "started", "started_at"],
    "end_time": ["end", "ended", "ended_at", "finish_time", "finished_at"],
}
_PLAIN_NUMBER = re.compile(r"[-+]?[\d\s.,'\u2019]*([eE][-+]?\d+)?")
_WAITING_STATES = ("PENDING", "QUEUED", "CANCELLED", "CANCELED")
_HOUR = np.timedelta64(1, "h")


class Runtimes(NamedTuple):
    # NaN for a job that never ran.
    hours: Floats
    is_running: Flags


def arrivals(table: Table) -> Floats:
    name = _column(table, "arrival")
    if name is None:
        raise _lacks(table, "arrival")
    if name not in _WITHOUT_UNIT["arrival"]:
        return _hours(table, name)
    if _is_plain(table, name):
        raise _without_unit(table, "arrival")
    if table.has_units(name):
        return _hours(table, name, "")
    times = table.times(name)
    return np.asarray((times - times.min()) / _HOUR)


def runtimes(table: Table, states: list[str], known_unit: str) -> Runtimes:
    """Return the runtimes, from their column or else from each job's start and end.

    `known_unit` is that of a known trace's durations. It applies if the table shows no other.
    """
    name = _column(table, "runtime")
    if name is None and not ("start_time" in table and "end_time" in table):
        raise _lacks(table, "runtime")
    hours = np.full(len(table), np.nan)
    if name:
        unit = _unit_of_runtime(table, name, known_unit) if name in _TIME_NAMES["runtime"] else None
        hours = _hours(table, name, unit, default=np.nan)
    is_blank, is_zero = np.isnan(hours), hours == 0
    if not (is_blank | is_zero).any():
        return Runtimes(hours, is_blank)
    words = np.array([state.upper().partition(" ")[0] for state in states])
    is_waiting = np.isin(words, _WAITING_STATES)
    # Schedulers write a runtime of 0 for a job that has not started.
    unstarted = is_zero & is_waiting
    hours = np.where(unstarted, np.nan, hours)
    if not is_blank.any():
        return Runtimes(hours, is_blank)
    start, end = (table.times(each, optional=True) for each in ("start_time", "end_time"))
    never_ran = np.isnat(start) if "start_time" in table else is_waiting
    never_ran = unstarted | (never_ran & is_blank & (words != "COMPLETED"))
    is_running = is_blank & ~np.isnat(start) & np.isnat(end) & (words == "RUNNING")
    if is_running.any():
        end = np.where(is_running, np.nanmax(np.concatenate([start, end])), end)
    hours = np.where(is_blank, (end - start) / _HOUR, hours)
    for row in np.flatnonzero(~(hours >= 0) & ~never_ran)[:1].tolist():
        if name:
            raise table.refusal(row, name, "'': a number is needed")
        raise table.refusal(row, "end_time", "the job needs a start, and an end not before it")
    return Runtimes(hours, is_running)


def _column(table: Table, time: str) -> str | None:
    """Return the column that gives this time. One whose heading has a unit is preferred."""
    names = [name for unit in _PER_HOUR if (name := f"{time}_{unit}") in table]
    if names[1:]:
        both = f"{table.heading(names[0])!r} and {table.heading(names[1])!r}"
        raise InputError(f"{table.source}: the columns {both} both give the {time}; keep one")
    return next((name for name in (*names, *_WITHOUT_UNIT[time]) if name in table), None)


def _hours(
    table: Table, name: str, heading_unit: str | None = None, default: float | None = None
) -> Floats:
    unit = name.partition("_")[2] if heading_unit is None else heading_unit or "h"
    units = None if heading_unit is None else (unit, heading_unit)
    per_hour = _PER_HOUR.get(unit, 3_600_000)
    return table.numbers(name, most=_MAX_HOURS * per_hour, default=default, units=units) / per_hour


def _unit_of_runtime(table: Table, name: str, known_unit: str) -> str:
    """Return the unit of a column whose heading has none. It is empty if the cells have theirs."""
    if not _is_plain(table, name):
        return ""
    if unit := _unit_by_start_and_end(table, name) or known_unit:
        return unit
    raise _without_unit(table, "runtime")


def _unit_by_start_and_end(table: Table, name: str) -> str:
    """Return the unit in which most durations are within a factor of 2 of end less start."""
    try:
        start, end = (table.times(each, optional=True) for each in ("start_time", "end_time"))
    except InputError:
        return ""
    hours = (end - start) / _HOUR
    stated = table.numbers(name, default=np.nan, units=("s", "s"))
    ratios = stated[hours > 0] / hours[hours > 0]
    for unit, per_hour in (_PER_HOUR | {"ms": 3_600_000}).items():
        if 2 * ((per_hour / 2 <= ratios) & (ratios <= per_hour * 2)).sum() > len(ratios):
            return unit
    return ""


def _is_plain(table: Table, name: str) -> bool:
    """Return whether the column starts with a number, and none of its cells has a unit."""
    first = next(filter(None, table.texts(name)), "")
    return bool(_PLAIN_NUMBER.fullmatch(first)) and not table.has_units(name)


def _lacks(table: Table, time: str) -> InputError:
    return table.lacks(f"{time}_h, {time}_min or {time}_s, whose name gives the unit")


def _without_unit(table: Table, time: str) -> InputError:
    """Return one refusal for both times, so that one edit mends the table."""
    names = [_column(table, each) for each in _WITHOUT_UNIT if time in (each, "runtime")]
    headings = [
        table.heading(name)
        for name in names
        if name and name in sum(_WITHOUT_UNIT.values(), ()) and _is_plain(table, name)
    ]
    renamed = " and ".join(f"{heading} to {heading}_s" for heading in headings)
    return InputError(
        f"{table.source}: the numbers in {' and '.join(headings)} have no unit. If they are "
        f"seconds, rename {renamed}; end the name in _min for minutes, or in _h for hours"
    )
