"""Reads the jobs in an export of Slurm's accounting, made with `sacct`.

The export may be delimited (`-P` or `-p`, with any delimiter) or in columns of fixed width. A job's
GPUs, CPUs and nodes come from a resource list such as `cpu=8,gres/gpu=2,node=1`.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import STRAY_MARKS
from cotenant.common.tables.units import duration_in_seconds
from cotenant.planning.behaviour import WHOLE
from cotenant.planning.queueing.jobs import (
    NEVER_RAN,
    NOT_COMPLETED,
    JobFile,
    Jobs,
    has_completed,
    hourly_price,
    notes_on_jobs,
)
from cotenant.planning.queueing.options import MAX_JOBS

# Old releases of Slurm print the number of the GPU's plugin in place of its name.
_GPU = re.compile(r"(?:gres[/:])?(?:gpu|7696487)(?::(.+))?")
_MIG_PROFILE = re.compile(r"(?<!\d)(\d)(?:c\.\d)?g\.\d+gb")
# The A30 and the RTX PRO 6000 have four compute slices, and other cards seven.
_OF_FOUR_SLICES = re.compile(r"a30|6000|(?<!\d)(1g\.6|2g\.12|4g\.24|2g\.48|4g\.96)gb")

_ID_FIELDS = ("jobid", "jobidraw")
_RESOURCE_FIELDS = ("alloctres", "reqtres", "allocgres")
_OTHER_FIELDS = {
    *("jobname", "partition", "state", "submit", "start", "end", "elapsed", "elapsedraw"),
    *("ncpus", "alloccpus", "nnodes", "exitcode", "reqgres"),
}
_HEADER_WITHIN_LINES = 30
_SPLIT_FIELD = re.compile(
    r"\b(job|alloc|req|elapsed)[ _](id|name|[tg]res|cpus|nodes|raw)\b", re.IGNORECASE
)
_SPLIT_TRES = re.compile(r"(alloc|req)[ _][tg]res", re.IGNORECASE)
_TIME = re.compile(r"Unknown|None|\d[-\d/T: ]*")
_RESOURCES = re.compile(r"([^\s,=:]+[=:][^\s,]+,?)*")
# What these fields' cells look like. That shows which cell of a long row holds the delimiter.
_CELL_PATTERNS = {
    **dict.fromkeys(("submit", "start", "end", "elapsed", "elapsedraw"), _TIME),
    **dict.fromkeys(_RESOURCE_FIELDS, _RESOURCES),
    **dict.fromkeys(_ID_FIELDS, re.compile(r"\d\S*")),
    **dict.fromkeys(("ncpus", "alloccpus", "nnodes"), re.compile(r"\d+")),
    "state": re.compile(r"[A-Z_]+( by \d+)?"),
}

EXPORT_COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime DATE "
    "--format JobID,Partition,State,Submit,Start,End,Elapsed,AllocTRES"
)
_NO_TIME = ("", "unknown", "none")
_RUNNING = ("RUNNING", "SUSPENDED")
_OTHER_PARTITION = "ran in a partition where no job had a GPU"
_Value = TypeVar("_Value")


class Header(NamedTuple):
    """The header line of an export, with its line number."""

    number: int
    line: str
    headings: list[str]
    # The headings in lower case.
    fields: list[str]
    # Empty for columns of fixed width.
    delimiter: str


def find_header(text: str) -> Header | None:
    """Return the header if the text is sacct's output, or else None.

    A table that has its own column of GPU counts is not taken as sacct's.
    """
    for number, line in enumerate(islice(_lines(text), _HEADER_WITHIN_LINES), 1):
        # A script may have respelled AllocTRES as alloc_tres.
        named = (
            _SPLIT_FIELD.sub(r"\1\2", line[:10_000]) if _SPLIT_TRES.search(line) else line[:10_000]
        )
        headings = re.findall(r"\w+", named)
        fields = [each.lower() for each in headings]
        has_resources = not set(fields).isdisjoint(_RESOURCE_FIELDS)
        has_id = not set(fields).isdisjoint(_ID_FIELDS)
        others = len(_OTHER_FIELDS.intersection(fields))
        is_sacct = (has_resources and (has_id or others)) or (has_id and others > 1)
        if not is_sacct or "sacct" in fields:
            continue
        between = re.split(r"\w+", named.replace('"', "").strip())[1:-1]
        delimiters = {each.strip(" ") for each in between}
        if len(delimiters) == 1 and not any(
            re.fullmatch(r"\w*gpu(s\w*|_num|_count)?", f) for f in fields
        ):
            return Header(number, line, headings, fields, delimiters.pop())
    return None


def read_sacct(text: str, header: Header, source: str, completed_only: bool) -> JobFile:
    """Read the jobs in sacct's output, with notes on those that are left out.

    Each run of a requeued job, each task of an array and each part of a heterogeneous job counts as
    one job. Job steps are skipped.
    """
    reader = _JobParser(header, source, completed_only)
    if not text.endswith(("\n", "\r")) and header.fields[-1] in _RESOURCE_FIELDS:
        _require_whole_last_line(text, source)
    found: dict[tuple[object, ...], _Job] = {}
    for row in _read_rows(text, header, source):
        if reader.is_step(row):
            continue
        job = reader.job(row)
        # Each run of a requeued job has its own times, while exports that overlap repeat a row.
        key = (row.cells.get("cluster"), row.cells[reader.id_field], job.submitted, job.started)
        if key not in found or found[key].is_running or job.seconds >= found[key].seconds:
            found[key] = job
        if len(found) > MAX_JOBS:
            raise InputError(f"{source}: past the limit of {MAX_JOBS} jobs")
    jobs, left_out = _select_jobs(list(found.values()), source, completed_only)
    notes = notes_on_jobs(source, len(jobs), left_out, sum(job.is_running for job in jobs))
    if reader.resource_fields == ["reqtres"]:
        notes.append(f"{source} has no AllocTRES, so each job holds what it asked for.")
    column = reader.heading(reader.resource_fields[0])
    return JobFile(
        "jobs",
        _as_jobs(jobs, reader.last_time).by_arrival(),
        lambda line, _: f"{source}, line {line}, column {column}",
        notes,
    )


class _Resources(NamedTuple):
    """The GPUs, CPUs and nodes that a job holds. A MIG instance is a fraction of a GPU."""

    gpus: float
    # These are 0 where the list does not give them.
    cpus: int
    nodes: int


@lru_cache(maxsize=2**16)
def _read_resources(cell: str) -> _Resources:
    """Parse a Slurm resource list, such as `cpu=8,gres/gpu=2` (TRES) or `gpu:v100:2` (GRES).

    Raises ValueError with the cause if the list cannot be used.
    """
    counts: dict[str, int] = {}
    for item in filter(None, cell.lower().split(",")):
        name, _, amount = item.strip().rpartition("=" if "=" in item else ":")
        if not name:
            raise ValueError("it is no list of resources, such as cpu=8,gres/gpu=1")
        if re.match(r"(gres/)?(shard|mps)\b", name):
            raise ValueError(
                f"sacct does not say how much of a GPU one {name} is. Remove such jobs, or give "
                "a table with their fractions in a column gpus"
            )
        if name in ("cpu", "node") or _GPU.fullmatch(name):
            if not re.fullmatch(r"[0-9]{1,6}", amount):
                raise ValueError(f"the count of {name} must be a whole number; use --noconvert")
            counts[name] = counts.get(name, 0) + int(amount)
    return _Resources(_gpus(counts), counts.get("cpu", 0), counts.get("node", 0))


def _gpus(counts: dict[str, int]) -> float:
    """Return how many GPUs a job's resource counts amount to, with MIG instances as fractions.

    `gres/gpu` is the total, which includes every `gres/gpu:TYPE`.
    """
    by_type = {found[1]: n for name, n in counts.items() if (found := _GPU.fullmatch(name))}
    total = by_type.pop(None, 0)
    untyped = max(total - sum(by_type.values()), 0)
    gpus = untyped + sum(count * _gpu_fraction(name) for name, count in by_type.items())
    # A fraction is rounded down, so that all the MIG instances of a GPU fit on it.
    return math.floor(gpus * WHOLE + 1e-6) / WHOLE if gpus < 1 else math.ceil(gpus - 1e-9)


def _gpu_fraction(gpu_type: str) -> float:
    """Return the fraction of a GPU that one device of this type is: 1, or a MIG profile's share."""
    if not (profile := _MIG_PROFILE.search(gpu_type)):
        return 1
    return int(profile[1]) / (4 if _OF_FOUR_SLICES.search(gpu_type) else 7)


