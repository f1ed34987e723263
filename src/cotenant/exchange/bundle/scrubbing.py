"""Removes secrets from a bundle, and on request also host names and GPU UUIDs.

`PrivateTexts` first collects the private values from all tables and files. `Scrubber` then replaces
each value in the same way everywhere, so that the bundle still verifies. The rules for what is a
secret are in `cotenant.config.secrets`.
"""

import codecs
import ipaddress
import json
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit
from uuid import UUID

import msgspec

from cotenant.common.paths import bundled_dir, cache_dir, home_dir
from cotenant.config.secrets import (
    ALWAYS_SECRET,
    ASSIGNED_SECRET,
    GPU_UUID,
    SHORTEST_SECRET,
    is_secret_field,
    is_secret_variable,
    is_switch,
    secrets_after_flags,
)

PIECE_CHARS = 2**20
# A JSON file up to this size is parsed as a whole.
WHOLE_JSON_BYTES = 8 * 2**20
# A JSON string, and the colon after it if it is a key.
_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?')
_THROUGH_THE_LAST_COMMA = re.compile(r'(?:(?:[^",]++|"(?:[^"\\]++|\\.)*+")*+,)*+')

_HOST_KEY = re.compile(r"(?i)((load|gpu)[-_ ])?(node|host|pod(?=ip))[-_ ]?(name|ip)?")
_URL_KEYS = frozenset({"url", "urls", "dcgm_url"})
REMOVED = "REMOVED"
_NO_STRING = re.compile(r"(?:[\s\d\[\]{},.eE+-]++|true|false|null|NaN|Infinity)*+")
# The maximum length of a secret that spans lines, as a private key does.
_LONGEST_SECRET = 2**16
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 2**14, 200
_skip_json = msgspec.json.Decoder(msgspec.Raw).decode


