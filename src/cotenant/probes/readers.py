"""Finds rows in a tool's output. A row gives the value of a field, or None if it has none.

Takes a reader's values and labels from the rows of one section.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from xml.etree import ElementTree

from cotenant.common.errors import InputError
from cotenant.common.yaml_input import parse_yaml
from cotenant.config.probe_templates import Label, Reader

Row = Callable[[str], object]
KEY = "$key"


class UnreadableError(Exception):
    """The output is not what the probe's reader expects."""


def json_rows(text: str, path: str) -> Iterator[Row]:
    """Each document that starts a line. Tools print notes around theirs."""
    position = 0
    while start := re.compile(r"^(\{|\[\s*[{\[])", re.MULTILINE).search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise UnreadableError(f"not JSON: {error}") from None
        yield from _rows_at(document, path)


def yaml_rows(text: str, path: str) -> Iterator[Row]:
    try:
        return _rows_at(parse_yaml(text, "YAML"), path)
    except InputError as error:
        raise UnreadableError(str(error)) from None


def table_rows(text: str, header: str) -> Iterator[Row]:
    """The lines from a header to the next empty line. The last column may hold spaces."""
    names: list[str] = []
    for line in text.split("\n"):
        if not line.strip():
            names = []
        elif re.match(header, line.strip()):
            names = line.split()
        elif names and len(cells := line.strip().split(None, len(names) - 1)) == len(names):
            yield dict(zip(names, cells, strict=True)).get


def regex_rows(text: str, pattern: str) -> Iterator[Row]:
    return (found.groupdict().get for found in re.finditer(pattern, text, re.MULTILINE))


def xml_rows(text: str, path: str) -> Iterator[Row]:
    if "<!ENTITY" in text:
        raise UnreadableError("XML that defines entities is not read")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UnreadableError(f"not XML: {error}") from None
    parents = {child: parent for parent in root.iter() for child in parent}
    return (partial(_xml_field, element, parents) for element in root.findall(path))


FINDERS = {
    "json": json_rows,
    "yaml": yaml_rows,
    "table": table_rows,
    "regex": regex_rows,
    "xml": xml_rows,
}


def _rows_at(document: object, path: str) -> Iterator[Row]:
    return (partial(_field, key, node) for key, node in _walk(document, path))


def _field(key: str, node: object, path: str) -> object:
    return key if path == KEY else next((found for _, found in _walk(node, path)), None)


def _walk(document: object, path: str) -> list[tuple[str, object]]:
    """Keys and indexes are parted by slashes, since keys such as 99.000000 hold dots."""
    found = [("", document)]
    for part in filter(None, path.split("/")):
        found = [pair for _, node in found for pair in _children(node) if part in ("*", pair[0])]
    return found


def _children(node: Any) -> Iterator[tuple[str, object]]:
    if isinstance(node, dict):
        yield from ((str(key), child) for key, child in node.items())
    elif isinstance(node, list):
        yield from ((str(index), child) for index, child in enumerate(node))


def _xml_field(
    element: ElementTree.Element,
    parents: dict[ElementTree.Element, ElementTree.Element],
    field: str,
) -> str | None:
    """`@a` is an attribute, `^a` that of the nearest element upwards that has one, `path` the
    text of an element below, and `path/@a` its attribute."""
    if field.startswith("^"):
        while field[1:] not in element.attrib and element in parents:
            element = parents[element]
        return element.get(field[1:])
    parts = re.fullmatch(r"(?:(.*)/)?@([\w:.-]+)", field)
    try:
        found = element.find((parts[1] if parts else field) or ".")
    except (SyntaxError, KeyError, TypeError) as error:
        raise UnreadableError(f"the field {field!r} is no XML path: {error}") from None
    if found is None:
        return None
    return found.get(parts[2]) if parts else found.text


MAX_VALUES_A_SECTION = 10_000
MAX_LABEL = 200

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Controls steer terminals, and Postgres takes neither NUL nor half a surrogate pair.
_UNSTORABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Found(NamedTuple):
    name: str
    value: float
    unit: str
    labels: dict[str, str]


def read_values(reader: Reader, text: str) -> list[Found]:
    rows = itertools.islice(FINDERS[reader.kind](text, reader.rows), reader.skip, None)
    values = (value for row in rows if _is_wanted(reader, row) for value in _values(reader, row))
    found = list(itertools.islice(values, MAX_VALUES_A_SECTION + 1))
    if len(found) > MAX_VALUES_A_SECTION:
        raise UnreadableError(f"past the limit of {MAX_VALUES_A_SECTION} values in a section")
    if not found and not reader.optional:
        raise UnreadableError(f"no {' or '.join(reader.values)} was found in it")
    return _added_up(found) if reader.sum else found


def storable(text: object, limit: int = MAX_LABEL) -> str:
    return _UNSTORABLE.sub(" ", str(text)[:limit]).strip()


def _is_wanted(reader: Reader, row: Row) -> bool:
    return all(
        (cell := row(field)) is not None and re.fullmatch(pattern, str(cell))
        for field, pattern in reader.where.items()
    )


def _values(reader: Reader, row: Row) -> Iterator[Found]:
    """A field that is absent, or holds no finite number, gives no value."""
    labels = {name: text for name, label in reader.labels.items() if (text := _label(label, row))}
    for name, value in reader.values.items():
        cell = str(row(value.field)).strip() if value.field else "1"
        if len(cell) > MAX_LABEL or not _NUMBER.fullmatch(cell):
            continue
        number = float(cell) * value.times / value.per
        own_name = row(value.name_field) if value.name_field else None
        unit = row(value.unit_field) if value.unit_field else None
        if math.isfinite(number):
            yield Found(storable(own_name or name), number, storable(unit or value.unit), labels)


def _label(label: Label, row: Row) -> str | None:
    if (cell := row(label.field)) is None:
        return None
    return storable(_bits(str(cell)) if label.bits else cell)


def _bits(mask: str) -> str:
    """A long mask comes in 32-bit words, parted by commas; an empty word is zero."""
    words = [word.removeprefix("0x") for word in mask[:MAX_LABEL].split(",")]
    if not all(re.fullmatch(r"[0-9a-fA-F]*", word) for word in words):
        raise UnreadableError(f"{mask!r:.80} is no hexadecimal mask")
    number = int("".join(word.zfill(8) for word in words), 16)
    return ",".join(str(bit) for bit in range(number.bit_length()) if number >> bit & 1)


def _added_up(found: list[Found]) -> list[Found]:
    totals: dict[object, Found] = {}
    for each in found:
        key = (each.name, each.unit, *each.labels.items())
        earlier = totals[key].value if key in totals else 0
        totals[key] = each._replace(value=earlier + each.value)
    return [each for each in totals.values() if math.isfinite(each.value)]