class _SacctRow(NamedTuple):
    """One line of an export: its line number, and its cells by field."""

    number: int
    cells: dict[str, str]


def _read_rows(text: str, header: Header, source: str) -> Iterator[_SacctRow]:
    """Yield the rows under the header, and refuse one with the wrong number of cells."""
    widths: list[int] = []
    for number, line in islice(enumerate(_lines(text), 1), header.number, None):
        if re.fullmatch(r"-+( -+)* *", line):
            widths = [len(dashes) for dashes in line.split()]
        elif _is_row(line, header):
            cells = _in_columns(line, widths) if widths else _delimited(line, header)
            if len(cells) != len(header.fields):
                raise InputError(
                    f"{source}, line {number}: {len(cells)} cells, but the header has "
                    f"{len(header.fields)}. Is the file cut short, or does a cell hold the "
                    "delimiter? sacct's --delimiter sets another"
                )
            yield _SacctRow(number, dict(zip(header.fields, map(str.strip, cells), strict=True)))


def _lines(text: str) -> Iterator[str]:
    return (found[1] for found in re.finditer(r"([^\r\n]*)(?:\r*\n|\r|$)", text))


def _is_row(line: str, header: Header) -> bool:
    """Tell whether a line is data, and not blank, a comment, a warning or a repeated header."""
    text = line.strip(f"{STRAY_MARKS} \t")
    is_comment = text.startswith(("sacct:", "# ", "```"))
    return bool(text.strip(header.delimiter)) and not is_comment and text != header.line.strip()


