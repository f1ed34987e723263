"""The results of a queue simulation: its metrics, and detailed tables of its jobs and events."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.queueing.jobs import Flags, Floats, hourly_price
from cotenant.planning.queueing.kernel.state import (
    CLAIMED,
    EVENTS,
    EVICTED,
    FINISHED,
    QUEUED,
    RESERVED,
    RETURNED,
    SENT,
    STARTED,
    TIMED_OUT,
    TRIAL,
    Records,
)
from cotenant.planning.queueing.simulation import QueueRun

# Starburst caps the 99th percentile of the wait at this many hours.
_WAIT_CAP_H = 24.0

Columns = dict[str, NDArray[Any]]
_JOINS = (QUEUED, RETURNED)
_LEAVES = (TRIAL, RESERVED, STARTED, TIMED_OUT, EVICTED)
_TO_CLOUD = (SENT, TIMED_OUT, EVICTED)
_NAMES = np.array(EVENTS, dtype=object)


class JobOutcomes(NamedTuple):
    """Holds where and when each simulated job ran and what it cost, in one array per attribute."""

    is_local: Flags
    # These describe the run that completed the job, not an earlier cloud trial.
    start: Floats
    duration: Floats
    gpus_held: Floats
    cloud_cost: Floats
    # The cost of the work that a job did in a cloud trial and then lost.
    trial_cost: Floats


def job_outcomes(run: QueueRun) -> JobOutcomes:
    """Read each job's outcome from the final state of a run."""
    point, jobs, records = run.point, run.jobs, run.state.jobs
    is_local = records["last_event"] == FINISHED
    start = records["start"].copy()
    if point.predict_wait == 1:
        start = np.where(records["last_event"] == TIMED_OUT, jobs.arrival, start)
    price = hourly_price(jobs.gpus, jobs.cpus)
    np.divide(jobs.cost, jobs.runtime, out=price, where=jobs.runtime > 0)
    fetching = max(point.data_gravity, 0)
    is_sharing = is_local & (records["share"] > 0)
    unshared = np.where(is_local, jobs.runtime, jobs.runtime + fetching)
    return JobOutcomes(
        is_local=is_local,
        start=start,
        duration=np.where(is_sharing, records["finish"] - start, unshared),
        gpus_held=np.where(is_sharing, records["share"] / WHOLE, jobs.whole_gpus),
        cloud_cost=np.where(is_local, 0, jobs.cost + price * fetching),
        trial_cost=np.where(records["entry"] >= len(jobs), price * point.long_job_thres, 0),
    )


def _counted_jobs(run: QueueRun) -> slice:
    """Return the slice of jobs that count toward the metrics: all but `warmup_jobs` at each end.

    As in the Starburst paper's simulator, one job fewer is left out at the far end.
    """
    return slice(run.point.warmup_jobs, len(run.jobs) - run.point.warmup_jobs + 1)


def cloud_cost(run: QueueRun, outcomes: JobOutcomes) -> float:
    """Return the cloud cost in GPU-hours of all but the warm-up jobs, as Starburst defines it.

    A job's trial (a first, unfinished run in the cloud) is charged only if it then runs on the
    cluster.
    """
    return float(
        (outcomes.cloud_cost + outcomes.trial_cost * outcomes.is_local)[_counted_jobs(run)].sum()
    )


def figures(run: QueueRun) -> dict[str, float | None]:
    """Return a run's cost, waiting time, job completion time (JCT) and utilization metrics."""
    jobs, outcomes, kept = run.jobs, job_outcomes(run), _counted_jobs(run)
    warmup = run.point.warmup_jobs
    window_start, window_end = jobs.arrival[warmup], jobs.arrival[-1 - warmup]
    inside = (
        np.minimum(outcomes.start + outcomes.duration, window_end)
        - outcomes.start.clip(window_start)
    ).clip(0)
    held = inside * outcomes.gpus_held
    speed = np.divide(
        jobs.runtime, outcomes.duration, out=np.ones(len(jobs)), where=outcomes.duration > 0
    )
    capacity = run.state.gpus.size * (window_end - window_start)
    cost = cloud_cost(run, outcomes)
    wait = (outcomes.start - jobs.arrival)[kept]
    jct = wait + outcomes.duration[kept]
    (wait_90, wait_99), (jct_90, jct_99) = _percentiles(wait), _percentiles(jct)
    slowdowns = 1 / speed[kept][(outcomes.is_local & jobs.is_fraction & (jobs.runtime > 0))[kept]]
    return {
        "cloud_jobs": int((~outcomes.is_local).sum()),
        "total_cloud_cost": cost,
        "avg_cloud_cost": _ratio(cost, window_end - window_start),
        "avg_wait": float(wait.mean()),
        "90_wait": wait_90,
        "99_wait": min(wait_99, _WAIT_CAP_H),
        "avg_jct": float(jct.mean()),
        "90_jct": jct_90,
        "99_jct": jct_99,
        "cluster_utilization": _ratio(held[outcomes.is_local].sum(), capacity),
        "system_utilization": _ratio(held.sum(), capacity),
        "useful_utilization": _ratio(
            (inside * jobs.gpus * speed)[outcomes.is_local].sum(), capacity
        ),
        "avg_slowdown": _ratio(slowdowns.sum(), len(slowdowns)),
        "99_wait_uncapped": wait_99,
        "uncharged_trial_cost": float((outcomes.trial_cost * ~outcomes.is_local)[kept].sum()),
    }


