"""Invariants of random queue simulations, and their agreement with the plain Python rules."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from cotenant.planning.queueing import metrics
from cotenant.planning.queueing.options import PACKING_RULES, QUEUE_ORDERS, WAITING_POLICIES
from cotenant.planning.sweep import run_cases
from tests.support.burst_oracle import Oracle
from tests.support.bursts import BEHAVIOURS, Simulated, sweep_of


def random_run(seed):
    draw = random.Random(seed)
    # On a coarse clock many things happen at once.
    tick = draw.choice([0.25, 2**-20])
    sizes = draw.choice([[1, 1, 2, 4], [0, 1, 1, 2, 3, 4, 6, 8], [0.2, 0.25, 0.4, 0.5, 0.75, 1, 2]])
    cpus, rate = draw.choice([[0], [0, 1, 2, 3.5, 5, 8]]), draw.choice([2, 5, 20])
    rows, now = [], 0.0
    for _ in range(100):
        now += tick * round(draw.expovariate(rate) / tick)
        runtime, gpus = tick * round(draw.expovariate(0.7) / tick), draw.choice(sizes)
        nodes = draw.choice([1, 1, 2]) if gpus % 2 == 0 else 1
        rows.append((f"{now:.20f}", f"{runtime:.20f}", gpus, draw.choice(cpus), nodes))
    loop, backfill = draw.choice([(0, 0), (1, 0), (0, 1)])
    threshold, ratio = draw.choice([(-1, -1), (-1, -1), (0.5, -1), (0.25, 3), (1, 0.5)])
    policy = draw.choice(WAITING_POLICIES)
    return Simulated(
        rows,
        cluster_size=draw.choice([2, 3, 5] if policy == "infinite" else [1, 2, 3, 5]),
        gpus_per_node=4,
        cpus_per_node=8,
        mode=draw.choice(["ideal", *BEHAVIOURS]),
        waiting_policy=f"{policy}-{draw.choice([0.25, 1.25, 4])}",
        sched_alg=draw.choice(QUEUE_ORDERS),
        binpack_alg=draw.choice(PACKING_RULES),
        loop=loop,
        backfill=backfill,
        clip_time=draw.choice([1e9, 1e9, 2]),
        predict_wait=draw.choice([0, 1, 2]),
        max_queue_length=draw.choice([-1, -1, -1, 0, 3, 10]),
        long_job_thres=threshold,
        preempt_cloud_ratio=ratio,
    )


@pytest.fixture(
    scope="module", params=[range(150), pytest.param(range(150, 1150), marks=pytest.mark.long)]
)
def runs(request):
    return {seed: random_run(seed) for seed in request.param}


def behaviour_of(simulated):
    return BEHAVIOURS.get(simulated.settings["mode"])


def test_the_kernel_agrees_with_the_plain_rules(runs):
    for seed, simulated in runs.items():
        oracle = Oracle(simulated.run.jobs, simulated.run.point, behaviour_of(simulated))
        expected, found = oracle.run(), simulated.jobs
        placements = [
            " ".join(f"{node}:{'+'.join(map(str, gpus))}" for node, gpus in job.place.items())
            if job.is_local
            else ""
            for job in expected
        ]
        finishes = [job.finish if job.is_local else job.start + job.runtime for job in expected]
        assert found["placement"] == placements, seed
        assert np.allclose(found["start_h"], [job.start for job in expected], 1e-12, 0), seed
        assert np.allclose(found["finish_h"], finishes, 1e-12, 0), seed
        assert dict(metrics.queues(simulated.run)) == oracle.queues, seed


def test_the_random_runs_meet_every_kind_of_event(runs):
    kinds = Counter(
        kind for run in runs.values() for kind in metrics.event_columns(run.run)["event"]
    )
    assert len(kinds) == 10
    assert min(kinds.values()) > 100


def held_by(jobs, job):
    for piece in jobs["placement"][job].split():
        node, gpus = piece.split(":")
        yield ("cpus", node), jobs["cpus"][job] / jobs["nodes"][job]
        for gpu in filter(None, gpus.split("+")):
            assert int(gpu) < 4
            yield ("share", node, gpu), min(1, jobs["gpus_held"][job])
            yield ("tenants", node, gpu), 1


def test_nothing_is_ever_overcommitted(runs):
    for seed, simulated in runs.items():
        behaviour, jobs = behaviour_of(simulated), simulated.jobs
        limits = {"cpus": 8, "share": 1, "tenants": behaviour.most_tenants if behaviour else 1000}
        changes = defaultdict(list)
        for job in jobs["job"]:
            for what, amount in held_by(jobs, job):
                assert int(what[1]) < simulated.settings["cluster_size"]
                changes[what] += [(jobs["start_h"][job], amount)]
                changes[what] += [(jobs["finish_h"][job] - 1e-9, -amount)]
        for what, steps in changes.items():
            most = np.cumsum([amount for _, amount in sorted(steps)]).max()
            assert most <= limits[what[0]] + 1e-9, (seed, what)


def test_every_job_ends_exactly_once_and_never_starts_early(runs):
    for seed, simulated in runs.items():
        events, jobs = metrics.event_columns(simulated.run), simulated.jobs
        is_end = np.isin(events["event"], ["finished", "sent", "timed_out", "evicted"])
        assert sorted(events["job"][is_end]) == list(range(100)), seed
        totals = [events[name] for name in ("pending", "queued", "reserved", "running", "finished")]
        assert (sum(totals) == 100).all()
        assert np.min(totals) == 0
        assert (np.diff(events["time_h"]) >= 0).all()
        assert (np.array(jobs["start_h"]) >= jobs["arrival_h"]).all()
        latest = np.array(jobs["deadline_h"]) - jobs["runtime_h"]
        assert (np.array(jobs["start_h"]) <= latest + 1e-6).all(), seed


def test_a_seed_fixes_the_result_on_any_number_of_threads():
    def figures(seed, workers):
        sweep = sweep_of(
            None,
            seed=seed,
            total_jobs=2000,
            warmup_jobs=100,
            cluster_size=[8, 16],
            arrival_rate=[16, 20],
            fractional_pct=30,
            waiting_policy="linear_cost_filter_cpu-0.1",
            time_estimator_error=[0, 50],
        )
        outcomes = run_cases(sweep, range(len(sweep.cases)), workers)
        return [{**outcome.figures, "jobs_per_s": None} for outcome in outcomes]

    first = figures(1, 1)
    assert first == figures(1, 4)
    assert all(mine != other for mine, other in zip(first, figures(2, 1), strict=True))
    assert len({each["avg_wait"] for each in first}) == 8
