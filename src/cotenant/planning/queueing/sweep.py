"""The queueing sweep, which checks the jobs and simulates them at each point of a grid.

A point is one combination of the options. The grid has them all, less those that are filtered out
or not allowed.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from pathlib import PurePath
from typing import Any

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.common.validation import match_name
from cotenant.config.identity import IDEAL_MODE
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.queueing import metrics
from cotenant.planning.queueing.jobs import Flags, GridPoint, Jobs
from cotenant.planning.queueing.options import (
    DEFAULT_FACTOR,
    NAMED_FILTERS,
    OFF,
    PACKING_RULES,
    QUEUE_ORDERS,
    WAITING_POLICIES,
    BurstOptions,
    Condition,
    read_rule,
    split_policy,
)
from cotenant.planning.queueing.simulation import (
    CPU_PARTS,
    FILTER_CPU,
    UNLIMITED_HOURS,
    Pieces,
    QueueRun,
    cut_into_pieces,
    factor_for_budget,
    load_kernel,
    simulate,
)
from cotenant.planning.queueing.workloads import (
    GENERATOR_OPTIONS,
    Workloads,
)
from cotenant.planning.sweep import Outcome, Row

_MAX_PIECES = 50_000_000

MAX_COMBINATIONS = 100_000
MAX_POINTS = 10_000
MAX_SIMULATED_JOBS = 5 * 10**9
_POLICY_FIELDS = ("waiting_policy", "waiting_factor", "waiting_budget")
_NAMES = {
    "waiting_policy": WAITING_POLICIES,
    "sched_alg": QUEUE_ORDERS,
    "binpack_alg": PACKING_RULES,
}
_TEXTUAL = ("mode", *_NAMES)
_NUMERIC = [name for name in GridPoint._fields if name not in (*_TEXTUAL, "jobs_file", "dataset")]
# Starburst's scripts write this for a queue without a limit.
_NO_QUEUE_LIMIT = 1_000_000
_Policy = tuple[str, float, float | None]

# An observer gets each case's number and its run with the event log, on the case's thread.
Observer = Callable[[int, QueueRun], None]


class BurstSweep:
    """All the simulations of a queueing sweep, one for each combination of the options.

    Constructing it reads and validates all the input.
    """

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
        file_notes = workloads.file.notes if workloads.file else ()
        # Notes for the user on what was left out, and on results that are easy to misread.
        self.notes = [
            *file_notes,
            *left_out,
            *_unused_option_notes(options, self._points),
            *_check_jobs(workloads, self._points),
        ]
        self.cases: Sequence[Row] = [point._asdict() for point in self._points]
        self._jobs = lru_cache(maxsize=2)(workloads.make)
        self._cost = lru_cache(maxsize=None)(self._cloud_cost)

    def load_kernel(self, on_compiling: Callable[[], None]) -> None:
        """Load or compile the Numba event loop now, rather than in the first simulation.

        This is optional. Called on the main thread, it lets Ctrl-C interrupt the compiler.
        """
        load_kernel(self._points[0], on_compiling)

    def run(self, case: int) -> Outcome:
        """Run the simulation with index `case`, and return its metrics.

        They include the cloud cost that it saves, compared with jobs that never wait.
        """
        point = self._points[case]
        # The baseline runs first, so that loading the kernel is not part of the time measured.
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

    def _simulate(self, point: GridPoint, logs: bool) -> QueueRun:
        jobs = self._jobs(point.arrival_rate, point.cv_factor, point.fractional_pct)
        return simulate(jobs, point, self._behaviours.get(point.mode), logs)

    def _cloud_cost(self, point: GridPoint) -> float:
        run = self._simulate(point, logs=False)
        return metrics.cloud_cost(run, metrics.job_outcomes(run))


def make_grid(
    options: BurstOptions, workloads: Workloads, jobs_file: str | None
) -> tuple[list[GridPoint], list[str]]:
    """Return the settings of each simulation, and notes on the combinations that were left out."""
    axes = _axes(options, workloads, jobs_file)
    if (combinations := math.prod(map(len, axes.values()))) > MAX_COMBINATIONS:
        raise InputError(
            f"the options have {combinations} combinations, past the limit of {MAX_COMBINATIONS}"
        )
    wanted = list(_filtered(_combine(axes), options))
    reasons = Counter(reason for point in wanted if (reason := _why_invalid(point)))
    points = [point for point in wanted if not _why_invalid(point)]
    if not points:
        why = "; ".join(reasons) or f"none of the {combinations} combinations passes the filters"
        raise InputError(f"there is nothing to simulate: {why}")
    most = min(MAX_POINTS, MAX_SIMULATED_JOBS // len(workloads.sizes))
    if len(points) > most:
        raise InputError(
            f"the grid has {len(points)} points, past the limit of {most} "
            f"for {len(workloads.sizes)} jobs; shorten a list or add a filter"
        )
    notes = [f"Left out {count} of {len(wanted)} points: {why}." for why, count in reasons.items()]
    if len(wanted) < combinations:
        notes.insert(0, f"The filters keep {len(wanted)} of {combinations} combinations.")
    return points, notes


def _check_jobs(workloads: Workloads, points: Sequence[GridPoint]) -> list[str]:
    """Check the jobs against every simulation's settings, and return caveats for the user.

    Raises InputError if the jobs are too few or span too many nodes, or if one would wait forever.
    """
    jobs, first = workloads.sizes, points[0]
    _check_warmup(len(jobs), first.warmup_jobs)
    pieces = cut_into_pieces(jobs, first.gpus_per_node)
    largest = max(point.cluster_size for point in points)
    if pieces.number[pieces.number <= largest].sum() > _MAX_PIECES:
        raise InputError(f"the jobs span more than {_MAX_PIECES} nodes in all, which is the limit")
    if endless := [point for point in points if _waits_forever(point)]:
        point = min(endless, key=lambda point: point.cluster_size)
        if (too_large := _never_fit(pieces, point)).any():
            raise InputError(
                f"{_describe_first(workloads, pieces, too_large, point)}, so under the policy "
                "infinite it would wait for ever. Set clip_time, or enlarge the cluster"
            )
    notes = list(_option_caveats(jobs, points))
    smallest = min(points, key=lambda point: point.cluster_size)
    if (too_large := _never_fit(pieces, smallest)).any():
        notes.append(
            f"{too_large.sum()} of {len(jobs)} jobs can run only in the cloud at cluster_size "
            f"{smallest.cluster_size}. Each waits out its time first, and without loop holds up "
            "the jobs behind it, which can multiply the cost. The first is "
            f"{_describe_first(workloads, pieces, too_large, smallest)}."
        )
    if (uneven := jobs.whole_gpus % jobs.nodes > 0).any():
        notes.append(
            f"The GPUs of {uneven.sum()} jobs do not divide evenly among their nodes, and the rest "
            f"is counted but not held. See {workloads.where(int(uneven.argmax()), 'gpus')}."
        )
    return notes


def _unused_option_notes(options: BurstOptions, points: Sequence[GridPoint]) -> Iterator[str]:
    """Yield a note for each option that is set but has no effect on any simulation of the sweep."""
    has_factor = any(point.waiting_policy not in ("zero", "infinite") for point in points)
    is_read = {
        "fractions": (any(options.fractional_pct), "fractional_pct"),
        "waiting_factor": (has_factor, "a policy other than zero and infinite"),
        "waiting_budget": (has_factor, "a policy other than zero and infinite"),
    }
    for name, (read, needed) in is_read.items():
        if not read and getattr(options, name) != BurstOptions.model_fields[name].default:
            yield f"{name} has no effect without {needed}."


def _check_warmup(count: int, warmup: int) -> None:
    """Raise InputError unless two or more jobs remain with `warmup` left out at each end."""
    if count < 2:
        raise InputError("there is only one job; a simulation needs at least two")
    if count <= 2 * warmup + 1:
        raise InputError(
            f"warmup_jobs leaves out {warmup} jobs at each end, and there are only {count}. "
            f"Give at most {(count - 2) // 2}, such as --warmup-jobs {count // 20}"
        )


def _waits_forever(point: GridPoint) -> bool:
    """Tell whether jobs wait without any limit under this point's settings."""
    is_clipped = point.clip_time != OFF and point.clip_time < UNLIMITED_HOURS
    return point.waiting_policy == "infinite" and not is_clipped


