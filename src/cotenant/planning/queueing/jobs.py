"""The queue simulator's inputs: the jobs, and the settings of one run. Times are in hours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.common.errors import InputError
from cotenant.planning.queueing.options import OFF

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# What the cloud charges for one GPU, in CPUs.
_CPUS_PER_GPU_PRICE = 53

NEVER_RAN = "never ran"
NOT_COMPLETED = "did not complete (job_states is completed)"
# A job that reached its time limit has done all the work that it was allowed.
_COMPLETED = ("COMPLETED", "TIMEOUT", "PASS")


def hourly_price(gpus: Floats, cpus: Floats) -> Floats:
    """Return each job's hourly cloud price for its GPUs and CPUs, where one GPU costs 1.

    A job that asks for a fraction of a GPU rents a whole one.
    """
    return np.asarray(np.ceil(gpus) + cpus / _CPUS_PER_GPU_PRICE)


@dataclass(frozen=True)
class Jobs:
    """A list of jobs, as one array for each attribute."""

    arrival: Floats
    # The runtime without neighbours, on whole GPUs.
    runtime: Floats
    # A whole number, or a fraction of one GPU.
    gpus: Floats
    cpus: Floats
    nodes: Ints
    # The cost of running in the cloud, in GPU-hours.
    cost: Floats
    # The job's place in its file: a table's line or a JSON list's entry. It is 0 if generated.
    line: Ints

    @classmethod
    def of_gpus(cls, arrival: Floats, runtime: Floats, gpus: Floats, line: Ints) -> Self:
        """Return jobs that ask only for GPUs, and cost their GPU-hours in the cloud."""
        count = len(arrival)
        cost = np.ceil(gpus) * runtime
        return cls(arrival, runtime, gpus, np.zeros(count), np.ones(count, np.int64), cost, line)

    def __len__(self) -> int:
        return len(self.arrival)

    @property
    def whole_gpus(self) -> Floats:
        """Return the number of GPUs that each job asks for, rounded up to whole GPUs."""
        return np.ceil(self.gpus)

    @property
    def is_fraction(self) -> Flags:
        """Whether each job asks for a fraction of one GPU."""
        return (self.gpus > 0) & (self.gpus < 1)

    def take(self, rows: Ints) -> Self:
        """Return the jobs at these indexes."""
        return replace(
            self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)}
        )

    def by_arrival(self) -> Self:
        """Return the jobs sorted by arrival, keeping the order of simultaneous ones."""
        is_sorted = (np.diff(self.arrival) >= 0).all()
        return self if is_sorted else self.take(np.argsort(self.arrival, kind="stable"))


class JobFile(NamedTuple):
    """The jobs that were read from a file, with notes for the user on any that were left out."""

    # The name of the dataset that replays the file: jobs, philly or helios.
    form: str
    jobs: Jobs
    # Describes a place in the file for a message, given the line and our name for the column.
    where: Callable[[int, str], str]
    notes: Sequence[str] = ()


def has_completed(state: str) -> bool:
    """Tell whether a job's state, as Slurm or a trace spells it, counts as completed."""
    return state.strip().upper() in _COMPLETED


def notes_on_jobs(
    source: str, kept: int, left_out: Mapping[str, int], running: int = 0
) -> list[str]:
    """Return notes on the jobs left out, by cause, and on those still running.

    Raises InputError if no job is kept.
    """
    causes = "; ".join(f"{count} that {why}" for why, count in left_out.items() if count)
    if not kept:
        why = f"all its jobs are left out: {causes}" if causes else "it has no jobs"
        raise InputError(f"{source}: {why}")
    total = kept + sum(left_out.values())
    notes = [f"{source}: {kept} of its {total} jobs are simulated. Left out: {causes}."]
    unfinished = f"{source}: {running} of the jobs had not ended, and count with their time so far."
    return notes * bool(causes) + [unfinished] * bool(running)


class GridPoint(NamedTuple):
    """The settings of one simulation in a sweep, in the order in which its result lists them."""

    jobs_file: str | None
    dataset: str
    # The generator's options are None where the dataset does not use them.
    total_jobs: int
    job_runtime: float | None
    arrival_rate: float | None
    cv_factor: float | None
    fractional_pct: float
    seed: int
    mode: str
    cluster_size: int
    gpus_per_node: int
    cpus_per_node: int
    warmup_jobs: int
    waiting_policy: str
    waiting_factor: float
    waiting_budget: float | None
    sched_alg: str
    binpack_alg: str
    loop: int
    backfill: int
    clip_time: float
    predict_wait: int
    time_estimator_error: float
    max_queue_length: int
    long_job_thres: float
    preempt_cloud_ratio: float
    data_gravity: float

    @property
    def is_cloud_first(self) -> bool:
        """Whether a job that does not fit runs briefly in the cloud, and queues if unfinished."""
        return self.preempt_cloud_ratio > 0

    def without_waiting(self) -> "GridPoint":
        """Return these settings with no waiting: a job starts at once or goes to the cloud.

        Savings are measured against this baseline.
        """
        return self._replace(
            waiting_policy="zero",
            waiting_factor=0.0,
            waiting_budget=None,
            clip_time=OFF,
            predict_wait=0,
            time_estimator_error=0.0,
            max_queue_length=OFF,
            long_job_thres=OFF,
            preempt_cloud_ratio=OFF,
        )