def _percentiles(values: Floats) -> list[float]:
    """Return the 90th and 99th percentiles, as the nearest values without interpolation."""
    places = [round(share * (len(values) - 1)) for share in (0.9, 0.99)]
    return [float(value) for value in np.partition(values, places)[places]]


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def job_columns(run: QueueRun) -> Columns:
    """Return a table with a row for each job: its request, times, placement and cost."""
    jobs, records, outcomes = run.jobs, run.state.jobs, job_outcomes(run)
    timeout = run.state.entries["timeout"][records["entry"]]
    is_counted = np.zeros(len(jobs), np.bool_)
    is_counted[_counted_jobs(run)] = True
    return {
        "job": np.arange(len(jobs)),
        "line": np.where(jobs.line > 0, jobs.line, np.nan),
        "arrival_h": jobs.arrival,
        "runtime_h": jobs.runtime,
        "gpus": jobs.gpus,
        "cpus": jobs.cpus,
        "nodes": jobs.nodes,
        "cost": jobs.cost,
        "deadline_h": np.where(records["skips_queue"], jobs.arrival, timeout) + jobs.runtime,
        "start_h": outcomes.start,
        "finish_h": outcomes.start + outcomes.duration,
        "state": np.array(["cloud", "local"], dtype=object)[outcomes.is_local.astype(int)],
        "last_event": _NAMES[records["last_event"]],
        "gpus_held": outcomes.gpus_held,
        "placement": np.array(list(_placements(run)), dtype=object),
        "cloud_cost": outcomes.cloud_cost,
        "trial_cost": outcomes.trial_cost,
        "counted": is_counted,
    }


def event_columns(run: QueueRun) -> Columns:
    """Return a table with a row for each logged event, and the running totals after it.

    The totals cover all jobs, warm-ups too, and the cost includes every unfinished cloud run.
    """
    log, outcomes = _log(run), job_outcomes(run)
    job, kind = log["job"], log["kind"]

    def so_far(*kinds: int) -> NDArray[np.int64]:
        return np.cumsum(np.isin(kind, kinds))

    spent = np.isin(kind, _TO_CLOUD) * outcomes.cloud_cost[job]
    spent += (kind == TRIAL) * outcomes.trial_cost[job]
    return {
        "time_h": log["time"],
        "job": job,
        "event": _NAMES[kind],
        "cloud_cost": np.cumsum(spent),
        "pending": len(run.jobs) - so_far(*_JOINS, SENT) + so_far(TRIAL),
        "queued": so_far(*_JOINS) - so_far(*_LEAVES),
        "reserved": so_far(RESERVED) - so_far(CLAIMED),
        "running": so_far(STARTED, CLAIMED) - so_far(FINISHED),
        "finished": so_far(FINISHED, *_TO_CLOUD),
    }


def queues(run: QueueRun) -> Iterator[tuple[float, list[int]]]:
    """Yield each time at which events happen, with the jobs then left in the queue, head first."""
    log, count = _log(run), len(run.jobs)
    ranks = run.state.entries["rank"]
    rank_of: dict[int, int] = {}
    queue: list[int] = []
    is_last = np.append(np.diff(log["time"]) > 0, True)
    for event, ends_its_time in zip(log, is_last, strict=True):
        time, job, kind = event.item()
        if kind in _JOINS:
            rank_of[job] = int(ranks[job + count * (kind == RETURNED)])
            insort(queue, job, key=rank_of.__getitem__)
        elif kind in _LEAVES:
            del queue[bisect_left(queue, rank_of[job], key=rank_of.__getitem__)]
            del rank_of[job]
        if ends_its_time:
            yield time, queue.copy()


def _log(run: QueueRun) -> Records:
    return run.state.log[: run.state.counters["logged"]]


def _placements(run: QueueRun) -> Iterator[str]:
    """Yield each job's GPUs as text, which is empty for a job that ran in the cloud.

    `0:0+1 3:4` means GPUs 0 and 1 of node 0, and GPU 4 of node 3.
    """
    records, pieces = run.state.jobs, run.state.pieces
    nodes, masks = pieces["node"].tolist(), pieces["gpus"].tolist()
    gpus = range(run.point.gpus_per_node)
    gpu_lists = {mask: "+".join(str(gpu) for gpu in gpus if mask >> gpu & 1) for mask in set(masks)}
    firsts = records["first_piece"].tolist()
    is_local = records["last_event"] == FINISHED
    for first, end, ran_here in zip(firsts, [*firsts[1:], len(pieces)], is_local, strict=True):
        job_pieces = range(first, end) if ran_here else ()
        yield " ".join(f"{nodes[piece]}:{gpu_lists[masks[piece]]}" for piece in job_pieces)
