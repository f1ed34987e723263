"""Splits what Slurm's `sacct` prints into rows: with -P or -p and any delimiter, or in columns."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from cotenant.errors import InputError

ID_FIELDS = ("jobid", "jobidraw")
RESOURCE_FIELDS = ("alloctres", "reqtres", "allocgres")
_OTHER_FIELDS = {
    *("jobname", "partition", "state", "submit", "start", "end", "elapsed", "elapsedraw"),
    *("ncpus", "alloccpus", "nnodes", "exitcode", "reqgres"),
}
_HEADER_WITHIN_LINES = 30
_PARTED = re.compile(
    r"\b(job|alloc|req|elapsed)[ _](id|name|[tg]res|cpus|nodes|raw)\b", re.IGNORECASE
)
_PARTED_TRES = re.compile(r"(alloc|req)[ _][tg]res", re.IGNORECASE)
_TIME = re.compile(r"Unknown|None|\d[-\d/T: ]*")
_RESOURCES = re.compile(r"([^\s,=:]+[=:][^\s,]+,?)*")
# What the cells of these fields look like, which shows where a row with too many belongs.
_FORMS = {
    **dict.fromkeys(("submit", "start", "end", "elapsed", "elapsedraw"), _TIME),
    **dict.fromkeys(RESOURCE_FIELDS, _RESOURCES),
    **dict.fromkeys(ID_FIELDS, re.compile(r"\d\S*")),
    **dict.fromkeys(("ncpus", "alloccpus", "nnodes"), re.compile(r"\d+")),
    "state": re.compile(r"[A-Z_]+( by \d+)?"),
}


class Header(NamedTuple):
    number: int
    line: str
    headings: list[str]
    # The headings in lower case.
    fields: list[str]
    # Empty for columns of fixed width.
    delimiter: str


class Row(NamedTuple):
    number: int
    cells: dict[str, str]


def find_header(text: str) -> Header | None:
    """Return the header, if the text is sacct's. A table that counts GPUs by itself is not."""
    for number, line in enumerate(islice(_lines(text), _HEADER_WITHIN_LINES), 1):
        # A script may have respelled AllocTRES as alloc_tres.
        named = _PARTED.sub(r"\1\2", line[:10_000]) if _PARTED_TRES.search(line) else line[:10_000]
        headings = re.findall(r"\w+", named)
        fields = [each.lower() for each in headings]
        has_resources = not set(fields).isdisjoint(RESOURCE_FIELDS)
        has_id = not set(fields).isdisjoint(ID_FIELDS)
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


def read_rows(text: str, header: Header, source: str) -> Iterator[Row]:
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
            yield Row(number, dict(zip(header.fields, map(str.strip, cells), strict=True)))


def _lines(text: str) -> Iterator[str]:
    return (found[1] for found in re.finditer(r"([^\r\n]*)(?:\r*\n|\r|$)", text))


def _is_row(line: str, header: Header) -> bool:
    """Return False for a blank line, a comment, a warning, or the header of a further export."""
    text = line.strip("\ufeff\x1a \t")
    is_remark = text.startswith(("sacct:", "# ", "```"))
    return bool(text.strip(header.delimiter)) and not is_remark and text != header.line.strip()


def _in_columns(line: str, widths: list[int]) -> list[str]:
    """Return the cells. Widths count bytes, and a long number or duration pushes the rest along."""
    content, cells, start = line.encode(errors="replace"), [], 0
    for width in widths:
        end = content.find(b" ", start + width)
        end = max(len(content), start) if end < 0 else end
        cells.append(content[start:end].decode(errors="replace"))
        start = end + 1
    return cells


def _delimited(line: str, header: Header) -> list[str]:
    """Return the cells. sacct quotes nothing, so a cell may hold the delimiter."""
    delimiter, count = header.delimiter or " ", len(header.fields)
    if header.line.rstrip(" ").endswith(delimiter):
        line = line.rstrip(" ").removesuffix(delimiter)
    cells = line.split(delimiter)
    if '"' in line and len(delimiter) == 1 and len(line) < csv.field_size_limit():
        # A spreadsheet has saved it again.
        quoted = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = quoted if len(quoted) == count else cells
    if len(cells) > count and delimiter == ",":
        cells = _with_lists_joined(cells)
    extra = len(cells) - count
    for at in (at for at, field in enumerate(header.fields) if extra > 0 and field not in _FORMS):
        joined = [*cells[:at], delimiter.join(cells[at : at + extra + 1]), *cells[at + extra + 1 :]]
        pairs = zip(header.fields, joined, strict=True)
        if all(_FORMS[field].fullmatch(cell) for field, cell in pairs if field in _FORMS):
            return joined
    return cells


def _with_lists_joined(pieces: list[str]) -> list[str]:
    """Join `cpu=8,mem=60G` and `node[1,3]` again. A name that repeats starts the next list."""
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
