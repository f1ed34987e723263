"""What a supervisor must know of a service: how to prepare its start, and how to check it."""

import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from cotenant.stack.processes import Daemon

# How long a service may take to start, on a machine that is busy with other work.
START_UP_LIMIT_S = 300


class Problem(NamedTuple):
    """The result of a failed health check."""

    # A clause, such as "its last heartbeat was 40 s ago".
    cause: str
    # The supervisor restarts the service once this has lasted so long. None if that would not help.
    restart_after_s: float | None = None


class Service:
    """The base class that tells a supervisor how to start and check a service.

    By default a service needs no preparation, and is healthy for as long as its process lives.
    """

    def __init__(self, daemon: Daemon, command: list[str]) -> None:
        self.daemon, self.command = daemon, command

    def can_start(self) -> bool:
        """Tell whether the services that this one depends on are up."""
        return True

    def prepare(self) -> list[str]:
        """Clean up after the service's last process, and return the command that starts it."""
        return self.command

    def problem(self) -> Problem | None:
        """Check the service's health, and return what is wrong or None."""
        return None

    @staticmethod
    def processes(main: psutil.Process) -> list[psutil.Process]:
        """Return the service's processes, which the supervisor watches for being frozen or busy."""
        return [main, *main.children(recursive=True)]


def log(message: str) -> None:
    """Write a supervisor's line into its service's log, with the documented tag `keeper:`."""
    with suppress(OSError):  # The disk may be full.
        line = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} keeper: {message}\n"
        os.write(sys.stderr.fileno(), line.encode(errors="replace"))


def is_busy(process: psutil.Process) -> bool:
    """Tell whether any thread of the process is running, or is waiting for a core or the disk."""
    with suppress(OSError):
        return any(
            (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] in (b"R", b"D")
            for thread in Path(f"/proc/{process.pid}/task").iterdir()
        )
    return False


def is_frozen(process: psutil.Process) -> bool:
    """Tell whether a signal such as SIGSTOP has stopped the process. A debugger does not count."""
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
