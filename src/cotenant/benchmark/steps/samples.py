"""Moves the collector's samples into the warehouse while a run goes on."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cotenant.benchmark.metrics.pod_output import parse_samples
from cotenant.benchmark.run import RunAttempt
from cotenant.common.errors import CotenantError
from cotenant.kube.agents import Agent
from cotenant.kube.pods import COLLECTOR

logger = logging.getLogger(__name__)
_STORE_EVERY_S = 15


def store_samples(attempt: RunAttempt, collector: Agent) -> None:
    """Store the collector's new samples, and update the points' energy and flags from them."""
    stored = attempt.artifacts.names()
    for file in collector.call("seal")["files"]:
        if (name := f"samples/{file['name']}") not in stored:
            content = collector.fetch(file)
            attempt.measurements.add_samples(list(parse_samples(content, name)))
            attempt.save_if_possible("samples", name, content)
    plan, telemetry = attempt.plan, attempt.measurements.telemetry
    if plan.on_gpu:
        telemetry.fill_in_energy()
    for level, reason in telemetry.flag_other_work(plan.params.tenants, plan.usable_cores):
        logger.warning("%s is excluded: %s", level.phase, reason)


def periodic_sample_store(attempt: RunAttempt, collector: Agent) -> Callable[[], None]:
    """Return a function to call during a long wait, which stores the samples every 15 seconds.

    It does nothing on a CPU site, where that work would take time from the measured cores.
    """
    due = time.monotonic() + _STORE_EVERY_S

    def store_if_due() -> None:
        nonlocal due
        if attempt.plan.on_gpu and time.monotonic() > due:
            try:
                store_samples(attempt, collector)
            except CotenantError as error:  # This must not fail the point being measured.
                logger.warning("The samples could not be fetched: %s", error)
            due = time.monotonic() + _STORE_EVERY_S

    return store_if_due


@contextmanager
def sampling(attempt: RunAttempt) -> Iterator[Callable[[], None]]:
    """Connect to the collector, and yield the function of `periodic_sample_store`."""
    with attempt.pods.agent(COLLECTOR) as collector:
        yield periodic_sample_store(attempt, collector)
