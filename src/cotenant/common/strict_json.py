"""Decodes the JSON that a pod prints, and refuses values that the warehouse cannot store."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")


def decode_json(content: bytes, shape: type[T]) -> T:
    """Decode JSON into the type `shape`, or raise ValueError.

    NUL characters are refused here. msgspec itself refuses NaN and half a surrogate pair.
    """
    if rb"\u0000" in content and _NUL.search(content):
        raise ValueError("it holds a NUL character")
    try:
        return msgspec.json.decode(content, type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