def _in_columns(line: str, widths: list[int]) -> list[str]:
    """Split a line of fixed width. Widths count bytes, and a long value shifts the later cells."""
    content, cells, start = line.encode(errors="replace"), [], 0
    for width in widths:
        end = content.find(b" ", start + width)
        end = max(len(content), start) if end < 0 else end
        cells.append(content[start:end].decode(errors="replace"))
        start = end + 1
    return cells


def _delimited(line: str, header: Header) -> list[str]:
    """Split a line into cells at the delimiter, rejoining a cell that itself contains it.

    sacct quotes nothing, so that cell is found by what the other fields must look like.
    """
    delimiter, count = header.delimiter or " ", len(header.fields)
    if header.line.rstrip(" ").endswith(delimiter):
        line = line.rstrip(" ").removesuffix(delimiter)
    cells = line.split(delimiter)
    if '"' in line and len(delimiter) == 1 and len(line) < csv.field_size_limit():
        # Quotes mean that a spreadsheet has saved the export again.
        quoted = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = quoted if len(quoted) == count else cells
    if len(cells) > count and delimiter == ",":
        cells = _with_lists_joined(cells)
    extra = len(cells) - count
    for at in (
        at for at, field in enumerate(header.fields) if extra > 0 and field not in _CELL_PATTERNS
    ):
        joined = [*cells[:at], delimiter.join(cells[at : at + extra + 1]), *cells[at + extra + 1 :]]
        pairs = zip(header.fields, joined, strict=True)
        if all(
            _CELL_PATTERNS[field].fullmatch(cell)
            for field, cell in pairs
            if field in _CELL_PATTERNS
        ):
            return joined
    return cells


def _with_lists_joined(pieces: list[str]) -> list[str]:
    """Rejoin cells such as `cpu=8,mem=60G` and `node[1,3]` that were split at their commas.

    A resource name that repeats starts the next cell.
    """
    cells: list[str] = []
    names: set[str] = set()
    for piece in pieces:
        name = piece.partition("=")[0] if "=" in piece else ""
        is_open = bool(cells) and cells[-1].count("[") > cells[-1].count("]")
        if is_open or (name and names and name not in names):
            cells[-1] += f",{piece}"
            names.add(name)
        else:
            cells.append(piece)
            names = {name} - {""}
        names.discard("")
    return cells


