"""Read values and labels from a tool's output, as the readers in a probe's template describe.

The output is first cut into rows, by its format. A row is a function that returns the value of a
named field, or None if it has no such field.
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
from cotenant.common.input_files import parse_yaml
from cotenant.config.probe_templates import Label, Reader

_FieldGetter = Callable[[str], object]
_KEY = "$key"

_MAX_VALUES_PER_SECTION = 10_000
_MAX_LABEL = 200

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Control characters can steer a terminal, and Postgres takes neither NUL nor a lone surrogate.
_UNSTORABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class UnreadableError(Exception):
    """The output is not what the probe's reader expects."""


class Found(NamedTuple):
    """One value that a reader found in a tool's output."""

    name: str
    value: float
    unit: str
    labels: dict[str, str]


def read_values(reader: Reader, text: str) -> list[Found]:
    """Return the values that a reader finds in one section's text, or raise UnreadableError."""
    rows = itertools.islice(_ROW_FINDERS[reader.kind](text, reader.rows), reader.skip, None)
    values = (
        value for row in rows if _is_wanted(reader, row) for value in _row_values(reader, row)
    )
    found = list(itertools.islice(values, _MAX_VALUES_PER_SECTION + 1))
    if len(found) > _MAX_VALUES_PER_SECTION:
        raise UnreadableError(f"past the limit of {_MAX_VALUES_PER_SECTION} values in a section")
    if not found and not reader.optional:
        raise UnreadableError(f"no {' or '.join(reader.values)} was found in it")
    return _added_up(found) if reader.sum else found


def storable(text: object, limit: int = _MAX_LABEL) -> str:
    """Return text cut to a limit, with spaces for characters unsafe in terminals or Postgres."""
    return _UNSTORABLE.sub(" ", str(text)[:limit]).strip()


def _json_rows(text: str, path: str) -> Iterator[_FieldGetter]:
    """Yield the rows at `path` in each JSON document that starts a line.

    Other text is skipped, since tools print notes around their documents.
    """
    position = 0
    while start := re.compile(r"^(\{|\[\s*[{\[])", re.MULTILINE).search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise UnreadableError(f"not JSON: {error}") from None
        yield from _rows_at(document, path)


def _yaml_rows(text: str, path: str) -> Iterator[_FieldGetter]:
    """Return the rows at `path` in a YAML document."""
    try:
        return _rows_at(parse_yaml(text, "YAML"), path)
    except InputError as error:
        raise UnreadableError(str(error)) from None


def _table_rows(text: str, header: str) -> Iterator[_FieldGetter]:
    """Yield a row for each line between a header and the next empty line.

    Columns are separated by whitespace, and the last column may contain spaces.
    """
    names: list[str] = []
    for line in text.split("\n"):
        if not line.strip():
            names = []
        elif re.match(header, line.strip()):
            names = line.split()
        elif names and len(cells := line.strip().split(None, len(names) - 1)) == len(names):
            yield dict(zip(names, cells, strict=True)).get


def _regex_rows(text: str, pattern: str) -> Iterator[_FieldGetter]:
    """Return a row for each match of a pattern, with the named groups as its fields."""
    return (found.groupdict().get for found in re.finditer(pattern, text, re.MULTILINE))


def _xml_rows(text: str, path: str) -> Iterator[_FieldGetter]:
    """Return a row for each XML element that matches `path`."""
    if "<!ENTITY" in text:
        raise UnreadableError("XML that defines entities is not read")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UnreadableError(f"not XML: {error}") from None
    parents = {child: parent for parent in root.iter() for child in parent}
    return (partial(_xml_field, element, parents) for element in root.findall(path))


_ROW_FINDERS = {
    "json": _json_rows,
    "yaml": _yaml_rows,
    "table": _table_rows,
    "regex": _regex_rows,
    "xml": _xml_rows,
}


def _rows_at(document: object, path: str) -> Iterator[_FieldGetter]:
    return (partial(_field, key, node) for key, node in _walk(document, path))


def _field(key: str, node: object, path: str) -> object:
    """Return the first value at a path below a node, or the node's own key for `$key`."""
    return key if path == _KEY else next((found for _, found in _walk(node, path)), None)


def _walk(document: object, path: str) -> list[tuple[str, object]]:
    """Return the key and value of everything at a path, in which `*` matches any key or index.

    The parts of a path are separated by slashes, since keys such as 99.000000 contain dots.
    """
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
    """Return a field of an XML element, or None if it has none.

    `@a` is an attribute, and `^a` is that attribute of the nearest enclosing element that has it.
    `path` is the text of an element below, and `path/@a` is that element's attribute.
    """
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


def _is_wanted(reader: Reader, row: _FieldGetter) -> bool:
    """Tell whether a row matches every pattern of the reader's `where`."""
    return all(
        (cell := row(field)) is not None and re.fullmatch(pattern, str(cell))
        for field, pattern in reader.where.items()
    )


def _row_values(reader: Reader, row: _FieldGetter) -> Iterator[Found]:
    """Yield a row's values, skipping any field that is absent or not a finite number."""
    labels = {name: text for name, label in reader.labels.items() if (text := _label(label, row))}
    for name, value in reader.values.items():
        cell = str(row(value.field)).strip() if value.field else "1"
        if len(cell) > _MAX_LABEL or not _NUMBER.fullmatch(cell):
            continue
        number = float(cell) * value.times / value.per
        own_name = row(value.name_field) if value.name_field else None
        unit = row(value.unit_field) if value.unit_field else None
        if math.isfinite(number):
            yield Found(storable(own_name or name), number, storable(unit or value.unit), labels)


def _label(label: Label, row: _FieldGetter) -> str | None:
    if (cell := row(label.field)) is None:
        return None
    return storable(_bits(str(cell)) if label.bits else cell)


def _bits(mask: str) -> str:
    """Turn a hexadecimal mask into the comma-separated numbers of its set bits.

    A long mask comes as comma-separated 32-bit words, and an empty word is zero.
    """
    words = [word.removeprefix("0x") for word in mask[:_MAX_LABEL].split(",")]
    if not all(re.fullmatch(r"[0-9a-fA-F]*", word) for word in words):
        raise UnreadableError(f"{mask!r:.80} is no hexadecimal mask")
    number = int("".join(word.zfill(8) for word in words), 16)
    return ",".join(str(bit) for bit in range(number.bit_length()) if number >> bit & 1)


def _added_up(found: list[Found]) -> list[Found]:
    """Sum the values that have the same name, unit and labels."""
    totals: dict[object, Found] = {}
    for value in found:
        key = (value.name, value.unit, *value.labels.items())
        earlier = totals[key].value if key in totals else 0
        totals[key] = value._replace(value=earlier + value.value)
    return [value for value in totals.values() if math.isfinite(value.value)]
