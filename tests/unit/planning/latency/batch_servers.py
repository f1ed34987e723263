"""A batching server in plain Python, which makes records for the fits and checks the kernel."""

import heapq
import itertools

import numpy as np

from cotenant.planning.latency.requests import Recording, Requests, Timings


def serve(seconds, arrival_s, tokens, concurrency=None, slots=16, budget=np.inf, delay_s=0.0):
    """Return a recording of a server whose batch takes `seconds(its tokens, when it starts)`."""
    count = len(tokens)
    coming = [float(at) for at in arrival_s[:concurrency]]
    arrivals, ends, now = [], [], 0.0
    while len(ends) < count:
        batch = []
        now = max(now, coming[0])
        while coming and len(batch) < slots and len(ends) + len(batch) < count:
            size = tokens[len(ends) + len(batch)]
            if batch and (coming[0] >= now or sum(batch) + size > budget):
                break
            arrivals.append(heapq.heappop(coming))
            batch.append(size)
        now += seconds(batch, now)
        ends += [now + delay_s] * len(batch)
        for _ in batch if concurrency else ():
            heapq.heappush(coming, now + delay_s)
    arrivals, ends = np.array(arrivals), np.array(ends)
    requests = Requests(arrivals, np.asarray(tokens), np.zeros(count, np.int64), concurrency)
    is_measured = np.arange(count) >= 2 * (concurrency or 0)
    return Recording(requests, Timings(arrivals, ends, ends), is_measured)


def profile(seconds, levels=(1, 2, 4, 8, 16), count=300, sizes=(100,), **server):
    """Return a recording of `count` measured requests for each concurrency."""
    draws = np.random.default_rng(1)
    return [
        serve(seconds, np.arange(n) * 1e-5, draws.choice(sizes, count + 2 * n), n, **server)
        for n in levels
    ]


def open_loop(seconds, rate, count=20_000, sizes=(100,), burstiness=1.0, **server):
    """Return a recording of gamma arrivals."""
    draws = np.random.default_rng(2)
    arrival_s = np.cumsum(draws.gamma(burstiness, 1 / burstiness / rate, count))
    return serve(seconds, arrival_s, draws.choice(sizes, count), **server)


def linear(batch_s=0.0, request_s=0.0, token_s=0.0, jitter=0.0, seed=3):
    """Return a batch's duration, with log-normal jitter that leaves its mean as it is."""
    factors = itertools.cycle(
        np.random.default_rng(seed).lognormal(-(jitter**2) / 2, jitter, 50_000).tolist()
    )
    return lambda batch, _: (
        (batch_s + request_s * len(batch) + token_s * sum(batch)) * next(factors)
    )


def throttled(seconds, quota_s=0.025, period_s=0.1):
    """Return the duration of a batch on a server that may run for `quota_s` in each period."""
    period, used_s = 0, 0.0

    def stalled(batch, start_s):
        nonlocal period, used_s
        now, work_s = start_s, seconds(batch, start_s)
        if now >= (period + 1) * period_s:
            period, used_s = int(now / period_s), 0.0
        while work_s > (room_s := min(quota_s - used_s, (period + 1) * period_s - now)):
            period, used_s, work_s = period + 1, 0.0, work_s - room_s
            now = period * period_s
        used_s += work_s
        return now + work_s - start_s

    return stalled


def latencies_ms(recording):
    return recording.timings.latencies(recording.requests.output_tokens).latency_ms[
        recording.is_measured
    ]
