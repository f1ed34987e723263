"""Studies written out by hand, for the pure functions that judge them."""

from uuid import uuid4

import numpy as np

from cotenant.study.verdict.facts import FaultCell, Latencies, PointFacts, RunFacts, StudyFacts
from cotenant.study.verdict.judgement import Judgement

SETTINGS = {"model": "m", "engine": "e", "input_tokens": 8, "output_tokens": 8, "duration_s": 5}
CRASHES = ("oom", "illegal_address", "trap", "kill_busy")
# Noise of a percent, for three rounds.
STEADY, OTHERWISE = (1.0, 1.01, 0.99), (1.0, 0.995, 1.005)


def point(rate, load=2, ttft_ms=((100,) * 100,), **row):
    """`ttft_ms` holds each tenant's requests; with None, it is a summary."""
    tenants = {
        f"tenant-{number}": Latencies(
            np.array(own, float), np.where(np.isinf(own), np.inf, 10.0), np.array(own, float) + 70
        )
        for number, own in enumerate(ttft_ms or ())
    }
    plain = {"tokens_per_s": rate, "concurrency": load, "verified": True}
    if tenants:
        pooled = [value for own in ttft_ms for value in own if value != np.inf]
        plain |= {f"ttft_p{rank}_ms": np.percentile(pooled, rank) for rank in (50, 99)}
        plain |= {"requests": len(pooled), "failed_requests": 0, "itl_p50_ms": 10.0}
    return PointFacts(uuid4(), load, plain | row, tenants)


def run(arm, *points, number=1, tenants=2, faults=(), settings=(), origin="measured", **setup):
    cells = [FaultCell(*each) for each in dict(faults).items()]
    own = SETTINGS | dict(settings)
    mode = arm.partition("-")[0]
    return RunFacts(uuid4(), arm, mode, number, origin, "gpu", tenants, own, setup, points, cells)


def rounds(arm, rate, noise=STEADY, **options):
    return [
        run(arm, point(rate * factor), number=number, **options)
        for number, factor in enumerate(noise, start=1)
    ]


def judged(*runs, settings=(), **goal):
    return Judgement(StudyFacts(dict(settings), runs), goal)


def only(rows, **equal_to):
    [row] = [row for row in rows if equal_to.items() <= row.items()]
    return row
