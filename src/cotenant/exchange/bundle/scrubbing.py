"""Replaces private texts, in the same way in every file and table.

Finds what must not leave with a bundle: secrets, and on request hosts and GPUs.

Reads a raw file as text, in pieces that can each be searched for secrets alone.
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
    DOUBTFUL_KEY,
    GPU_UUID,
    SECRET_KEY,
    SECRET_WORDS,
    SHORTEST_SECRET,
    is_secret_variable,
    is_switch,
    secrets_after_flags,
)

PIECE_CHARS = 2**20
# A JSON file up to this size is parsed as a whole.
WHOLE_JSON_BYTES = 8 * 2**20
# With the colon that makes it a key.
JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?')
_THROUGH_THE_LAST_COMMA = re.compile(r'(?:(?:[^",]++|"(?:[^"\\]++|\\.)*+")*+,)*+')


def pieces(path: Path, end_in: Callable[[str], int]) -> Iterator[str]:
    """Yield all of the text. `end_in` says how much of what has been read may be a piece.

    No byte is lost, unless it was saved as UTF-16, in which no pattern would match.
    """
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8", "surrogateescape")
    with path.open(encoding=encoding, errors=errors, newline="") as file:
        rest = file.read(PIECE_CHARS)
        while more := file.read(max(PIECE_CHARS, len(rest) // 2)):
            end = end_in(rest)
            yield rest[:end]
            rest = rest[end:] + more
        yield rest


def whole_text(path: Path) -> str:
    return "".join(pieces(path, len))


def after_a_line(text: str) -> int:
    return text.rfind("\n") + 1


def after_a_json_value(text: str) -> int:
    """Return the place after the last comma that is in no string."""
    found = _THROUGH_THE_LAST_COMMA.match(text)
    return found.end() if found else 0


_HOST_KEY = re.compile(r"(?i)((load|gpu)[-_ ])?(node|host|pod(?=ip))[-_ ]?(name|ip)?")
_URL_KEYS = frozenset({"url", "urls", "dcgm_url"})
_SHORTEST_DOUBTFUL = 8


@dataclass
class PrivateTexts:
    secrets: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    # Without their prefix.
    gpu_uuids: set[str] = field(default_factory=set)
    # What was measured: modes, models, engines and hardware.
    labels: set[str] = field(default_factory=set)

    def is_in_a_label(self, name: str) -> bool:
        """A host named after its model or its GPU: to replace that would falsify the results."""
        word = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", re.IGNORECASE)
        return any(map(word.search, self.labels))

    def search_text(self, text: str) -> None:
        # The pattern is slow, and gigabytes of records hold neither prefix.
        if "gpu-" in (lowered := text.lower()) or "mig-" in lowered:
            self.gpu_uuids.update(GPU_UUID.findall(lowered))

    def search_json_file(self, path: Path) -> None:
        """Search a small file as parsed data, and a large one string by string."""
        if path.stat().st_size <= WHOLE_JSON_BYTES:
            with suppress(ValueError):  # A failed run may have left half a file.
                self.search(json.loads(path.read_bytes()))
            return
        key = ""
        for piece in pieces(path, after_a_json_value):
            for literal, colon in JSON_STRING.findall(piece):
                with suppress(ValueError):
                    if colon:
                        key = json.loads(literal)
                    else:
                        self._search_value(key, json.loads(literal))

    def search(self, data: object, key: str = "") -> None:
        """In parsed JSON, or in a table's row."""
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
        is_word = re.search(r"[A-Za-z]", text) and len(text) >= _SHORTEST_DOUBTFUL
        if SECRET_KEY.fullmatch(key) or (is_word and DOUBTFUL_KEY.fullmatch(key)):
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
    """A template's is a mapping, and a pod's a list."""
    pairs = list(env.items()) if isinstance(env, dict) else []
    if isinstance(env, list):
        pairs = [(each.get("name"), each.get("value")) for each in env if isinstance(each, dict)]
    for name, value in pairs:
        if isinstance(value, str) and is_secret_variable(str(name), value):
            yield value


REMOVED = "REMOVED"
_VALUE = r"""[^\s"'\\&,;]+"""
_ASSIGNED_SECRET = re.compile(
    rf"((?<![A-Za-z0-9])(?:{SECRET_WORDS.upper()})=|(?i:(?:password|api[-_]?key)=)"
    rf"|[?&](?i:[\w-]*(?:token|key|sig|signature|secret|credential))=)(?![01]\b){_VALUE}"
)
_NO_STRING = re.compile(r"(?:[\s\d\[\]{},.eE+-]++|true|false|null|NaN|Infinity)*+")
# Of those that take several lines, as a private key does.
_LONGEST_SECRET = 2**16
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 2**14, 200
_skip_json = msgspec.json.Decoder(msgspec.Raw).decode


