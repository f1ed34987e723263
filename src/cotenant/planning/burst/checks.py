"""Refuses jobs that a grid cannot simulate, and notes what would surprise in its results."""

from collections.abc import Iterator, Sequence

import numpy as np

from cotenant.errors import InputError
from cotenant.planning.burst.demands import CPU_PARTS, Pieces, cut_into_pieces
from cotenant.planning.burst.jobs import Flags, Jobs
from cotenant.planning.burst.point import Point
from cotenant.planning.burst.waiting import FILTER_CPU, UNLIMITED_HOURS
from cotenant.planning.burst.workloads import Workloads
from cotenant.spec.burst_options import OFF, BurstOptions
from cotenant.spec.identity import IDEAL_MODE

MAX_PIECES = 50_000_000


def check_jobs(workloads: Workloads, points: Sequence[Point]) -> list[str]:
    """Gives the notes."""
    jobs, first = workloads.sizes, points[0]
    _check_warmup(len(jobs), first.warmup_jobs)
    pieces = cut_into_pieces(jobs, first.gpus_per_node)
    largest = max(point.cluster_size for point in points)
    if pieces.number[pieces.number <= largest].sum() > MAX_PIECES:
        raise InputError(f"the jobs span more than {MAX_PIECES} nodes in all, which is the limit")
    if endless := [point for point in points if _waits_for_good(point)]:
        point = min(endless, key=lambda each: each.cluster_size)
        if (misfits := _never_fit(pieces, point)).any():
            raise InputError(
                f"{_describe_first(workloads, pieces, misfits, point)}, so under the policy "
                "infinite it would wait for ever. Set clip_time, or enlarge the cluster"
            )
    notes = list(_surprises(jobs, points))
    smallest = min(points, key=lambda each: each.cluster_size)
    if (misfits := _never_fit(pieces, smallest)).any():
        notes.append(
            f"{misfits.sum()} of {len(jobs)} jobs can run only in the cloud at cluster_size "
            f"{smallest.cluster_size}. Each waits out its time first, and without loop holds up "
            "the jobs behind it, which can multiply the cost. The first is "
            f"{_describe_first(workloads, pieces, misfits, smallest)}."
        )
    if (uneven := jobs.whole_gpus % jobs.nodes > 0).any():
        notes.append(
            f"The GPUs of {uneven.sum()} jobs do not divide evenly among their nodes, and the rest "
            f"is counted but not held. See {workloads.where(int(uneven.argmax()), 'gpus')}."
        )
    return notes


def idle_options(options: BurstOptions, points: Sequence[Point]) -> Iterator[str]:
    """Notes on options that are set, but that no point reads."""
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
    if count < 2:
        raise InputError("there is only one job; a simulation needs at least two")
    if count <= 2 * warmup + 1:
        raise InputError(
            f"warmup_jobs leaves out {warmup} jobs at each end, and there are only {count}. "
            f"Give at most {(count - 2) // 2}, such as --warmup-jobs {count // 20}"
        )


def _waits_for_good(point: Point) -> bool:
    is_clipped = point.clip_time != OFF and point.clip_time < UNLIMITED_HOURS
    return point.waiting_policy == "infinite" and not is_clipped


def _never_fit(pieces: Pieces, point: Point) -> Flags:
    short = pieces.too_large(point.cluster_size, point.gpus_per_node, point.cpus_per_node)
    return np.asarray(np.logical_or.reduce(list(short.values())))


def _describe_first(workloads: Workloads, pieces: Pieces, misfits: Flags, point: Point) -> str:
    job = int(misfits.argmax())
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


def _surprises(jobs: Jobs, points: Sequence[Point]) -> Iterator[str]:
    if any(p.time_estimator_error and not p.waiting_policy.endswith(FILTER_CPU) for p in points):
        yield f"time_estimator_error changes only the {FILTER_CPU} policies."
    estimated = {p.waiting_policy for p in points if p.time_estimator_error}
    if changed := sorted(
        estimated & {f"linear_{each}{FILTER_CPU}" for each in ("runtime", "capacity")}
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
