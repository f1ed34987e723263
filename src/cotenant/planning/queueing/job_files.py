"""Reads a user's jobs: a table, an export of Slurm's sacct, or a trace of Helios or Philly.

Times are converted to hours, and no unit is guessed. The Philly trace is Microsoft's
`cluster_job_log`, a JSON list of jobs.
"""

import re
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.input_files import decode_text, peek_text
from cotenant.common.tables.sheets import bare_name
from cotenant.common.tables.table import InputFile, Table
from cotenant.planning.behaviour import WHOLE
from cotenant.planning.queueing.jobs import (
    NEVER_RAN,
    NOT_COMPLETED,
    Flags,
    Floats,
    JobFile,
    Jobs,
    has_completed,
    hourly_price,
    notes_on_jobs,
)
from cotenant.planning.queueing.options import MAX_JOBS
from cotenant.planning.queueing.sacct import EXPORT_COMMAND, find_header, read_sacct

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
_TIME_COLUMNS = {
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

_UNTIMED = "lack a start, or an end that is not before it"

_MAX_COUNT = 1e6
_COST_TOLERANCE = 0.05
_HEAD_BYTES = 2**16
_COLUMNS = {
    **_TIME_COLUMNS,
    "job_id": [],
    "state": [],
    "status": [],
    "gpus": ["gpu_num", "num_gpus", "num_gpu", "gpu_count", "ngpus", "gpus_requested", "req_gpus"],
    "gpu": [],
    "cpus": ["cpu_num", "num_cpus", "num_cpu", "cpu_count", "ncpus"],
    "cpu": [],
    "nodes": ["node_num", "num_nodes", "node_count", "nnodes"],
    "cost": ["cloud_cost"],
}
_HELIOS_COLUMNS = {"vc", "gpunum", "cpunum", "nodenum", "state", "submittime", "duration"}


def read_jobs(file: InputFile, completed_only: bool = False, as_helios: bool = False) -> JobFile:
    """Read the jobs of a CSV table, a sacct export or a Philly trace, detecting the format.

    Every job that ran is kept unless `completed_only`, since a failed one held its GPUs too. With
    `as_helios`, a table is taken as the Helios trace even if it lacks some of that trace's columns.
    """
    start = peek_text(file.content[:_HEAD_BYTES])
    if re.match(r'\s*(\[\s*[{\]]|\{\s*")', start):
        if re.match(r'\s*\{\s*"(jobs|meta)"', start):
            raise InputError(
                f"{file.name}: sacct's JSON is not read. Export with: {EXPORT_COMMAND}"
            )
        return _read_philly(decode_text(file.content, file.name), file.name, completed_only)
    if find_header(start) and (header := find_header(text := decode_text(file.content, file.name))):
        return read_sacct(text, header, file.name, completed_only)
    if re.match(r"\s*\d.*\bcpu=\d+,", start):
        raise InputError(
            f"{file.name}: this export of sacct has no header. Make one with: {EXPORT_COMMAND}"
        )
    table = _without_steps(Table(file, _COLUMNS, (), MAX_JOBS))
    headings = set(map(bare_name, table.headings))
    is_helios = headings >= ({"state", "submittime", "duration"} if as_helios else _HELIOS_COLUMNS)
    return _read_table(table, "helios" if is_helios else "jobs", completed_only)


def _without_steps(table: Table) -> Table:
    """Drop the job steps in a table made from sacct's output, as they repeat their job's GPUs."""
    ids = table.texts("job_id") if "job_id" in table else []
    if not any(each.endswith((".batch", ".extern")) for each in ids):
        return table
    jobs = set(ids)
    return table.only(
        np.array(["." not in each or each.partition(".")[0] not in jobs for each in ids])
    )


def _read_table(whole: Table, form: str, completed_only: bool) -> JobFile:
    """Return the jobs of a CSV table, with notes on the rows and columns that are not used."""
    state = "state" if "state" in whole else "status"
    left_out = {NOT_COMPLETED: 0}
    if completed_only:
        if state not in whole:
            raise whole.lacks("state, which job_states completed needs")
        is_completed = np.array(list(map(has_completed, whole.texts(state))))
        whole, left_out[NOT_COMPLETED] = whole.only(is_completed), int((~is_completed).sum())
        if not len(whole):
            raise InputError(f"{whole.source}: no job's state is COMPLETED or TIMEOUT")
    runtime, is_running = _runtimes(whole, whole.texts(state), "s" if form == "helios" else "")
    has_run = ~np.isnan(runtime)
    table = whole if has_run.all() else whole.only(has_run)
    left_out[NEVER_RAN] = len(whole) - len(table)
    notes = notes_on_jobs(table.source, len(table), left_out, int(is_running.sum()))
    absent = [name for name in ("cpus", "nodes", "cost") if _count_column(table, name) not in table]
    if absent and table.ignored and form != "helios":
        notes.append(
            f"{table.source} has no column {', '.join(absent)}, so the default is taken. "
            f"Ignored: {', '.join(table.ignored):.200}."
        )
    # Schedulers' traces record no node for some jobs.
    jobs = _jobs(table, _arrivals(table), runtime[has_run], least_nodes=int(state not in table))
    costs = _costs(table, jobs)
    if not np.isclose(costs.sum(), jobs.cost.sum(), rtol=_COST_TOLERANCE):
        notes.append(
            f"{table.source}: its costs add up to {costs.sum():.6g}, but its jobs to "
            f"{jobs.cost.sum():.6g} GPU-hours. They are used as GPU-hours, by linear_cost too; "
            "if they are money, remove the column."
        )
    return _job_file(form, table, replace(jobs, cost=costs), notes)


def _costs(table: Table, jobs: Jobs) -> Floats:
    """Return each job's cost in GPU-hours, from the table or else computed.

    A column of money is refused: policies and budgets take a cost as GPU-hours, so money would
    change the waits.
    """
    given = table.numbers("cost", default=np.nan)
    costs = np.where(np.isnan(given), jobs.cost, given)
    if re.search("[$€£¥]", table.heading("cost")):
        raise InputError(
            f"{table.source}: the column {table.heading('cost')!r:.80} is money, but a cost is in "
            "GPU-hours. Remove it, and it is computed"
        )
    return costs


def _job_file(form: str, table: Table, jobs: Jobs, notes: list[str]) -> JobFile:
    """Return the jobs as a `JobFile` that keeps no reference to the large table."""
    source = table.source
    headings = {
        name: table.heading(_count_column(table, name)) for name in ("gpus", "cpus", "nodes")
    }

    def where(line: int, name: str) -> str:
        return f"{source}, line {line}, column {headings[name]}"

    return JobFile(form, jobs.by_arrival(), where, notes)


def _jobs(table: Table, arrival: Floats, runtime: Floats, least_nodes: int) -> Jobs:
    """Return the table's jobs, and refuse GPU counts that no cluster could grant."""
    column = _count_column(table, "gpus")
    if column not in table:
        raise table.lacks("gpus")
    gpus = table.numbers(column, most=_MAX_COUNT)
    cpus = table.numbers(_count_column(table, "cpus"), most=_MAX_COUNT, default=0)
    nodes = table.numbers("nodes", least=least_nodes, most=_MAX_COUNT, whole=True, default=1)
    is_fraction = gpus % 1 > 0
    for wrong, name, why in (
        (
            is_fraction & (gpus > 1),
            column,
            "only one GPU can be divided; above 1, give a whole number",
        ),
        (is_fraction & (gpus < 1 / WHOLE), column, f"the least fraction of a GPU is {1 / WHOLE}"),
        (is_fraction & (nodes > 1), "nodes", "a fraction of one GPU cannot span nodes"),
    ):
        if wrong.any():
            raise table.refusal(int(wrong.argmax()), name, why)
    cost = hourly_price(gpus, cpus) * runtime
    return Jobs(arrival, runtime, gpus, cpus, nodes.clip(1).astype(np.int64), cost, table.lines)


def _count_column(table: Table, name: str) -> str:
    """Return the table's column for `name`, such as `gpus`, or its singular if only that exists.

    The plural comes first because, beside `gpus`, a column `gpu` more likely names the model.
    """
    singular = name.removesuffix("s")
    return singular if name not in table and singular in table else name


class _Runtimes(NamedTuple):
    """Holds each job's runtime in hours, and whether it was unfinished when the file was made."""

    # NaN for a job that never ran.
    hours: Floats
    is_running: Flags


def _arrivals(table: Table) -> Floats:
    """Return each job's arrival in hours. Dates are counted from the earliest one."""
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


def _runtimes(table: Table, states: list[str], known_unit: str) -> _Runtimes:
    """Return each job's runtime in hours, from its column or else from its start and end.

    `known_unit` is the unit of a recognised trace's durations, used if the table shows no other.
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
        return _Runtimes(hours, is_blank)
    words = np.array([state.upper().partition(" ")[0] for state in states])
    is_waiting = np.isin(words, _WAITING_STATES)
    # Schedulers write a runtime of 0 for a job that has not started.
    unstarted = is_zero & is_waiting
    hours = np.where(unstarted, np.nan, hours)
    if not is_blank.any():
        return _Runtimes(hours, is_blank)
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
    return _Runtimes(hours, is_running)


def _column(table: Table, time: str) -> str | None:
    """Return the name of the column for `time`, which is `arrival` or `runtime`, or None.

    A column whose heading has a unit is preferred. Raises InputError if there are two of those.
    """
    names = [name for unit in _PER_HOUR if (name := f"{time}_{unit}") in table]
    if names[1:]:
        both = f"{table.heading(names[0])!r} and {table.heading(names[1])!r}"
        raise InputError(f"{table.source}: the columns {both} both give the {time}; keep one")
    return next((name for name in (*names, *_WITHOUT_UNIT[time]) if name in table), None)


def _hours(
    table: Table, name: str, heading_unit: str | None = None, default: float | None = None
) -> Floats:
    """Return a column of times, converted to hours from the unit that ends its `name`.

    For a name without a unit, `heading_unit` gives it, or is empty if each cell has its own.
    """
    unit = name.partition("_")[2] if heading_unit is None else heading_unit or "h"
    units = None if heading_unit is None else (unit, heading_unit)
    per_hour = _PER_HOUR.get(unit, 3_600_000)
    return table.numbers(name, most=_MAX_HOURS * per_hour, default=default, units=units) / per_hour


def _unit_of_runtime(table: Table, name: str, known_unit: str) -> str:
    """Infer the runtime column's unit from start and end times, or else use `known_unit`.

    Return an empty string if the cells carry their own units. Raises InputError if no unit is
    found.
    """
    if not _is_plain(table, name):
        return ""
    if unit := _unit_by_start_and_end(table, name) or known_unit:
        return unit
    raise _without_unit(table, "runtime")


def _unit_by_start_and_end(table: Table, name: str) -> str:
    """Infer the unit of a column of durations by comparing it with end minus start times.

    Return the unit in which most rows agree within a factor of 2, or an empty string if there is
    none.
    """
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
    """Tell whether a column holds bare numbers: its first value is one, and none has a unit."""
    first = next(filter(None, table.texts(name)), "")
    return bool(_PLAIN_NUMBER.fullmatch(first)) and not table.has_units(name)


def _lacks(table: Table, time: str) -> InputError:
    return table.lacks(f"{time}_h, {time}_min or {time}_s, whose name gives the unit")


def _without_unit(table: Table, time: str) -> InputError:
    """Return the error for times without a unit, naming all such columns to fix at once."""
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


class _PhillyServer(msgspec.Struct):
    gpus: list[msgspec.Raw]


class _PhillyAttempt(msgspec.Struct):
    detail: list[_PhillyServer]
    start_time: str | None = None
    end_time: str | None = None


class _PhillyJob(msgspec.Struct):
    status: str
    attempts: list[_PhillyAttempt]
    submitted_time: str | None


def _read_philly(text: str, source: str, completed_only: bool) -> JobFile:
    """Return the jobs of a Philly trace that ran or, if `completed_only`, those that passed."""

    def where(entry: int, key: str) -> str:
        return f"{source}, entry {entry}, key {'attempts' if key == 'gpus' else key}"

    try:
        entries = msgspec.json.decode(text, type=list[_PhillyJob])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{source} is not a Philly cluster_job_log: {error}") from None
    if len(entries) > MAX_JOBS:
        raise InputError(f"{source}: past the limit of {MAX_JOBS} jobs")
    rows, left_out = [], Counter[str]()
    for entry, job in enumerate(entries, 1):
        try:
            if not _has_passed(job) and completed_only:
                left_out[NOT_COMPLETED] += 1
            elif row := _philly_row(
                job, job.attempts if completed_only else _timed_attempts(job.attempts)
            ):
                rows.append((*row, entry))
            else:
                left_out[_UNTIMED if job.attempts else NEVER_RAN] += 1
        except ValueError as error:
            raise InputError(where(entry, str(error))) from None
    notes = notes_on_jobs(source, len(rows), left_out)
    submitted, seconds, gpus, lines = np.array(rows, np.float64).T.copy()
    arrival = (submitted - submitted.min()) / 3600
    jobs = Jobs.of_gpus(arrival, seconds / 3600, gpus, lines.astype(np.int64))
    return JobFile("philly", jobs.by_arrival(), where, notes)


def _has_passed(job: _PhillyJob) -> bool:
    if (status := job.status.strip().lower()) not in ("pass", "killed", "failed"):
        raise ValueError(f"status: {job.status!r:.40} is none of Pass, Killed and Failed")
    return status == "pass"


def _timed_attempts(attempts: list[_PhillyAttempt]) -> list[_PhillyAttempt]:
    """Return a job's attempts, from the first with a start time to the last with an end time."""
    starts = [at for at, each in enumerate(attempts) if _seconds(each.start_time, "start_time")]
    ends = [at for at, each in enumerate(attempts) if _seconds(each.end_time, "end_time")]
    return attempts[starts[0] : ends[-1] + 1] if starts and ends else []


def _philly_row(job: _PhillyJob, attempts: list[_PhillyAttempt]) -> tuple[float, float, int] | None:
    """Return a job's submission time, runtime in seconds and GPUs, or None if it lacks a time.

    A job runs from its first attempt's start to its last attempt's end.
    """
    if not attempts:
        return None
    submitted = _seconds(job.submitted_time, "submitted_time")
    start = _seconds(attempts[0].start_time, "start_time")
    end = _seconds(attempts[-1].end_time, "end_time")
    if submitted is None or start is None or end is None or end < start:
        return None
    return submitted, end - start, sum(len(server.gpus) for server in attempts[-1].detail)


def _seconds(text: str | None, key: str) -> float | None:
    """Return a time as seconds since 1970, or None if it is missing. Raises ValueError."""
    if text is None or text.strip() in ("", "None"):
        return None
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{key}: {text!r:.40} is not a time like 2017-10-07 01:12:09") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