def read_chunks(path: Path, find_cut: Callable[[str], int]) -> Iterator[str]:
    """Yield a file's text in chunks. `find_cut` returns where the text read so far may be cut.

    Bytes that are not UTF-8 are preserved as surrogates. A UTF-16 file is decoded, since no pattern
    would match its raw bytes.
    """
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
    with path.open(encoding=encoding, errors=errors, newline="") as file:
        rest = file.read(PIECE_CHARS)
        while more := file.read(max(PIECE_CHARS, len(rest) // 2)):
            end = find_cut(rest)
            yield rest[:end]
            rest = rest[end:] + more
        yield rest


def read_text(path: Path) -> str:
    """Return a raw file's whole text, without losing bytes that are not UTF-8."""
    return "".join(read_chunks(path, len))


def last_line_end(text: str) -> int:
    """Return the index after the last newline."""
    return text.rfind("\n") + 1


def _last_json_value_end(text: str) -> int:
    """Return the index after the last comma that is outside any JSON string."""
    found = _THROUGH_THE_LAST_COMMA.match(text)
    return found.end() if found else 0


@dataclass
class PrivateTexts:
    """The secrets, host names and GPU UUIDs that have been found in a bundle's data."""

    secrets: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    # The UUIDs are kept without their GPU- or MIG- prefix.
    gpu_uuids: set[str] = field(default_factory=set)
    # The names of what was measured: modes, models, engines and hardware.
    labels: set[str] = field(default_factory=set)

    def is_in_a_label(self, name: str) -> bool:
        """Tell whether a host's name is a word of a mode, model, engine or hardware name.

        Such a name is not replaced, because that would falsify the results.
        """
        word = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", re.IGNORECASE)
        return any(map(word.search, self.labels))

    def search_text(self, text: str) -> None:
        """Collect the GPU UUIDs in a text."""
        # The pattern is slow, and gigabytes of records hold neither prefix.
        if "gpu-" in (lowered := text.lower()) or "mig-" in lowered:
            self.gpu_uuids.update(GPU_UUID.findall(lowered))

    def search_json_file(self, path: Path) -> None:
        """Collect the secrets, host names and GPU UUIDs in a JSON file.

        A small file is parsed whole, and a large one is searched string by string.
        """
        if path.stat().st_size <= WHOLE_JSON_BYTES:
            with suppress(ValueError):  # A failed run may have left half a file.
                self.search(json.loads(path.read_bytes()))
            return
        key = ""
        for chunk in read_chunks(path, _last_json_value_end):
            for literal, colon in _JSON_STRING.findall(chunk):
                with suppress(ValueError):
                    if colon:
                        key = json.loads(literal)
                    else:
                        self._search_value(key, json.loads(literal))

    def search(self, data: object, key: str = "") -> None:
        """Collect the secrets, host names and GPU UUIDs in parsed JSON or in table rows.

        `key` is the name of the field that holds `data`, which tells whether a string is private.
        """
        if isinstance(data, dict):
            self._add_secrets(_in_environment(data.get("env")))
            for name, value in data.items():
                self.search(value, name)
        elif isinstance(data, list | tuple) and data and not isinstance(data[0], float):
            self._add_secrets(secrets_after_flags([each for each in data if isinstance(each, str)]))
            for item in data:
                self.search(item, key)
        elif isinstance(data, str):
            self._search_value(key, data)

    def _search_value(self, key: str, text: str) -> None:
        self.search_text(text)
        if is_secret_field(key, text):
            self._add_secrets(iter([text]))
        if key == "cli_command":
            with suppress(ValueError):
                self._add_secrets(secrets_after_flags(shlex.split(text)))
        if key in _URL_KEYS:
            with suppress(ValueError):
                self._add_host(urlsplit(text if "//" in text else f"//{text}").hostname or "")
        if _HOST_KEY.fullmatch(key):
            self._add_host(text)

    def _add_secrets(self, values: Iterator[str]) -> None:
        self.secrets.update(value for value in values if not is_switch(value))

    def _add_host(self, host: str) -> None:
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return
        if re.fullmatch(r"[\w.:-]+", host) and host != "localhost":
            self.hosts.add(host.lower())


def _in_environment(env: object) -> Iterator[str]:
    """Yield the secret values in `env`, which is a mapping in a template and a list in a pod."""
    pairs = list(env.items()) if isinstance(env, dict) else []
    if isinstance(env, list):
        pairs = [(each.get("name"), each.get("value")) for each in env if isinstance(each, dict)]
    for name, value in pairs:
        if isinstance(value, str) and is_secret_variable(str(name), value):
            yield value


class Scrubber:
    """Replaces secrets and local paths, and with `anonymise` also host names and GPU UUIDs."""

    def __init__(self, found: PrivateTexts, anonymise: bool) -> None:
        self._secrets = found.secrets
        placeholders = _path_placeholders(anonymise) | (
            _machine_placeholders(found) if anonymise else {}
        )
        for secret in (each for each in found.secrets if len(each) >= SHORTEST_SECRET):
            spellings = (secret, json.dumps(secret)[1:-1], quote(secret, safe=""))
            placeholders |= dict.fromkeys(map(str.lower, spellings), REMOVED)
        self._placeholders = placeholders
        texts = "|".join(map(re.escape, sorted(placeholders, key=len, reverse=True)))
        # A private value may directly follow a terminal colour code, or an escape such as \n.
        start = r"(?:(?<![a-z0-9])|(?<=\\[nt])|(?<=\dm))"
        self._known = re.compile(rf"{start}(?:{texts})(?![a-z0-9])", re.IGNORECASE | re.ASCII)
        self._string = _cached(self._whole_value)
        self._literal = _cached(self._json_literal)
        self._public: set[str] = set()

    def value(self, data: Any) -> Any:
        """Return a copy of a cell, a row or parsed JSON with its private values replaced."""
        if isinstance(data, str):
            return self._string(data)
        if isinstance(data, dict):
            return {self._key(key): self.value(item) for key, item in data.items()}
        if isinstance(data, list) and data and not isinstance(data[0], float):
            return [self.value(item) for item in data]
        return data

    def file(self, name: str, path: Path) -> Iterator[bytes]:
        """Yield the scrubbed content of the raw file `name`, read from `path`, in chunks."""
        suffix = PurePosixPath(name).suffix
        if suffix == ".jsonl":
            texts = map(self._json_lines, read_chunks(path, last_line_end))
        elif suffix != ".json":
            texts = map(self._text, read_chunks(path, self._last_safe_line_end))
        elif path.stat().st_size <= WHOLE_JSON_BYTES:
            texts = map(self._json, [read_text(path)])
        else:
            texts = map(self._part_of_json, read_chunks(path, _last_json_value_end))
        return (text.encode(errors="surrogateescape") for text in texts)

    def _last_safe_line_end(self, text: str) -> int:
        """Return the index of a line end near the end of `text` that no secret spans."""
        end = text.rfind("\n", 0, max(0, len(text) - _LONGEST_SECRET)) + 1
        near = max(0, end - _LONGEST_SECRET)
        spans = [
            found.span()
            for each in (ALWAYS_SECRET, self._known)
            for found in each.finditer(text, near)
        ]
        for first, last in sorted(spans, reverse=True):
            if first < end < last:
                end = text.rfind("\n", 0, first) + 1
        return end

    def _json_lines(self, text: str) -> str:
        return "\n".join(
            line if self._is_public(line) else self._json(line) for line in text.split("\n")
        )

    def _is_public(self, line: str) -> bool:
        """Tell quickly whether a line of JSON holds nothing private, as is true of most records."""
        if "\\" in line:
            return False
        try:
            _skip_json(line)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return False
        unknown = set(line.split('"')[1::2]) - self._public
        if any(self._whole_value(each) != each for each in unknown):
            return False
        if len(self._public) > _MOST_REMEMBERED:
            self._public.clear()
        self._public.update(each for each in unknown if len(each) <= _LONGEST_REMEMBERED)
        return True

    def _json(self, text: str) -> str:
        """Scrub only the strings of a JSON text, so that no number can change.

        Invalid JSON, such as the half file that a failed run may leave, is scrubbed as plain text.
        """
        try:
            json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return self._text(text)
        return _JSON_STRING.sub(lambda found: self._literal(*found.groups("")), text)

    def _part_of_json(self, text: str) -> str:
        """Scrub a chunk of a large JSON file: its strings as JSON, and invalid parts as text."""
        *parts, last = _JSON_STRING.split(text)
        triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        done = (
            self._between_strings(gap) + self._literal(literal, colon or "")
            for gap, literal, colon in triples
        )
        return "".join(done) + self._between_strings(last)

    def _between_strings(self, text: str) -> str:
        return text if _NO_STRING.fullmatch(text) else self._text(text)

    def _json_literal(self, literal: str, colon: str) -> str:
        before = json.loads(literal)
        after = self._key(before) if colon else self._string(before)
        return (literal if after == before else json.dumps(after)) + colon

    def _key(self, key: str) -> str:
        """Replace the private values in a JSON key, unless it is a plain field name.

        Otherwise a host called `node` would rename every field `node`.
        """
        return key if re.fullmatch(r"[A-Za-z_]+", key) else self._text(key)

    def _whole_value(self, text: str) -> str:
        return REMOVED if text in self._secrets else self._text(text)

    def _text(self, text: str) -> str:
        text = ASSIGNED_SECRET.sub(rf"\1{REMOVED}", ALWAYS_SECRET.sub(REMOVED, text))
        return self._known.sub(
            lambda found: self._placeholders.get(found[0].lower(), REMOVED), text
        )


def _cached(scrub: Callable[..., str]) -> Callable[..., str]:
    """Wrap `scrub` in a cache for short texts only, since long prompts would fill the memory."""
    cached = lru_cache(maxsize=_MOST_REMEMBERED)(scrub)
    return lambda text, *more: (cached if len(text) <= _LONGEST_REMEMBERED else scrub)(text, *more)


def _path_placeholders(anonymise: bool) -> dict[str, str]:
    """Return the placeholder for each local folder whose path must not appear in a bundle."""
    places = {home_dir(): "/cotenant-home", cache_dir(): "/cotenant-cache"}
    places |= {bundled_dir(): "/cotenant-code", Path.home(): "/home-folder"} if anonymise else {}
    return {str(path).lower(): name for path, name in places.items() if path.name}


def _machine_placeholders(found: PrivateTexts) -> dict[str, str]:
    """Return the placeholder for each host name and GPU UUID.

    They are numbered, because a host's name could be guessed from its hash.
    """
    placeholders: dict[str, str] = {}
    for number, host in enumerate(sorted(found.hosts), start=1):
        short = host.partition(".")[0]
        names = [host, *[short] * (not short.isdecimal())]
        placeholders |= {name: f"host-{number}" for name in names if not found.is_in_a_label(name)}
    for number, uuid in enumerate(sorted(found.gpu_uuids), start=1):
        placeholders |= {uuid: str(UUID(int=number)), UUID(uuid).hex: UUID(int=number).hex}
    return placeholders
