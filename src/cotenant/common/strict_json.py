"""Decodes what a pod prints as JSON, into nothing that the warehouse would refuse."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")


def decode_json(content: bytes, shape: type[T]) -> T:
    """Raises ValueError. msgspec itself takes neither NaN nor half a surrogate pair."""
    if rb"\u0000" in content and _NUL.search(content):
        raise ValueError("it holds a NUL character")
    try:
        return msgspec.json.decode(content, type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
