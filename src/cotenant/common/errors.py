"""The errors whose message is shown to the user without a traceback."""

import errno
import os
from collections.abc import Iterator

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CotenantError(Exception):
    """The base of all expected failures. The message says what failed and why."""


class InputError(CotenantError):
    """The user's input is invalid: a param, a template, a file or a query."""


class CutOffError(CotenantError):
    """A process, pod or service that a run needs went away, so a new attempt may well succeed."""


class DisturbedError(CotenantError):
    """Other work on the device spoiled a measurement, so a new attempt may well succeed."""


class NoRoomError(CotenantError):
    """A disk is full. The message says what could not be written, and where."""


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, and then each error that led to it."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def full_disk_in(error: BaseException) -> str | None:
    """Return the system's message for a full disk, if `error` or one of its causes contains it.

    The text is searched, since other programs and compiled libraries pass on no error number.
    """
    texts = " ".join(map(str, causes_of(error)))
    return next((words for words in map(os.strerror, _FULL_DISK) if words in texts), None)


def describe_failure(error: BaseException) -> str:
    """Return the error's message, prefixed with its type if it is not an expected failure."""
    return str(error) if isinstance(error, CotenantError) else f"{type(error).__name__}: {error}"
