"""One task's part of a sweep."""

import logging
import time
from typing import NamedTuple

from cotenant.common.errors import CotenantError
from cotenant.planning.simulations import Record, case_record, sweep_of
from cotenant.planning.store.simulations import SimulationRow
from cotenant.planning.sweep import run_cases

logger = logging.getLogger(__name__)
# Cases that end sooner after a write wait for the next one, which may cost more than they did.
_WRITE_EVERY_S = 1


class Batch(NamedTuple):
    """Every so-manieth case, since neighbours in a grid take about equally long."""

    first: int
    step: int
    cases: int
    workers: int


def deal(cases: int, most_batches: int, workers: int) -> list[Batch]:
    count = min(cases, most_batches)
    return [Batch(first, count, cases, workers) for first in range(count)]


def run_batch(row: SimulationRow, batch: Batch) -> None:
    own, stored = range(batch.first, batch.cases, batch.step), row.stored_cases()
    missing = [case for case in own if case not in stored]
    logger.info("%d of this batch's %d cases are missing", len(missing), len(own))
    if not missing:
        return
    row.reopen()
    planned = row.as_planned()
    sweep = sweep_of(planned)
    if len(sweep.cases) != batch.cases:
        raise CotenantError("Another version of cotenant began this sweep; trigger a new one")
    ended, written_at = list[Record](), -float("inf")
    try:
        for case, outcome in zip(missing, run_cases(sweep, missing, batch.workers), strict=True):
            ended.append(case_record(planned, case, outcome))
            if time.monotonic() - written_at >= _WRITE_EVERY_S:
                row.add_cases(ended)
                ended, written_at = [], time.monotonic()
    finally:
        row.add_cases(ended)