class _Job(NamedTuple):
    """One run of a job. Times are in seconds since 1970."""

    line: int
    submitted: float
    # Infinite for a job that had not ended, until the export's last time is known.
    seconds: float
    started: float | None
    held: _Resources
    partition: str
    is_completed: bool
    is_running: bool


def _require_whole_last_line(text: str, source: str) -> None:
    """Refuse a file that ends within a list of resources, which may have lost its GPUs."""
    earlier, _, last = text.rpartition("\n")
    lists = max(last.count("cpu="), "=" in last)
    if not last.rstrip().endswith("+") and "node=" in earlier and last.count("node=") < lists:
        raise InputError(f"{source}: the file is cut short within its last line")


def _select_jobs(
    jobs: list[_Job], source: str, completed_only: bool
) -> tuple[list[_Job], Counter[str]]:
    """Return the jobs that ran in partitions with GPUs, and counts of the rest by reason.

    With `completed_only`, jobs that did not complete are left out too.
    """
    with_gpus = {job.partition for job in jobs if job.held.gpus and job.seconds}
    if not with_gpus and any(job.seconds for job in jobs):
        raise InputError(
            f"{source}: no job has a GPU. Slurm records GPUs only if AccountingStorageTRES in "
            "slurm.conf has gres/gpu"
        )
    kept, left_out = [], Counter[str]()
    for job in jobs:
        if not job.seconds:
            left_out[NEVER_RAN] += 1
        elif job.partition not in with_gpus:
            left_out[_OTHER_PARTITION] += 1
        elif completed_only and not job.is_completed:
            left_out[NOT_COMPLETED] += 1
        else:
            kept.append(job)
    return kept, left_out


def _as_jobs(jobs: list[_Job], last_time: float) -> Jobs:
    """Return the jobs in the simulator's form. One that had not ended runs until `last_time`."""
    rows = [(job.line, job.submitted, job.seconds, job.started or 0, *job.held) for job in jobs]
    lines, submitted, seconds, started, gpus, cpus, nodes = np.array(rows, np.float64).T.copy()
    runtime = np.where(np.isinf(seconds), last_time - started, seconds) / 3600
    # A fraction of one GPU cannot span nodes, as several MIG instances can.
    gpus = np.where(nodes > 1, np.ceil(gpus), gpus)
    arrival, cost = (submitted - submitted.min()) / 3600, hourly_price(gpus, cpus) * runtime
    node_counts = nodes.clip(1).astype(np.int64)
    return Jobs(arrival, runtime, gpus, cpus, node_counts, cost, lines.astype(np.int64))