def _never_fit(pieces: Pieces, point: GridPoint) -> Flags:
    """Return which jobs would not fit into the simulated cluster even if it were empty."""
    short = pieces.too_large(point.cluster_size, point.gpus_per_node, point.cpus_per_node)
    return np.asarray(np.logical_or.reduce(list(short.values())))


def _describe_first(
    workloads: Workloads, pieces: Pieces, too_large: Flags, point: GridPoint
) -> str:
    """Describe the first job that can never fit: where it is in its file, and what it needs."""
    job = int(too_large.argmax())
    short = pieces.too_large(point.cluster_size, point.gpus_per_node, point.cpus_per_node)
    column = next(name for name in short if short[name][job])
    needs = {
        "gpus": f"{pieces.size[job]} GPUs on a node of {point.gpus_per_node}",
        "cpus": f"{pieces.cpus[job] / CPU_PARTS:g} CPUs on a node of {point.cpus_per_node}",
        "nodes": f"{pieces.number[job]} nodes of {point.cluster_size}",
    }[column]
    if column == "nodes" and workloads.sizes.nodes[job] == 1:
        column = "gpus"
    return f"{workloads.where(job, column)}: the job needs {needs}"


def _option_caveats(jobs: Jobs, points: Sequence[GridPoint]) -> Iterator[str]:
    """Yield notes on combinations of options whose results are easy to misread."""
    if any(p.time_estimator_error and not p.waiting_policy.endswith(FILTER_CPU) for p in points):
        yield f"time_estimator_error changes only the {FILTER_CPU} policies."
    estimated = {p.waiting_policy for p in points if p.time_estimator_error}
    if changed := sorted(
        estimated & {f"linear_{basis}{FILTER_CPU}" for basis in ("runtime", "capacity")}
    ):
        yield (
            f"With any time_estimator_error, {' and '.join(changed)} waits by estimated cost, as "
            "in Starburst. That is another policy: compare it with no error of 0, and no budget."
        )
    if any(point.is_cloud_first for point in points):
        yield (
            "The saving counts every cloud trial. The cloud cost is Starburst's, which lists the "
            "trials of jobs that end in the cloud apart, as uncharged_trial_cost."
        )
    asks_for_fractions = any(point.fractional_pct for point in points) or jobs.is_fraction.any()
    if not asks_for_fractions and any(point.mode != IDEAL_MODE for point in points):
        yield "No job asks for a fraction of a GPU, so modes change nothing; see fractional_pct."


