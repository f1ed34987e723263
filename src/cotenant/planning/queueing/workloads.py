"""The jobs of a queueing sweep, which are replayed from a file or drawn at random."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.queueing.job_files import read_jobs
from cotenant.planning.queueing.jobs import Floats, Jobs
from cotenant.planning.queueing.options import BurstOptions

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
    """The independent streams of random numbers, one for each purpose.

    With separate streams, changing one option leaves the other random draws as they were.
    """

    GAPS = 0
    RUNTIMES = 1
    SIZES = 2
    FRACTIONS = 3
    ESTIMATES = 4

    def of(self, seed: int) -> np.random.Generator:
        """Return this stream's generator for a seed."""
        return np.random.default_rng([seed, self.value])


class Workloads:
    """The source of a sweep's jobs, which replays a file or draws them at random.

    Constructing it reads the file, and checks that the `dataset` option suits it.
    """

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
                users = ", ".join(
                    dataset for dataset, used in _OPTIONS_USED.items() if name in used
                )
                raise InputError(f"{name} is for the datasets {users}; this is {self.dataset}")
        # Every simulation starts from these jobs. `make` sets their arrivals and GPU fractions.
        self.sizes = self._sizes()

    def make(self, rate: float | None, cv: float | None, fractional_pct: float) -> Jobs:
        """Return the jobs for one simulation, with arrivals and GPU fractions drawn as needed.

        `rate` is in jobs an hour, or None to keep the file's arrivals. `cv` is the coefficient of
        variation of the gaps. `fractional_pct` percent of the one-GPU jobs ask for a fraction.
        """
        jobs = self.sizes
        if rate is not None:
            jobs = replace(jobs, arrival=self._arrivals(rate, cv or 1.0))
        if fractional_pct:
            random = Stream.FRACTIONS.of(self._options.seed)
            is_fraction = (jobs.gpus == 1) & (jobs.nodes == 1)
            is_fraction &= random.random(len(jobs)) < fractional_pct / 100
            fractions = random.choice(self._options.fractions, len(jobs))
            jobs = replace(jobs, gpus=np.where(is_fraction, fractions, jobs.gpus))
        return jobs

    def where(self, job: int, column: str) -> str:
        """Describe where a job's value is in its file, for a message."""
        if self.file is None:
            return f"generated job {job}"
        return self.file.where(int(self.sizes.line[job]), column)

    def _sizes(self) -> Jobs:
        """Draw or read the jobs' GPU counts and runtimes, which all simulations of a sweep share.

        `make` adds any generated arrivals.
        """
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
        """Draw arrival times whose gaps follow a gamma distribution."""
        shape = 1 / cv**2
        gaps = Stream.GAPS.of(self._options.seed).gamma(shape, 1 / (shape * rate), len(self.sizes))
        gaps[0] = 0
        return np.cumsum(gaps)


def unused_options(dataset: str) -> set[str]:
    """Return the options for generating jobs, such as `arrival_rate`, that a dataset ignores."""
    return {*GENERATOR_OPTIONS} - {*_OPTIONS_USED.get(dataset, ())}
