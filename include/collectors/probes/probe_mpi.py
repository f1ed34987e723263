"""Times MPI messages between a launcher and one worker.

    probe_mpi.py serve PORT
    probe_mpi.py measure ADDRESS PORT LARGEST_BYTES SECONDS

The two join with MPI_Comm_join, over a socket that carries only MPI's own handshake. That needs
neither ssh nor DNS, and a worker has no way to run a command for whoever reaches it.
"""

import socket
import statistics
import sys
import time
from array import array

from mpi4py import MPI

MAX_BYTES = 64 * 2**20
_WARM_UP_TRIPS = 10
# The bounds on the round trips of one batch. The deadline is checked only between batches.
_MIN_TRIPS, _MAX_TRIPS = 10, 1000
_PEER = 0


def serve(port: int) -> None:
    """Act as the worker: echo the launcher's messages until it asks for no more."""
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    with socket.create_server(("", port), family=family, dualstack_ipv6=is_dual_stack) as server:
        connection, _ = server.accept()
    peer = MPI.Comm.Join(connection.fileno())
    buffer, batch = memoryview(bytearray(MAX_BYTES)), array("q", [0, 0])
    while True:
        peer.Recv(batch, _PEER)
        size, trips = batch
        if not trips:
            break
        message = [buffer[:size], MPI.BYTE]
        for _ in range(trips):
            peer.Recv(message, _PEER)
            peer.Send(message, _PEER)
    peer.Disconnect()


def measure(address: str, port: int, largest: int, seconds: float) -> None:
    """Act as the launcher: time each message size for `seconds`, and print a table."""
    connection = socket.create_connection((address, port), timeout=10)
    connection.settimeout(None)
    peer = MPI.Comm.Join(connection.fileno())
    print("bytes round_trips one_way_us mb_per_s")
    size = 1
    while size <= min(largest, MAX_BYTES):
        _round_trips(peer, size, _WARM_UP_TRIPS)
        times: list[float] = []
        end = time.monotonic() + seconds
        while not times or time.monotonic() < end:
            times += _round_trips(peer, size, min(max(len(times), _MIN_TRIPS), _MAX_TRIPS))
        one_way_s = statistics.median(times) / 2
        print(size, len(times), f"{one_way_s * 1e6:.3f}", f"{size / one_way_s / 1e6:.6g}")
        size *= 4
    peer.Send(array("q", [0, 0]), _PEER)
    peer.Disconnect()


def _round_trips(peer: MPI.Intercomm, size: int, trips: int) -> list[float]:
    message, times = [bytearray(size), MPI.BYTE], []
    peer.Send(array("q", [size, trips]), _PEER)
    for _ in range(trips):
        began = time.perf_counter()
        peer.Send(message, _PEER)
        peer.Recv(message, _PEER)
        times.append(time.perf_counter() - began)
    return times


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    if role == "serve":
        serve(int(arguments[0]))
    else:
        measure(arguments[0], int(arguments[1]), int(arguments[2]), float(arguments[3]))
