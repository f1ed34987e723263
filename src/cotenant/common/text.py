"""Users' text, on its way to a terminal."""

import re

# Control characters, those that turn the direction of writing, and a file name's stray bytes.
_STEERING = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes in place of what would steer the terminal. Lines stay lines."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)
