"""What every simulator has in common: a grid of cases that run in parallel, and their results."""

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
# Values that JSON can hold. An unknown metric is None.
Row = Mapping[str, Any]
_worker = threading.local()


class Outcome(NamedTuple):
    """The result of one case: its settings, its metrics (`figures`) and an optional curve."""

    settings: Row
    figures: Row
    curve: Sequence[Row] = ()


class Sweep(Protocol):
    """A grid of simulation cases.

    Constructing a sweep validates all its input. A case's outcome depends only on its settings, so
    cases can run in any order and on any machine.
    """

    @property
    def cases(self) -> Sequence[Row]:
        """The settings of each case."""

    @property
    def notes(self) -> Sequence[str]:
        """Sentences that tell the user what was left out or assumed."""

    def run(self, case: int) -> Outcome:
        """Simulate the case with this index."""


@dataclass(frozen=True)
class Simulation:
    """Everything that one command or DAG run computed, for the warehouse and the report."""

    kind: Kind
    settings: Row
    # The input files, by the option that named them.
    inputs: Mapping[str, Sequence[InputFile]]
    behaviours: Sequence[Behaviour]
    outcomes: Sequence[Outcome]
    # Sentences on what was left out or assumed.
    notes: Sequence[str] = ()
    # For a placement on a user's own cluster, the fields of `stranded.analysis.Stranded`.
    stranded: Row | None = None


def run_cases(sweep: Sweep, cases: Sequence[int], workers: int = 0) -> Iterator[Outcome]:
    """Run the cases in parallel, and yield their outcomes in the order given.

    `workers=0` uses every core. Threads are enough, since the kernels release the GIL.
    """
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
    """Raise CancelledError if the caller of `run_cases` has stopped waiting for outcomes.

    A long case calls this regularly, so that Ctrl-C need not wait for its end.
    """
    if hasattr(_worker, "abandoned") and _worker.abandoned.is_set():
        raise CancelledError


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def package_checksum(file: str) -> int:
    """Return a checksum of every module in the folder that holds `file`.

    It goes into the key of Numba's cache, which otherwise notices changes only in the file of the
    cached function, not in the functions that it calls.
    """
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(file).parent.glob("*.py")))))
