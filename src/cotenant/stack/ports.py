"""Choosing a port on loopback, also for a service that will open it only many seconds later."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager


def free_port(preferred: int = 0) -> int:
    """`preferred` if it is free on loopback, else any port that is."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def reserved_port(preferred: int) -> Iterator[int]:
    """A free port, `preferred` if possible, that no other home chooses until the block ends.

    The reservation is a name in Linux's abstract socket namespace. Unlike a lock file, it is
    seen by every user, and ends with this process.
    """
    port = preferred
    while True:
        with socket.socket(socket.AF_UNIX) as reservation:
            # In this order, since another home keeps its reservation until its service listens.
            if _reserve(reservation, port) and free_port(port) == port:
                yield port
                return
        port = free_port()


def _reserve(reservation: socket.socket, port: int) -> bool:
    try:
        reservation.bind(f"\0cotenant-port-{port}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
