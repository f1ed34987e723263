"""Reads a user's files and decodes their text.

Text is UTF-8, UTF-16 or UTF-32, which the standard library tells apart by the first bytes. Legacy
code pages are refused: nothing in a file says which one it uses, and a guess would garble names.
"""

import io
from json import detect_encoding
from pathlib import Path

from cotenant.common.errors import InputError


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