def _axes(options: BurstOptions, workloads: Workloads, jobs_file: str | None) -> dict[str, Any]:
    """Return, for each setting, the list of values that the sweep combines.

    A waiting policy, its factor and its budget vary together, so they count as one setting.
    """
    given = options.model_dump() | {
        **{name: None for name in GENERATOR_OPTIONS if name not in workloads.options_used},
        "jobs_file": jobs_file,
        "dataset": workloads.dataset,
        "total_jobs": len(workloads.sizes),
        "waiting_policy": _policies(options, workloads),
    }
    names = [name for name in GridPoint._fields if name not in _POLICY_FIELDS[1:]]
    return {name: given[name] if isinstance(given[name], list) else [given[name]] for name in names}


def _combine(axes: dict[str, Any]) -> Iterator[GridPoint]:
    index = list(axes).index("waiting_policy")
    for values in product(*axes.values()):
        yield GridPoint._make((*values[:index], *values[index], *values[index + 1 :]))


def _policies(options: BurstOptions, workloads: Workloads) -> list[_Policy]:
    """Return the waiting policies to simulate, each as its name, factor and budget.

    The factor scales the allowed wait. The budget is the mean allowed wait, in mean runtimes, from
    which the factor was derived, or None if it was not.
    """
    written = [split_policy(policy) for policy in options.waiting_policy]
    budgets = options.waiting_budget
    if (options.waiting_factor or budgets) and all(factor is not None for _, factor in written):
        raise InputError(
            "waiting_factor and waiting_budget are for policies written without a factor, "
            "and each of these has its own"
        )
    factors = options.waiting_factor or ([] if budgets else [DEFAULT_FACTOR])
    policies: list[_Policy] = []
    for name, factor in written:
        if name in ("zero", "infinite"):
            policies.append((name, 0.0, None))
        elif factor is not None:
            policies.append((name, factor, None))
        else:
            policies += [(name, factor, None) for factor in factors]
            policies += [(name, factor_for_budget(name, b, workloads.sizes), b) for b in budgets]
    return list(dict.fromkeys(policies))


def _filtered(points: Iterator[GridPoint], options: BurstOptions) -> Iterator[GridPoint]:
    """Yield the combinations of settings that pass `filter_name`, `include` and `exclude`."""
    named = _parse_rules(NAMED_FILTERS.get(options.filter_name, []), options)
    include, exclude = (
        _parse_rules(options.include, options),
        _parse_rules(options.exclude, options),
    )
    for point in points:
        is_unlimited = point.max_queue_length >= _NO_QUEUE_LIMIT
        as_named = point._replace(max_queue_length=OFF) if is_unlimited else point
        if (
            (not named or _meets(as_named, named))
            and (not include or _meets(point, include))
            and not (exclude and _meets(point, exclude))
        ):
            yield point


def _parse_rules(texts: Sequence[str], options: BurstOptions) -> list[list[Condition]]:
    """Parse filter rules, and refuse unknown names, which would silently match nothing."""
    rules = [read_rule(text, _NUMERIC, _TEXTUAL) for text in texts]
    valid = {**_NAMES, "mode": options.mode}
    for condition in (
        condition for rule in rules for condition in rule if condition.setting in valid
    ):
        match_name(condition.setting, condition.value, valid[condition.setting])
    return rules


def _meets(point: GridPoint, rules: list[list[Condition]]) -> bool:
    """Tell whether one simulation's settings meet every condition of at least one filter rule."""
    settings = point._asdict()
    return any(all(condition.holds(settings) for condition in rule) for rule in rules)


def _why_invalid(point: GridPoint) -> str | None:
    """Return why one simulation's settings cannot be combined, or None if they can."""
    if point.loop and point.backfill:
        return "backfill is not allowed with loop"
    if point.is_cloud_first and point.long_job_thres <= 0:
        return "preempt_cloud_ratio needs a long_job_thres above 0"
    return None
