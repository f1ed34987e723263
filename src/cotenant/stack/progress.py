"""Progress messages, on standard error so that standard output holds results alone."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from cotenant.common.text import printable

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    """Print a message on standard error, with its control characters escaped."""
    _console.print(printable(message))


def say_each(messages: Iterable[str]) -> None:
    for message in messages:
        say(message)


@contextmanager
def step(what: str) -> Iterator[None]:
    """Show a message while the block runs, and then how many seconds it took."""
    started = time.monotonic()
    if not _console.is_terminal:
        say(f"{what} ...")
    with _console.status(Text(printable(what))):
        yield
    say(f"{what}: done in {time.monotonic() - started:.0f} s")
