"""Replaces private texts, in the same way in every file and table."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote
from uuid import UUID

import msgspec

from cotenant.exchange.bundle.private_texts import PrivateTexts
from cotenant.exchange.bundle.text_pieces import (
    JSON_STRING,
    WHOLE_JSON_BYTES,
    after_a_json_value,
    after_a_line,
    pieces,
    whole_text,
)
from cotenant.paths import bundled_dir, cache_dir, home_dir
from cotenant.spec.credentials import ALWAYS_SECRET, SECRET_WORDS, SHORTEST_SECRET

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
