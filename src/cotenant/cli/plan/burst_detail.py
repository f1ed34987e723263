"""Writes or prints the detail of each run of `plan burst`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from cotenant.errors import InputError
from cotenant.planning.burst import history
from cotenant.planning.burst.simulation import Run
from cotenant.planning.sweep import stop_if_abandoned
from cotenant.report.formats import csv_text
from cotenant.stack.progress import say
from cotenant.whole_files import whole_file, write_whole

# A queue that grows without end has snapshots that grow with the square of the jobs.
MAX_SNAPSHOT_JOBS = 50_000_000
_TOTALS = ("pending", "queued", "reserved", "running", "finished")


@dataclass
class Detail:
    folder: Path | None
    events: bool
    snapshot: bool
    verbose: bool
    pauses: bool

    def __post_init__(self) -> None:
        if not self.folder:
            if self.events or self.snapshot:
                raise InputError("--events and --snapshot write files; name a folder with --log")
            return
        with self._writing():
            if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
                raise InputError(
                    f"--log: {self.folder} is there already; name a new or empty folder"
                )

    @property
    def is_wanted(self) -> bool:
        return bool(self.folder or self.verbose)

    def prepare(self, cases: int) -> None:
        if self.verbose and cases > 1:
            raise InputError(
                f"--verbose and --debug follow one run, and the grid has {cases}; "
                "use --log DIR --events"
            )
        if self.folder:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)

    def observe(self, case: int, run: Run) -> None:
        if self.folder:
            with self._writing():
                _write_columns(self.folder / f"{case}-jobs.csv", history.job_columns(run))
                if self.events:
                    _write_columns(self.folder / f"{case}-events.csv", history.event_columns(run))
                if self.snapshot:
                    _write_queues(self.folder / f"{case}-queue.csv", run)
        if self.verbose:
            self._replay(run)

    def finish(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if self.folder:
            numbered = [[case, *row.values()] for case, row in enumerate(rows)]
            text = csv_text(["case", *rows[0]], numbered)
            with self._writing():
                write_whole(self.folder / "results.csv", text)
            say(f"Wrote {self.folder.absolute()}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"--log: cannot write in {self.folder}: {error.strerror}") from None

    def _replay(self, run: Run) -> None:
        columns = history.event_columns(run)
        events = (
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
        queues = history.queues(run)
        for time, together in groupby(events, lambda event: event["time_h"]):
            for event in together:
                totals = "  ".join(f"{name} {event[name]}" for name in _TOTALS)
                what = f"{time:.6f} h  job {event['job']} {event['event']:<9}"
                print(f"{what}  cloud_cost {event['cloud_cost']:.3f}  {totals}", file=sys.stderr)
            if self.pauses:
                print(f"queue {next(queues)[1]}  (Enter: next, c: to the end)", file=sys.stderr)
                self.pauses = sys.stdin.readline().strip(" ").lower() not in ("", "c\n")


def _write_columns(path: Path, columns: history.Columns) -> None:
    table = pa.table({name: pa.array(cells, from_pandas=True) for name, cells in columns.items()})
    with whole_file(path) as file:
        file.write(f"{','.join(columns)}\n".encode())
        plain = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(table, file, plain)


def _write_queues(path: Path, run: Run) -> None:
    written = 0
    with whole_file(path) as file:
        file.write(b"time_h,queued,jobs\n")
        for time, queue in history.queues(run):
            stop_if_abandoned()
            if (written := written + len(queue)) > MAX_SNAPSHOT_JOBS:
                say(f"{path} ends at {time:g} h, at its limit of {MAX_SNAPSHOT_JOBS} jobs.")
                return
            file.write(f"{time},{len(queue)},{' '.join(map(str, queue))}\n".encode())
