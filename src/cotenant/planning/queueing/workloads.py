"""Makes a grid point's jobs: a file replayed, or jobs drawn at random.

How long each job may wait, and where it stands in the queue.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.queueing.job_files import read_jobs
from cotenant.planning.queueing.jobs import Flags, Floats, Jobs, Point, hourly_price
from cotenant.planning.queueing.options import MAX_HOURS, OFF, BurstOptions

_SYNTHETIC_GPUS = {1.0: 0.7, 2.0: 0.15, 4.0: 0.1, 8.0: 0.05}
_FORM_NEEDED = {"philly_gen": "philly", "gen_gpu": "philly", "helios_gen": "helios"}
_FORM_NAMES = {
    "jobs": "a list of jobs",
    "philly": "Philly's cluster_job_log",
    "helios": "Helios's cluster_log.csv",
}
_DRAWN = ("arrival_rate", "cv_factor", "total_jobs")
GENERATOR_OPTIONS = (*_DRAWN, "job_runtime")
_OPTIONS_USED = {
    "synthetic": GENERATOR_OPTIONS,
    "philly_gen": _DRAWN,
    "helios_gen": _DRAWN,
    "gen_gpu": ("arrival_rate", "total_jobs", "job_runtime"),
}


class Stream(IntEnum):
    """Each has its own random numbers, so that grid points differ only in what they vary."""

    GAPS = 0
    RUNTIMES = 1
    SIZES = 2
    FRACTIONS = 3
    ESTIMATES = 4

    def of(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value])


class Workloads:
    def __init__(self, options: BurstOptions, file: InputFile | None) -> None:
        self._options = options
        completed_only, as_helios = options.job_states == "completed", "helios" in options.dataset
        self.file = read_jobs(file, completed_only, as_helios) if file else None
        recognised = self.file.form if self.file else "synthetic"
        self.dataset = recognised if options.dataset == "auto" else options.dataset
        needed = _FORM_NEEDED.get(self.dataset, self.dataset)
        if needed != recognised:
            wanted = _FORM_NAMES.get(needed, "no file")
            given = f"{file.name} is {_FORM_NAMES[recognised]}" if file else "none is given"
            raise InputError(f"the dataset {self.dataset} takes {wanted} as jobs, but {given}")
        self.options_used = _OPTIONS_USED.get(self.dataset, ())
        for name in GENERATOR_OPTIONS:
            is_set = getattr(options, name) != BurstOptions.model_fields[name].default
            if is_set and name not in self.options_used:
                users = ", ".join(each for each, used in _OPTIONS_USED.items() if name in used)
                raise InputError(f"{name} is for the datasets {users}; this is {self.dataset}")
        # Arrivals apart, these are the jobs of every grid point.
        self.sizes = self._sizes()

    def make(self, rate: float | None, cv: float | None, fractional_pct: float) -> Jobs:
        jobs = self.sizes
        if rate is not None:
            jobs = replace(jobs, arrival=self._arrivals(rate, cv or 1.0))
        if fractional_pct:
            random = Stream.FRACTIONS.of(self._options.seed)
            asks = (jobs.gpus == 1) & (jobs.nodes == 1)
            asks &= random.random(len(jobs)) < fractional_pct / 100
            fractions = random.choice(self._options.fractions, len(jobs))
            jobs = replace(jobs, gpus=np.where(asks, fractions, jobs.gpus))
        return jobs

    def where(self, job: int, column: str) -> str:
        if self.file is None:
            return f"generated job {job}"
        return self.file.where(int(self.sizes.line[job]), column)

    def _sizes(self) -> Jobs:
        count, seed = self._options.total_jobs, self._options.seed
        random = Stream.SIZES.of(seed)
        if self.file is None:
            gpus = random.choice(list(_SYNTHETIC_GPUS), count, p=list(_SYNTHETIC_GPUS.values()))
            lines = np.zeros(count, np.int64)
        elif self.options_used:
            drawn = self.file.jobs.take(random.integers(len(self.file.jobs), size=count))
            if "job_runtime" not in self.options_used:
                return drawn
            gpus, lines = drawn.gpus, drawn.line
        else:
            return self.file.jobs
        runtime = Stream.RUNTIMES.of(seed).exponential(self._options.job_runtime, count)
        return Jobs.of_gpus(np.zeros(count), runtime, gpus, lines)

    def _arrivals(self, rate: float, cv: float) -> Floats:
        shape = 1 / cv**2
        gaps = Stream.GAPS.of(self._options.seed).gamma(shape, 1 / (shape * rate), len(self.sizes))
        gaps[0] = 0
        return np.cumsum(gaps)


def unused_options(dataset: str) -> set[str]:
    return {*GENERATOR_OPTIONS} - {*_OPTIONS_USED.get(dataset, ())}


FILTER_CPU = "_filter_cpu"
# The default clip time: a job that may wait so long waits for good.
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


class Stays(NamedTuple):
    """Each job's first stay in the queue; then, under cloud first, each job's possible second."""

    entry: Floats
    timeout: Floats
    # These two are by job. A job that would not come back from the cloud returns at infinity.
    skips_queue: Flags
    returns_at: Floats


def factor_for_budget(policy: str, budget: float, jobs: Jobs) -> float:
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


def plan_stays(jobs: Jobs, point: Point) -> Stays:
    is_filtered = (jobs.gpus == 0) & point.waiting_policy.endswith(FILTER_CPU)
    wait = np.where(is_filtered, 0.0, _policy_wait(jobs, point))
    longest = MAX_HOURS if point.clip_time == OFF else point.clip_time
    trial = point.long_job_thres
    if not point.is_cloud_first:
        timeout = jobs.arrival + wait.clip(0, longest)
        skips = is_filtered | (jobs.runtime < trial)
        return Stays(jobs.arrival, timeout, skips, np.full(len(jobs), np.inf))
    back = jobs.arrival + trial
    second_wait = (point.preempt_cloud_ratio * (wait - trial)).clip(0, longest)
    return Stays(
        np.concatenate([jobs.arrival, back]),
        np.concatenate([jobs.arrival, back + second_wait]),
        np.zeros(len(jobs), np.bool_),
        np.where(jobs.runtime > trial, back, np.inf),
    )


def queue_order(jobs: Jobs, stays: Stays, sched_alg: str) -> np.typing.NDArray[np.intp]:
    """The stays, from the queue's head to its tail. Of equals, the first to enter is first."""

    def by_stay(values: Floats) -> Floats:
        return np.tile(values, len(stays.entry) // len(jobs))

    keys: dict[str, Callable[[], Floats]] = {
        "fifo": lambda: stays.entry,
        "sjf": lambda: by_stay(jobs.runtime),
        "svjf": lambda: by_stay(jobs.cost),
        "edf": lambda: stays.timeout + by_stay(jobs.runtime),
        "evdf": lambda: keys["edf"]() * by_stay(jobs.whole_gpus),
        "swf": lambda: stays.timeout,
        "svwf": lambda: stays.timeout * by_stay(jobs.whole_gpus),
    }
    key = -keys[_DESCENDING[sched_alg]]() if sched_alg in _DESCENDING else keys[sched_alg]()
    if sched_alg == "lifo":
        key[len(jobs) :] = np.inf
    return np.lexsort((stays.entry, key))


def _policy_wait(jobs: Jobs, point: Point) -> Floats:
    if not (point.time_estimator_error and point.waiting_policy.endswith(FILTER_CPU)):
        return _POLICIES[point.waiting_policy](point.waiting_factor, jobs)
    error = Stream.ESTIMATES.of(point.seed).normal(0, point.time_estimator_error / 100, len(jobs))
    estimate = (jobs.runtime * (1 + error)).clip(0)
    return np.asarray(point.waiting_factor * hourly_price(jobs.gpus, jobs.cpus) * estimate)