class Scrubber:
    def __init__(self, found: PrivateTexts, anonymise: bool) -> None:
        self._secrets = found.secrets
        stand_ins = _places(anonymise) | (_machines(found) if anonymise else {})
        for secret in (each for each in found.secrets if len(each) >= SHORTEST_SECRET):
            spellings = (secret, json.dumps(secret)[1:-1], quote(secret, safe=""))
            stand_ins |= dict.fromkeys(map(str.lower, spellings), REMOVED)
        self._stand_ins = stand_ins
        texts = "|".join(map(re.escape, sorted(stand_ins, key=len, reverse=True)))
        # A colour code or an escape may come right before it.
        start = r"(?:(?<![a-z0-9])|(?<=\\[nt])|(?<=\dm))"
        self._known = re.compile(rf"{start}(?:{texts})(?![a-z0-9])", re.IGNORECASE | re.ASCII)
        self._string = _remembering(self._whole_value)
        self._literal = _remembering(self._json_literal)
        self._public: set[str] = set()

    def value(self, data: Any) -> Any:
        if isinstance(data, str):
            return self._string(data)
        if isinstance(data, dict):
            return {self._key(key): self.value(item) for key, item in data.items()}
        if isinstance(data, list) and data and not isinstance(data[0], float):
            return [self.value(item) for item in data]
        return data

    def file(self, name: str, path: Path) -> Iterator[bytes]:
        """Yield the scrubbed content of the raw file `name`, which lies at `path`, in pieces."""
        suffix = PurePosixPath(name).suffix
        if suffix == ".jsonl":
            texts = map(self._json_lines, pieces(path, after_a_line))
        elif suffix != ".json":
            texts = map(self._text, pieces(path, self._after_a_whole_secret))
        elif path.stat().st_size <= WHOLE_JSON_BYTES:
            texts = map(self._json, [whole_text(path)])
        else:
            texts = map(self._part_of_json, pieces(path, after_a_json_value))
        return (text.encode(errors="surrogateescape") for text in texts)

    def _after_a_whole_secret(self, text: str) -> int:
        """Return the end of a line, near the end of `text`, that no secret reaches across."""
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
        """Tell quickly that a line of JSON stays as it is, as nearly every record does."""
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
        """Only its strings change, so that no figure can. A failed run may leave half a file."""
        try:
            json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return self._text(text)
        return JSON_STRING.sub(lambda found: self._literal(*found.groups("")), text)

    def _part_of_json(self, text: str) -> str:
        """Scrub each string as JSON, and as plain text whatever else no JSON file would hold."""
        *parts, last = JSON_STRING.split(text)
        triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        done = (
            self._between_strings(gap) + self._literal(own, colon or "")
            for gap, own, colon in triples
        )
        return "".join(done) + self._between_strings(last)

    def _between_strings(self, text: str) -> str:
        return text if _NO_STRING.fullmatch(text) else self._text(text)

    def _json_literal(self, literal: str, colon: str) -> str:
        before = json.loads(literal)
        after = self._key(before) if colon else self._string(before)
        return (literal if after == before else json.dumps(after)) + colon

    def _key(self, key: str) -> str:
        """A field's name stays, though a host may be called `node`."""
        return key if re.fullmatch(r"[A-Za-z_]+", key) else self._text(key)

    def _whole_value(self, text: str) -> str:
        return REMOVED if text in self._secrets else self._text(text)

    def _text(self, text: str) -> str:
        text = _ASSIGNED_SECRET.sub(rf"\1{REMOVED}", ALWAYS_SECRET.sub(REMOVED, text))
        return self._known.sub(lambda found: self._stand_ins.get(found[0].lower(), REMOVED), text)


def _remembering(scrub: Callable[..., str]) -> Callable[..., str]:
    """Cache what `scrub` gives for short texts. Long ones, such as prompts, would fill memory."""
    cached = lru_cache(maxsize=_MOST_REMEMBERED)(scrub)
    return lambda text, *more: (cached if len(text) <= _LONGEST_REMEMBERED else scrub)(text, *more)


def _places(anonymise: bool) -> dict[str, str]:
    places = {home_dir(): "/cotenant-home", cache_dir(): "/cotenant-cache"}
    places |= {bundled_dir(): "/cotenant-code", Path.home(): "/home-folder"} if anonymise else {}
    return {str(path).lower(): name for path, name in places.items() if path.name}


def _machines(found: PrivateTexts) -> dict[str, str]:
    """Numbered, since a hash of a host's name could be guessed."""
    stand_ins: dict[str, str] = {}
    for number, host in enumerate(sorted(found.hosts), start=1):
        short = host.partition(".")[0]
        names = [host, *[short] * (not short.isdecimal())]
        stand_ins |= {name: f"host-{number}" for name in names if not found.is_in_a_label(name)}
    for number, uuid in enumerate(sorted(found.gpu_uuids), start=1):
        stand_ins |= {uuid: str(UUID(int=number)), UUID(uuid).hex: UUID(int=number).hex}
    return stand_ins
