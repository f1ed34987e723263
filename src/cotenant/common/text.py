"""Users' text, on its way to a terminal."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

# Control characters, those that turn the direction of writing, and a file name's stray bytes.
_STEERING = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes in place of what would steer the terminal. Lines stay lines."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


UNKNOWN = "\N{EN DASH}"


def number(value: float | Decimal | None) -> str:
    """Three significant digits, but never fewer than the whole part has."""
    if value is None:
        return UNKNOWN
    value = float(value)
    if not value or not math.isfinite(value):
        return f"{value:g}"
    if abs(value) >= 1e9 or abs(value) < 1e-4:
        return f"{value:.2g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def listed(items: Iterable[str], joiner: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {joiner} {last}" if first else last


def duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"
