"""The end of a run: saves what is left, gives the node back, and closes the row."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from cotenant.benchmark.run import LiveAttempt, Run
from cotenant.benchmark.steps.evidence import take_evidence
from cotenant.benchmark.steps.samples import store_samples
from cotenant.benchmark.steps.watchers import Watchers
from cotenant.common.errors import CotenantError
from cotenant.jobs.interruptions import Ending
from cotenant.jobs.teardown import end_attempt, give_node_back
from cotenant.kube.naming import COLLECTOR


def tear_down(run: Run, find_ending: Callable[[], Ending] = Ending) -> None:
    """`find_ending` is called last, since the run may be stopped during its teardown."""
    end_attempt(
        run.row,
        lambda number: _last_steps(LiveAttempt(run, number)),
        lambda: give_node_back(run.cluster, run.lease, run.plan, str(run.run_id)),
        lambda number: run.row.close(number, ending=find_ending()),
    )


def _last_steps(attempt: LiveAttempt) -> Iterator[Callable[[], object]]:
    yield partial(_prove_points, attempt)
    yield partial(_save_samples, attempt)
    yield lambda: Watchers(attempt).finish()
    for part in attempt.pods.parts:
        yield partial(attempt.keep_log, part)


def _prove_points(attempt: LiveAttempt) -> None:
    """Marking a run as failed skips that task, and its points would stay unproven for good."""
    with suppress(CotenantError):
        if attempt.measurements.has_points() and not attempt.measurements.has_evidence("after"):
            take_evidence(attempt.run, "after")


def _save_samples(attempt: LiveAttempt) -> None:
    if attempt.pods.is_running(COLLECTOR):
        with attempt.pods.agent(COLLECTOR) as collector:
            store_samples(attempt, collector)
