"""A grid of queue simulations."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath

from cotenant.errors import InputError
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.burst import metrics
from cotenant.planning.burst.checks import check_jobs, idle_options
from cotenant.planning.burst.grid import make_grid
from cotenant.planning.burst.point import Point
from cotenant.planning.burst.simulation import Run, load_kernel, simulate
from cotenant.planning.burst.workloads import Workloads
from cotenant.planning.sweep import Outcome, Row
from cotenant.planning.table import InputFile
from cotenant.spec.burst_options import BurstOptions
from cotenant.spec.identity import IDEAL_MODE

# Is given each case's number and its run, with the log of events, on the thread that ran it.
Observer = Callable[[int, Run], None]


class BurstSweep:
    def __init__(
        self,
        options: BurstOptions,
        jobs: InputFile | None,
        behaviours: Mapping[str, Behaviour],
        observer: Observer | None = None,
    ) -> None:
        if unknown := [mode for mode in options.mode if mode not in (IDEAL_MODE, *behaviours)]:
            raise InputError(f"nothing is known of how the mode {unknown[0]!r:.80} shares a GPU")
        workloads = Workloads(options, jobs)
        self._behaviours, self._observer = behaviours, observer
        self._points, left_out = make_grid(
            options, workloads, PurePath(jobs.name).name if jobs else None
        )
        of_file = workloads.file.notes if workloads.file else ()
        # Sentences for the user.
        self.notes = [
            *of_file,
            *left_out,
            *idle_options(options, self._points),
            *check_jobs(workloads, self._points),
        ]
        self.cases: Sequence[Row] = [point._asdict() for point in self._points]
        self._jobs = lru_cache(maxsize=2)(workloads.make)
        self._cost = lru_cache(maxsize=None)(self._cloud_cost)

    def load_kernel(self, on_compiling: Callable[[], None]) -> None:
        """Optional. On the main thread, Ctrl-C can interrupt the compiler."""
        load_kernel(self._points[0], on_compiling)

    def run(self, case: int) -> Outcome:
        point = self._points[case]
        # First, so that loading the kernel is not part of the time.
        cost_without_waiting = self._cost(point.without_waiting())
        began = time.thread_time()
        run = self._simulate(point, logs=self._observer is not None)
        figures = metrics.figures(run)
        seconds = time.thread_time() - began
        cost = (figures["total_cloud_cost"] or 0.0) + (figures["uncharged_trial_cost"] or 0.0)
        figures |= {
            "saving_pct": 100 * (1 - cost / cost_without_waiting) if cost_without_waiting else None,
            "jobs_per_s": round(point.total_jobs / seconds) if seconds else None,
        }
        if self._observer:
            self._observer(case, run)
        return Outcome(self.cases[case], figures)

    def _simulate(self, point: Point, logs: bool) -> Run:
        jobs = self._jobs(point.arrival_rate, point.cv_factor, point.fractional_pct)
        return simulate(jobs, point, self._behaviours.get(point.mode), logs)

    def _cloud_cost(self, point: Point) -> float:
        run = self._simulate(point, logs=False)
        return metrics.cloud_cost(run, metrics.fates(run))
