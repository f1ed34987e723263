"""The waiting policies and queue orders: how long each job may wait, and where it queues."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cotenant.common.errors import InputError
from cotenant.planning.queueing.jobs import Flags, Floats, GridPoint, Jobs, hourly_price
from cotenant.planning.queueing.options import MAX_HOURS, OFF
from cotenant.planning.queueing.workloads import Stream

FILTER_CPU = "_filter_cpu"
# This is the default clip time. A job that may wait this long is taken to wait forever.
UNLIMITED_HOURS = 1e9
_POLICIES: dict[str, Callable[[float, Jobs], Floats]] = {
    "zero": lambda factor, jobs: np.zeros(len(jobs)),
    "infinite": lambda factor, jobs: np.full(len(jobs), MAX_HOURS),
    "constant": lambda factor, jobs: np.full(len(jobs), float(factor)),
    "linear_runtime": lambda factor, jobs: factor * jobs.runtime,
    "linear_cost": lambda factor, jobs: factor * jobs.cost,
    "linear_capacity": lambda factor, jobs: factor * jobs.whole_gpus,
    "quad_capacity": lambda factor, jobs: factor * jobs.whole_gpus**2,
    "log_capacity": lambda factor, jobs: factor * (1 + np.log2(jobs.whole_gpus.clip(0.5))),
    "linear_runtime_cap": lambda factor, jobs: ((factor - 1) * jobs.runtime).clip(1 / 12, 48),
    "linear_runtime_filter_cpu": lambda factor, jobs: (factor - 1) * jobs.runtime,
    "linear_cost_filter_cpu": lambda factor, jobs: factor * jobs.cost,
    "linear_capacity_filter_cpu": lambda factor, jobs: factor * jobs.whole_gpus,
}
_DESCENDING = {"lifo": "fifo", "ljf": "sjf", "lvjf": "svjf", "ldf": "edf", "lwf": "swf"}


class QueueEntries(NamedTuple):
    """When each job enters the queue, and when it times out.

    The entries are each job's first stay in the queue and then, under cloud first, each job's
    possible second stay.
    """

    entry: Floats
    timeout: Floats
    # These two are by job. A job that would not come back from the cloud returns at infinity.
    skips_queue: Flags
    returns_at: Floats


def factor_for_budget(policy: str, budget: float, jobs: Jobs) -> float:
    """Return the factor at which a policy's mean allowed wait is `budget` mean runtimes."""
    runtime, gpus = float(jobs.runtime.mean()), float(jobs.whole_gpus.mean())
    plain = policy.removesuffix(FILTER_CPU)
    if plain == "constant":
        return budget * runtime
    if plain == "linear_runtime":
        return budget + (plain != policy)
    if plain not in ("linear_cost", "linear_capacity"):
        raise InputError(f"a budget does not set the factor of {policy}; write {policy}-FACTOR")
    if not gpus:
        raise InputError(f"a budget cannot set the factor of {policy}: no job asks for a GPU")
    return budget / gpus * (runtime if plain == "linear_capacity" else 1)


def plan_queue_entries(jobs: Jobs, point: GridPoint) -> QueueEntries:
    """Work out how long each job may wait under a point's waiting policy."""
    is_filtered = (jobs.gpus == 0) & point.waiting_policy.endswith(FILTER_CPU)
    wait = np.where(is_filtered, 0.0, _policy_wait(jobs, point))
    longest = MAX_HOURS if point.clip_time == OFF else point.clip_time
    trial = point.long_job_thres
    if not point.is_cloud_first:
        timeout = jobs.arrival + wait.clip(0, longest)
        skips = is_filtered | (jobs.runtime < trial)
        return QueueEntries(jobs.arrival, timeout, skips, np.full(len(jobs), np.inf))
    back = jobs.arrival + trial
    second_wait = (point.preempt_cloud_ratio * (wait - trial)).clip(0, longest)
    return QueueEntries(
        np.concatenate([jobs.arrival, back]),
        np.concatenate([jobs.arrival, back + second_wait]),
        np.zeros(len(jobs), np.bool_),
        np.where(jobs.runtime > trial, back, np.inf),
    )


def queue_order(
    jobs: Jobs, queue_entries: QueueEntries, sched_alg: str
) -> np.typing.NDArray[np.intp]:
    """Return the entries' indexes from the queue's head to its tail. Ties go by time of entry."""

    def by_entry(values: Floats) -> Floats:
        return np.tile(values, len(queue_entries.entry) // len(jobs))

    keys: dict[str, Callable[[], Floats]] = {
        "fifo": lambda: queue_entries.entry,
        "sjf": lambda: by_entry(jobs.runtime),
        "svjf": lambda: by_entry(jobs.cost),
        "edf": lambda: queue_entries.timeout + by_entry(jobs.runtime),
        "evdf": lambda: keys["edf"]() * by_entry(jobs.whole_gpus),
        "swf": lambda: queue_entries.timeout,
        "svwf": lambda: queue_entries.timeout * by_entry(jobs.whole_gpus),
    }
    key = -keys[_DESCENDING[sched_alg]]() if sched_alg in _DESCENDING else keys[sched_alg]()
    if sched_alg == "lifo":
        key[len(jobs) :] = np.inf
    return np.lexsort((queue_entries.entry, key))


def _policy_wait(jobs: Jobs, point: GridPoint) -> Floats:
    """Return the hours that the policy lets each job wait, before any clipping."""
    if not (point.time_estimator_error and point.waiting_policy.endswith(FILTER_CPU)):
        return _POLICIES[point.waiting_policy](point.waiting_factor, jobs)
    error = Stream.ESTIMATES.of(point.seed).normal(0, point.time_estimator_error / 100, len(jobs))
    estimate = (jobs.runtime * (1 + error)).clip(0)
    return np.asarray(point.waiting_factor * hourly_price(jobs.gpus, jobs.cpus) * estimate)
