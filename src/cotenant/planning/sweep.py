"""A grid of simulations, and how it runs on all cores.

A key for Numba's cache, which by itself notices a change only in an entry's own file.
"""

import os
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from cotenant.common.tables.table import InputFile
from cotenant.planning.behaviour import Behaviour

Kind = Literal["place", "burst", "size"]
# Plain values, which JSON can hold. A figure that is not known is None.
Row = Mapping[str, Any]
_worker = threading.local()


class Outcome(NamedTuple):
    settings: Row
    figures: Row
    curve: Sequence[Row] = ()


class Sweep(Protocol):
    """Making one checks all its input. A case's outcome depends on nothing but its settings."""

    @property
    def cases(self) -> Sequence[Row]: ...

    @property
    def notes(self) -> Sequence[str]: ...

    def run(self, case: int) -> Outcome: ...


@dataclass(frozen=True)
class Simulation:
    """All that one command has computed, for the warehouse and the report."""

    kind: Kind
    settings: Row
    # By the option that named them.
    inputs: Mapping[str, Sequence[InputFile]]
    behaviours: Sequence[Behaviour]
    outcomes: Sequence[Outcome]
    # Sentences on what was left out or assumed.
    notes: Sequence[str] = ()
    # Of a user's own cluster: the fields of `snapshot.stranded.Stranded`.
    stranded: Row | None = None


def run_cases(sweep: Sweep, cases: Sequence[int], workers: int = 0) -> Iterator[Outcome]:
    """In order. Threads are enough, since the kernels release the GIL. 0 takes every core."""
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(
        workers or _usable_cores(), initializer=lambda: setattr(_worker, "abandoned", abandoned)
    )
    try:
        yield from pool.map(sweep.run, cases)
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """A long case calls this now and then, so that Ctrl-C need not wait for its end."""
    if hasattr(_worker, "abandoned") and _worker.abandoned.is_set():
        raise CancelledError


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def checksum_beside(file: str) -> int:
    """Of every module in that file's folder."""
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(file).parent.glob("*.py")))))
