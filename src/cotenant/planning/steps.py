"""The work of a sweep DAG's tasks: split the cases into batches, and run one batch."""

import logging
import time
from typing import NamedTuple

from cotenant.common.errors import CotenantError
from cotenant.planning.simulations import case_record, sweep_of
from cotenant.planning.store.simulations import SimulationRow
from cotenant.planning.sweep import run_cases
from cotenant.warehouse.reading import Row

logger = logging.getLogger(__name__)
# Results are written at most this often, since a write can take longer than a short case.
_WRITE_EVERY_S = 1


class Batch(NamedTuple):
    """The cases `range(first, cases, step)` of a sweep, which one task runs on `workers` cores.

    Neighbouring cases take about equally long, so a strided slice balances the run time.
    """

    first: int
    step: int
    cases: int
    workers: int


def partition_cases(cases: int, most_batches: int, workers: int) -> list[Batch]:
    """Split a sweep's cases into at most `most_batches` batches of nearly equal size."""
    count = min(cases, most_batches)
    return [Batch(first, count, cases, workers) for first in range(count)]


def run_batch(row: SimulationRow, batch: Batch) -> None:
    """Run and store the batch's cases that are not stored yet, so that a retry resumes."""
    assigned, stored = range(batch.first, batch.cases, batch.step), row.stored_cases()
    missing = [case for case in assigned if case not in stored]
    logger.info("%d of this batch's %d cases are missing", len(missing), len(assigned))
    if not missing:
        return
    row.reopen()
    planned = row.as_planned()
    sweep = sweep_of(planned)
    if len(sweep.cases) != batch.cases:
        raise CotenantError("Another version of cotenant began this sweep; trigger a new one")
    unsaved, written_at = list[Row](), -float("inf")
    try:
        for case, outcome in zip(missing, run_cases(sweep, missing, batch.workers), strict=True):
            unsaved.append(case_record(planned, case, outcome))
            if time.monotonic() - written_at >= _WRITE_EVERY_S:
                row.add_cases(unsaved)
                unsaved, written_at = [], time.monotonic()
    finally:
        row.add_cases(unsaved)
