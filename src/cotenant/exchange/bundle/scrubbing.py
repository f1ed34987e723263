"""Replaces private texts, in the same way in every file and table."""

import codecs
import json
import re
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote
from uuid import UUID

from cotenant.exchange.bundle.private_texts import PrivateTexts
from cotenant.paths import bundled_dir, cache_dir, home_dir
from cotenant.spec.credentials import ALWAYS_SECRET, SECRET_WORDS, SHORTEST_SECRET
from cotenant.spec.yaml_input import decode_text

REMOVED = "REMOVED"
_VALUE = r"""[^\s"'\\&,;]+"""
_ASSIGNED_SECRET = re.compile(
    rf"((?<![A-Za-z0-9])(?:{SECRET_WORDS.upper()})=|(?i:(?:password|api[-_]?key)=)"
    rf"|[?&](?i:[\w-]*(?:token|key|sig|signature|secret|credential))=)(?![01]\b){_VALUE}"
)
_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?')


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
        self._string = lru_cache(maxsize=2**16)(self._whole_value)
        self._literal = lru_cache(maxsize=2**16)(self._json_literal)

    def value(self, data: Any) -> Any:
        if isinstance(data, str):
            return self._string(data)
        if isinstance(data, dict):
            return {self._key(key): self.value(item) for key, item in data.items()}
        if isinstance(data, list) and data and not isinstance(data[0], float):
            return [self.value(item) for item in data]
        return data

    def file(self, name: str, content: bytes) -> bytes:
        text, suffix = as_text(content), PurePosixPath(name).suffix
        if suffix == ".jsonl":
            text = "\n".join(map(self._json, text.split("\n")))
        else:
            text = self._json(text) if suffix == ".json" else self._text(text)
        return text.encode(errors="surrogateescape")

    def _json(self, text: str) -> str:
        """Only its strings change, so that no figure can. A failed run may leave half a file."""
        try:
            json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return self._text(text)
        return _JSON_STRING.sub(lambda found: self._literal(*found.groups("")), text)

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


def as_text(content: bytes) -> str:
    """No byte is lost, unless it was saved as UTF-16, in which no pattern would match."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return decode_text(content) if is_utf16 else content.decode(errors="surrogateescape")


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
