"""Simulates a queueing server, to count how often a sized fleet misses its SLO."""

from statistics import median
from uuid import uuid4

import numpy as np

from cotenant.study.verdict.facts import Latencies, PointFacts
from tests.support.made_up_ladders import OPEN_LOOP, sized
from tests.support.made_up_studies import run

TENANTS, WINDOW_S, SERVICE_S = 2, 300, 0.1
RATES = (1, 2, 3, 4, 5, 6, 7, 8, 9)
SLO_MS, DEMAND = 800, 1000


def latencies_ms(noise, rate, slowness):
    """Return the latencies of Poisson arrivals at a FIFO queue whose service time varies by 30%."""
    arrivals = np.sort(noise.uniform(0, WINDOW_S, max(1, round(rate * WINDOW_S))))
    service = slowness * SERVICE_S * noise.gamma(11, 1 / 11, len(arrivals))
    worked = np.cumsum(service)
    ends = worked + np.maximum.accumulate(arrivals - (worked - service))
    return 1000 * (ends - arrivals)


def _point(rate, tenants):
    row = {"arrival": "poisson", "window_s": WINDOW_S, "verified": True}
    records = {
        str(n): Latencies(latencies, np.ones_like(latencies), latencies)
        for n, latencies in enumerate(tenants)
    }
    return PointFacts(uuid4(), rate * TENANTS, row, records)


def plan_outcomes(plans, rounds, spread, seed=1):
    """Size a fleet from fresh rounds each time, and deploy its count and the likeliest one.

    Deployments differ in speed by the log-normal `spread`. Returns the percent of plans that fit,
    the percent of those in which each count missed, and the median ratio of the two counts.
    """
    noise = np.random.default_rng(seed)

    def deployed(rates):
        slowness = np.exp(spread * noise.normal())
        return [[latencies_ms(noise, rate, slowness) for _ in range(TENANTS)] for rate in rates]

    def misses(gpus):
        [tenants] = deployed([DEMAND / (gpus * TENANTS)])
        return any(np.mean(latencies <= SLO_MS) < 0.99 for latencies in tenants)

    found = []
    for _ in range(plans):
        runs = []
        for number in range(1, rounds + 1):
            loads = zip(RATES, deployed(RATES), strict=True)
            points = [_point(rate, latencies) for rate, latencies in loads]
            runs.append(run("mps", *points, number=number, settings=OPEN_LOOP))
        row = sized(runs, rate=DEMAND, slo_ttft_ms=SLO_MS)["mps"]
        if row["verdict"] == "fits":
            counts = row["gpus"], row["gpus_likely"]
            found.append((*map(misses, counts), counts[0] / counts[1]))
    safe, likely, ratios = zip(*found, strict=True)
    return 100 * len(found) / plans, 100 * np.mean(safe), 100 * np.mean(likely), median(ratios)
