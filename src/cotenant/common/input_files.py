"""Reads a user's files: their bytes, their text, and the YAML or JSON in them, all within limits.

Text is UTF-8, UTF-16 or UTF-32, which the standard library tells apart by the first bytes. Legacy
code pages are refused: nothing in a file says which one it uses, and a guess would garble names.
"""

import io
import json
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from json import detect_encoding
from pathlib import Path
from typing import Any

import yaml

from cotenant.common.errors import InputError

MAX_BYTES = 1024 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 40
# Postgres stores neither a NUL nor half a surrogate pair.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# libyaml is several times as fast as PyYAML's own parser, but not every build has it.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def decode_text(content: bytes, source: str) -> str:
    """Return a file's text. Bytes that are not Unicode text are refused, by file and line."""
    try:
        return content.decode(detect_encoding(content))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = max(before.count("\n"), before.count("\r")) + 1
        raise undecodable(source, line) from None


def undecodable(source: object, line: int) -> InputError:
    """Return the error for a line of a file whose bytes are not Unicode text."""
    return InputError(
        f"{source}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8 "
        '(in Excel, as "CSV UTF-8")'
    )


def peek_text(head: bytes) -> str:
    """Return the text of a file's first bytes, only to recognise the file's format.

    Undecodable bytes are replaced, since the head may end in the middle of a character.
    """
    return head.decode(detect_encoding(head), "replace")


def open_text(file: io.BufferedReader, errors: str, newline: str | None = None) -> io.TextIOWrapper:
    """Return a text stream over a file that is too large for `decode_text`.

    `errors` and `newline` are as for `open`.
    """
    return io.TextIOWrapper(file, detect_encoding(file.peek(4)), errors, newline)


def read_limited(path: Path, max_bytes: int = 2**20) -> bytes:
    """Return a file's bytes. A file of more than `max_bytes` is refused before it is all read."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
    return content


def parse_mapping(content: bytes, source: str, is_bundled: bool = False) -> dict[str, Any]:
    """Parse a YAML or JSON file that must hold a mapping. `source` names it in errors."""
    data = parse_yaml(decode_text(content, source), source, is_bundled)
    if data is None:
        raise InputError(f"{source}: the file is empty")
    if not isinstance(data, dict):
        raise InputError(f"{source}: expected lines of 'key: value', found {type(data).__name__}")
    return data if is_bundled else within_limits(data, source)


def parse_yaml(text: str, source: str, is_bundled: bool = False) -> Any:
    """Parse one YAML document, and refuse it if it is too deep or has too many values.

    These checks are skipped if `is_bundled`, which means that the file ships with cotenant.
    """
    if text.lstrip().startswith("{") and _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
    with _as_input_errors(text, source):
        if not is_bundled:
            _check_size(text, source, MAX_VALUES)
        return yaml.load(text, _Loader)


def parse_yaml_stream(text: str, source: str) -> Iterator[Any]:
    """Yield the documents that a program such as kubectl wrote, which may be of any size.

    Aliases are refused, so that the size of the text bounds the size of the data.
    """
    with _as_input_errors(text, source):
        _check_size(text, source, max_values=None)
        yield from yaml.load_all(text, _Loader)


def within_limits(data: dict[str, Any], source: str) -> dict[str, Any]:
    """Return parsed data unchanged, or refuse it if it is too large, too deep or holds a NUL.

    This applies the limits on a user's file to other input, such as a DAG run's conf.
    """
    pending: list[tuple[object, int]] = [(data, 1)]
    count, characters = 1, 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, str):
            characters += len(value)
            if _NOT_TEXT.search(value):
                raise InputError(f"{source}: a value holds a NUL, or half a surrogate pair")
        elif isinstance(value, dict | list):
            count += len(value) * (2 if isinstance(value, dict) else 1)
            if count > MAX_VALUES:
                raise _too_many_values(source)
            if value and depth >= MAX_DEPTH:
                raise _too_deep(source)
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            pending += [(part, depth + 1) for part in parts]
        if characters > MAX_BYTES:
            raise InputError(f"{source}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    return data


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class _Loader(_SafeLoader):  # type: ignore[misc]
    """PyYAML's safe loader, but it refuses repeated keys and leaves 010 and 1:1 as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return dict(super().construct_mapping(node, deep))


def _number_as_written(loader: _Loader, node: yaml.ScalarNode) -> object:
    """Build a number, but leave 010 and 1:1 as text, since YAML 1.1 would make them 8 and 61."""
    if re.fullmatch(r"[-+]?0\d+|.*:.*", node.value):
        return node.value
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


_Loader.add_constructor("tag:yaml.org,2002:int", _number_as_written)
_Loader.add_constructor("tag:yaml.org,2002:float", _number_as_written)


@contextmanager
def _as_input_errors(text: str, source: str) -> Iterator[None]:
    """Turn PyYAML's errors into an InputError that names the file, and the line if it is known."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        # libyaml reads ahead, so it may reach its own limit before `_check_size` reaches ours.
        if "nesting depth" in str(error.problem):
            raise _too_deep(source) from None
        # libyaml puts the end of the text on a line of its own.
        mark = error.problem_mark
        line = f", line {min(mark.line + 1, len(text.splitlines()))}" if mark else ""
        is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
        raise InputError(f"{source}{line}: {'not YAML: ' * is_syntax}{error.problem}") from None
    # A wrong explicit tag, such as `!!bool x`, fails in PyYAML with any of the built-in errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{source}: not YAML: {error}") from None


def _check_size(text: str, source: str, max_values: int | None) -> None:
    """Refuse YAML that is too deep or has too many values once its aliases are expanded.

    This reads the parser's events before anything is built, since a few lines of aliases can expand
    to billions of values, and deep nesting overflows libyaml's stack. Without `max_values`, any
    alias is refused.
    """
    count = 0
    # For each open collection: its anchor, the count before it, and the deepest level in it.
    anchors: list[str | None] = []
    counts_before: list[int] = []
    deepest = [0]
    # The number of values and of levels that each anchored collection stands for.
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, level = anchors.pop(), deepest.pop()
            sizes[anchor] = count - counts_before.pop(), level - len(anchors)
            deepest[-1] = max(deepest[-1], level)
        elif isinstance(event, yaml.NodeEvent):
            values, levels = 1, 1
            if isinstance(event, yaml.AliasEvent):
                if max_values is None:
                    raise InputError(f"{source}: it has YAML aliases, which are not read here")
                if event.anchor in anchors:  # The collection contains itself.
                    raise _too_deep(source)
                values, levels = sizes.get(event.anchor, (1, 1))
            level = len(anchors) + levels
            deepest[-1] = max(deepest[-1], level)
            if isinstance(event, yaml.CollectionStartEvent):
                anchors.append(event.anchor)
                counts_before.append(count)
                deepest.append(level)
            count += values
            if level > MAX_DEPTH:
                raise _too_deep(source)
            if max_values is not None and count > max_values:
                raise _too_many_values(source)


def _too_many_values(source: str) -> InputError:
    return InputError(f"{source}: past the limit of {MAX_VALUES} values")


def _too_deep(source: str) -> InputError:
    return InputError(f"{source}: past the limit of {MAX_DEPTH} levels")
