"""An assumption that cotenant makes of a GPU, and how it fared."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Status = Literal["held", "broken", "not tried"]


class NotTriedError(Exception):
    """The result does not hold what a check needs. The message says why."""


class Seen(NamedTuple):
    holds: bool
    text: str
    # In place of the assumption's general words, where the check knows the very value.
    expected: str | None = None


class Assumption(NamedTuple):
    assumption: str
    status: Status
    expected: str
    seen: str


def assume(name: str, expected: str, check: Callable[[], Seen]) -> Assumption:
    try:
        seen = check()
    except NotTriedError as reason:
        return Assumption(name, "not tried", expected, str(reason))
    return Assumption(
        name, "held" if seen.holds else "broken", seen.expected or expected, seen.text
    )


def worst(findings: list[Seen]) -> Seen:
    """Return the first finding that does not hold, or else the first."""
    return min(findings, key=lambda each: each.holds)
