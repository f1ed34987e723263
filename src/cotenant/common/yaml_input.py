"""Reads YAML (and so JSON) as people save it, within limits."""

import codecs
import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from cotenant.common.errors import InputError

MAX_BYTES = 1024 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 40
# Postgres stores neither.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _number_as_written(loader: "_Loader", node: yaml.ScalarNode) -> object:
    """YAML 1.1 reads 010 as 8 and 1:1 as 61. Such values stay text, for the models to judge."""
    if re.fullmatch(r"[-+]?0\d+|.*:.*", node.value):
        return node.value
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


class _Loader(_Constructor, yaml.SafeLoader):
    _values = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        # Reading all of a file that is past the limit would take half a minute.
        self._values += 1
        if self._values > MAX_VALUES:
            raise RecursionError
        return super().compose_node(parent, index)

    def fetch_flow_collection_start(self, TokenClass: type) -> None:  # noqa: N803 - PyYAML's name.
        # Its scanner takes time by the square of the open brackets.
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)


# libyaml is several times as fast, but nesting can overflow its stack: it is for our own files.
_BundledLoader: type[_Loader] = (
    type("_BundledLoader", (_Constructor, yaml.CSafeLoader), {})
    if yaml.__with_libyaml__
    else _Loader
)
for _loader in (_Loader, _BundledLoader):
    for _kind in ("int", "float"):
        _loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _number_as_written)


def decode_text(content: bytes) -> str:
    """Text from UTF-8 or UTF-16, or else from the Windows code page."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_limited(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
    return content


def parse_yaml(text: str, source: str, is_bundled: bool = False) -> Any:
    if text.lstrip().startswith("{"):
        # JSON may be indented with tabs, which YAML forbids.
        text = text.replace("\t", " ") if _is_json(text) else text
    try:
        loader = _BundledLoader(text) if is_bundled else _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_size(node, source)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}") from None
    except RecursionError:
        raise _too_large(source) from None
    # A wrong explicit tag, such as `!!bool x`, fails in PyYAML with any of the built-in errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{source}: not YAML: {error}") from None


def parse_mapping(content: bytes, source: str, is_bundled: bool = False) -> dict[str, Any]:
    data = parse_yaml(decode_text(content), source, is_bundled)
    if data is None:
        raise InputError(f"{source}: the file is empty")
    if not isinstance(data, dict):
        raise InputError(f"{source}: expected lines of 'key: value', found {type(data).__name__}")
    return data if is_bundled else within_limits(data, source)


def within_limits(data: dict[str, Any], source: str) -> dict[str, Any]:
    """Holds what was parsed elsewhere, such as a DAG run's conf, to the limits of a file."""
    pending: list[tuple[object, int]] = [(data, 1)]
    count, letters = 1, 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, str):
            letters += len(value)
            if _NOT_TEXT.search(value):
                raise InputError(f"{source}: a value holds a NUL, or half a surrogate pair")
        elif isinstance(value, dict | list):
            count += len(value) * (2 if isinstance(value, dict) else 1)
            if count > MAX_VALUES or (value and depth >= MAX_DEPTH):
                raise _too_large(source)
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            pending += [(part, depth + 1) for part in parts]
        if letters > MAX_BYTES:
            raise InputError(f"{source}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    return data


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _check_size(root: yaml.Node, source: str) -> None:
    """Counts values with aliases expanded, since a few lines can expand to billions."""
    pending, count = [(root, 1)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(source)
        if isinstance(node, yaml.MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]


def _too_large(source: str) -> InputError:
    return InputError(f"{source}: past the limit of {MAX_VALUES} values or {MAX_DEPTH} levels")
