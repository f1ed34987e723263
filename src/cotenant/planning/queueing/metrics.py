"""What became of each job, and the figures of a run.

A run in detail: each job's fate, each event, and the queue at each time.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.planning.behaviour import WHOLE
from cotenant.planning.queueing.jobs import Flags, Floats, hourly_price
from cotenant.planning.queueing.kernel import state as kernel
from cotenant.planning.queueing.kernel.state import FINISHED, TIMED_OUT
from cotenant.planning.queueing.simulation import Run

# Starburst reports no longer a 99th percentile.
_WAIT_CAP_H = 24.0


class Fates(NamedTuple):
    is_local: Flags
    # Of the run that completed the job.
    start: Floats
    duration: Floats
    gpus_held: Floats
    cloud_cost: Floats
    # Of the work that a job did in the cloud and then lost.
    trial_cost: Floats


def fates(run: Run) -> Fates:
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
    return Fates(
        is_local=is_local,
        start=start,
        duration=np.where(is_sharing, records["finish"] - start, unshared),
        gpus_held=np.where(is_sharing, records["share"] / WHOLE, jobs.whole_gpus),
        cloud_cost=np.where(is_local, 0, jobs.cost + price * fetching),
        trial_cost=np.where(records["entry"] >= len(jobs), price * point.long_job_thres, 0),
    )


def counted(run: Run) -> slice:
    """As in Starburst, this takes in one job of the last warm-up."""
    return slice(run.point.warmup_jobs, len(run.jobs) - run.point.warmup_jobs + 1)


def cloud_cost(run: Run, fate: Fates) -> float:
    return float((fate.cloud_cost + fate.trial_cost * fate.is_local)[counted(run)].sum())


def figures(run: Run) -> dict[str, float | None]:
    jobs, fate, kept = run.jobs, fates(run), counted(run)
    warmup = run.point.warmup_jobs
    opens, closes = jobs.arrival[warmup], jobs.arrival[-1 - warmup]
    inside = (np.minimum(fate.start + fate.duration, closes) - fate.start.clip(opens)).clip(0)
    held = inside * fate.gpus_held
    speed = np.divide(jobs.runtime, fate.duration, out=np.ones(len(jobs)), where=fate.duration > 0)
    capacity = run.state.gpus.size * (closes - opens)
    cost = cloud_cost(run, fate)
    wait = (fate.start - jobs.arrival)[kept]
    jct = wait + fate.duration[kept]
    (wait_90, wait_99), (jct_90, jct_99) = _percentiles(wait), _percentiles(jct)
    slowdowns = 1 / speed[kept][(fate.is_local & jobs.is_fraction & (jobs.runtime > 0))[kept]]
    return {
        "cloud_jobs": int((~fate.is_local).sum()),
        "total_cloud_cost": cost,
        "avg_cloud_cost": _ratio(cost, closes - opens),
        "avg_wait": float(wait.mean()),
        "90_wait": wait_90,
        "99_wait": min(wait_99, _WAIT_CAP_H),
        "avg_jct": float(jct.mean()),
        "90_jct": jct_90,
        "99_jct": jct_99,
        "cluster_utilization": _ratio(held[fate.is_local].sum(), capacity),
        "system_utilization": _ratio(held.sum(), capacity),
        "useful_utilization": _ratio((inside * jobs.gpus * speed)[fate.is_local].sum(), capacity),
        "avg_slowdown": _ratio(slowdowns.sum(), len(slowdowns)),
        "99_wait_uncapped": wait_99,
        "uncharged_trial_cost": float((fate.trial_cost * ~fate.is_local)[kept].sum()),
    }


def _percentiles(values: Floats) -> list[float]:
    places = [round(share * (len(values) - 1)) for share in (0.9, 0.99)]
    return [float(value) for value in np.partition(values, places)[places]]


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


Columns = dict[str, NDArray[Any]]
_JOINS = (kernel.QUEUED, kernel.RETURNED)
_LEAVES = (kernel.TRIAL, kernel.RESERVED, kernel.STARTED, kernel.TIMED_OUT, kernel.EVICTED)
_TO_CLOUD = (kernel.SENT, kernel.TIMED_OUT, kernel.EVICTED)
_NAMES = np.array(kernel.EVENTS, dtype=object)


def job_columns(run: Run) -> Columns:
    jobs, records, fate = run.jobs, run.state.jobs, fates(run)
    timeout = run.state.entries["timeout"][records["entry"]]
    is_counted = np.zeros(len(jobs), np.bool_)
    is_counted[counted(run)] = True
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
        "start_h": fate.start,
        "finish_h": fate.start + fate.duration,
        "state": np.array(["cloud", "local"], dtype=object)[fate.is_local.astype(int)],
        "last_event": _NAMES[records["last_event"]],
        "gpus_held": fate.gpus_held,
        "placement": np.array(list(_placements(run)), dtype=object),
        "cloud_cost": fate.cloud_cost,
        "trial_cost": fate.trial_cost,
        "counted": is_counted,
    }


def event_columns(run: Run) -> Columns:
    """The totals are those after the event, over all jobs, with every trial charged."""
    log, fate = _log(run), fates(run)
    job, kind = log["job"], log["kind"]

    def so_far(*kinds: int) -> NDArray[np.int64]:
        return np.cumsum(np.isin(kind, kinds))

    spent = np.isin(kind, _TO_CLOUD) * fate.cloud_cost[job]
    spent += (kind == kernel.TRIAL) * fate.trial_cost[job]
    return {
        "time_h": log["time"],
        "job": job,
        "event": _NAMES[kind],
        "cloud_cost": np.cumsum(spent),
        "pending": len(run.jobs) - so_far(*_JOINS, kernel.SENT) + so_far(kernel.TRIAL),
        "queued": so_far(*_JOINS) - so_far(*_LEAVES),
        "reserved": so_far(kernel.RESERVED) - so_far(kernel.CLAIMED),
        "running": so_far(kernel.STARTED, kernel.CLAIMED) - so_far(kernel.FINISHED),
        "finished": so_far(kernel.FINISHED, *_TO_CLOUD),
    }


def queues(run: Run) -> Iterator[tuple[float, list[int]]]:
    """The queue, head first, once all the events of a time have happened."""
    log, count = _log(run), len(run.jobs)
    ranks = run.state.entries["rank"]
    rank_of: dict[int, int] = {}
    queue: list[int] = []
    is_last = np.append(np.diff(log["time"]) > 0, True)
    for event, ends_its_time in zip(log, is_last, strict=True):
        time, job, kind = event.item()
        if kind in _JOINS:
            rank_of[job] = int(ranks[job + count * (kind == kernel.RETURNED)])
            insort(queue, job, key=rank_of.__getitem__)
        elif kind in _LEAVES:
            del queue[bisect_left(queue, rank_of[job], key=rank_of.__getitem__)]
            del rank_of[job]
        if ends_its_time:
            yield time, queue.copy()


def _log(run: Run) -> kernel.Records:
    return run.state.log[: run.state.tally["logged"]]


def _placements(run: Run) -> Iterator[str]:
    """Such as `0:0+1 3:4`: GPUs 0 and 1 of node 0, and GPU 4 of node 3."""
    records, pieces = run.state.jobs, run.state.pieces
    nodes, masks = pieces["node"].tolist(), pieces["gpus"].tolist()
    places = range(run.point.gpus_per_node)
    spelled = {mask: "+".join(str(at) for at in places if mask >> at & 1) for mask in set(masks)}
    firsts = records["first_piece"].tolist()
    is_local = records["last_event"] == kernel.FINISHED
    for first, end, ran_here in zip(firsts, [*firsts[1:], len(pieces)], is_local, strict=True):
        own = range(first, end) if ran_here else ()
        yield " ".join(f"{nodes[piece]}:{spelled[masks[piece]]}" for piece in own)