class _JobParser:
    """Parses the rows of one export into jobs, and tracks the latest time that it has seen."""

    def __init__(self, header: Header, source: str, completed_only: bool) -> None:
        self._header, self._source = header, source
        self.last_time = 0.0
        fields = set(header.fields)
        has = {
            "JobID": fields.intersection(_ID_FIELDS),
            "Submit": "submit" in fields,
            "Elapsed": fields & {"elapsed", "elapsedraw"} or fields >= {"start", "end"},
            "AllocTRES": fields.intersection(_RESOURCE_FIELDS),
            "State": "state" in fields or not completed_only,
        }
        if lacking := [name for name, is_there in has.items() if not is_there]:
            raise InputError(
                f"{source}: this export of sacct has no column {', '.join(lacking)}. "
                f"Make one with: {EXPORT_COMMAND}"
            )
        self.id_field = "jobidraw" if "jobidraw" in fields else "jobid"
        allocated = [name for name in ("alloctres", "allocgres") if name in fields]
        self.resource_fields: list[str] = [*allocated] or ["reqtres"]

    def heading(self, field: str) -> str:
        return self._header.headings[self._header.fields.index(field)]

    def is_step(self, row: _SacctRow) -> bool:
        """Tell whether the row is a step of a job, such as `123.batch`."""
        return self._read(row, self.id_field, self._is_step)

    def job(self, row: _SacctRow) -> _Job:
        submitted, started, ended = (
            self._read(row, field, _time) for field in ("submit", "start", "end")
        )
        if submitted is None:
            raise self._refusal(row, "submit", "a time is needed")
        self.last_time = max(self.last_time, submitted, started or 0, ended or 0)
        if "elapsedraw" in row.cells:
            seconds = self._read(row, "elapsedraw", _count)
        elif "elapsed" in row.cells:
            seconds = self._read(row, "elapsed", _elapsed)
        elif started is None:
            seconds = 0
        elif (seconds := math.inf if ended is None else ended - started) < 0:
            raise self._refusal(row, "end", "it is before the start; export Elapsed too")
        state = row.cells.get("state", "")
        is_running = state.upper() in _RUNNING or ("end" in row.cells and ended is None)
        held = self._held(row) if seconds else _Resources(0, 0, 0)
        partition = row.cells.get("partition", "")
        facts = (held, partition, has_completed(state), is_running)
        return _Job(row.number, submitted, seconds, started, *facts)

    def _held(self, row: _SacctRow) -> _Resources:
        if not row.cells.get("alloctres", "absent"):
            raise self._refusal(row, "alloctres", "the job ran, but its resources are not recorded")
        lists = [self._read(row, field, self._resources) for field in self.resource_fields]
        gpus = next((each.gpus for each in lists if each.gpus), 0)
        cpus = lists[0].cpus or self._first_count(row, "alloccpus", "ncpus")
        return _Resources(
            gpus, cpus, lists[0].nodes or self._first_count(row, "nnodes", "allocnodes")
        )

    def _resources(self, cell: str) -> _Resources:
        """Parse a resource list. Raises ValueError, with the cause.

        A list that sacct truncated is accepted only if it shows all its GPUs and another column has
        the nodes.
        """
        if not cell.endswith("+"):
            return _read_resources(cell)
        shown, _, rest = cell[:-1].rpartition(",")
        resources = _read_resources(shown)
        is_past_gpus = rest[:1] not in ("", "g") and resources.gpus
        if not (is_past_gpus and {"nnodes", "allocnodes"}.intersection(self._header.fields)):
            raise _truncated_error()
        return resources

    def _is_step(self, job_id: str) -> bool:
        if job_id.endswith("+") and "." not in job_id and "[" not in job_id:
            raise _truncated_error()
        if not job_id[:1].isdigit():
            raise ValueError("it is not the id of a job")
        return "." in job_id

    def _first_count(self, row: _SacctRow, *fields: str) -> int:
        return next((int(self._read(row, each, _count)) for each in fields if each in row.cells), 0)

    def _read(self, row: _SacctRow, field: str, read: Callable[[str], _Value]) -> _Value:
        try:
            return read(row.cells.get(field, ""))
        except ValueError as error:
            raise self._refusal(row, field, str(error)) from None

    def _refusal(self, row: _SacctRow, field: str, why: str) -> InputError:
        place = f"{self._source}, line {row.number}, column {self.heading(field)}"
        return InputError(f"{place}: {row.cells[field]!r:.60}: {why}")


def _truncated_error() -> ValueError:
    return ValueError(f"sacct cut it to the column's width. Export with: {EXPORT_COMMAND}")


def _time(cell: str) -> float | None:
    """Parse one of sacct's times into seconds since 1970, or None if it is blank or `Unknown`."""
    if cell.lower() in _NO_TIME:
        return None
    if re.fullmatch(r"[0-9]{9,10}", cell):
        return float(cell)
    try:
        time = datetime.fromisoformat(cell.replace("/", "-") if len(cell) > 15 else "")
    except ValueError:
        raise ValueError(
            "write a time as 2026-03-02T08:00:00, as sacct does without SLURM_TIME_FORMAT"
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _elapsed(cell: str) -> float:
    """Parse a duration written as `[DD-[HH:]]MM:SS` into seconds."""
    whole = f"0:{cell}" if re.fullmatch(r"\d\d?:[\d.]+", cell) else cell
    if (seconds := duration_in_seconds(whole)) is None:
        raise ValueError("write a duration as 1-02:30:00, 02:30:00 or 30:00")
    return seconds


def _count(cell: str) -> float:
    if not re.fullmatch(r"[0-9]{1,10}", cell):
        raise ValueError("it must be a whole number")
    return float(cell)
