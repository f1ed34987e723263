"""Reads a raw file as text, in pieces that can each be searched for secrets alone."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path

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
