"""The batch-service queue against queueing theory and a plain reference, and its fit."""

import numpy as np
import pytest

from cotenant.planning.latency.batches import BatchModel, fit_batches
from cotenant.planning.latency.requests import Requests, ServerLimits
from tests.unit.planning.latency.batch_servers import linear, open_loop, profile, serve

SLOTS = ServerLimits(16)


def mean_latency_s(model, rate, limits=SLOTS, count=300_000):
    arrival_s = np.cumsum(np.random.default_rng(0).exponential(1 / rate, count))
    ones = np.ones(count, np.int64)
    timings = model.replay(Requests(arrival_s, ones, 0 * ones), limits)
    return np.mean(timings.end_s - timings.arrival_s)


@pytest.mark.parametrize("seed", range(20))
def test_the_kernel_agrees_with_a_plain_server(seed):
    draws = np.random.default_rng(seed)
    delay_s, *costs = draws.uniform(0, [0.02, 0.02, 0.01, 1e-4])
    slots, budget = int(draws.integers(1, 9)), int(draws.integers(150, 900))
    concurrency = int(draws.integers(1, 12)) if seed % 2 else None
    arrival_s = np.cumsum(draws.exponential(1e-5 if concurrency else 0.02, 200))
    tokens = draws.integers(1, 200, 200)
    real = serve(linear(*costs), arrival_s, tokens, concurrency, slots, budget, delay_s)
    requests = real.requests._replace(arrival_s=arrival_s.copy())

    ours = BatchModel(delay_s, *costs).replay(requests, ServerLimits(slots, budget))

    np.testing.assert_allclose(ours, real.timings)
    np.testing.assert_array_equal(requests.arrival_s, arrival_s)


@pytest.mark.parametrize("rate", [0.3, 0.8])
def test_one_request_at_a_time_waits_as_in_an_m_d_1_queue(rate):
    model = BatchModel(delay_s=0.5, batch_s=0, request_s=1, token_s=0, forms_batches=False)
    assert mean_latency_s(model, rate) == pytest.approx(1.5 + rate / (2 * (1 - rate)), rel=0.02)


def test_exponential_jitter_gives_an_m_m_1_queue():
    jitter = np.random.default_rng(1).exponential(size=300_000)
    model = BatchModel(0, 0, 1, 0, forms_batches=False, jitter=jitter)
    assert mean_latency_s(model, 0.6) == pytest.approx(1 / (1 - 0.6), rel=0.02)


def test_a_busy_server_with_a_fixed_cost_takes_a_batch_and_a_half():
    assert mean_latency_s(BatchModel(0, 1, 0, 0), 20, ServerLimits(1000)) == pytest.approx(
        1.5, rel=0.01
    )


def test_a_slowed_server_is_slower_in_every_cost():
    model = BatchModel(0.1, 0.2, 0.3, 0.4)
    assert mean_latency_s(model.slowed(2), 1e-6, count=10) == pytest.approx(2)


def test_the_fit_finds_each_cost_of_a_batching_server():
    seconds = linear(batch_s=0.008, request_s=0.001, token_s=1e-5)
    model = fit_batches(profile(seconds, sizes=(20, 100, 400), delay_s=0.004), SLOTS)
    assert model.forms_batches
    assert (model.delay_s, model.batch_s, model.request_s, model.token_s) == pytest.approx(
        (0.004, 0.008, 0.001, 1e-5), rel=0.2
    )


@pytest.mark.parametrize("slots", [1, 16])
def test_the_fit_tells_a_serial_server_from_one_whose_batches_gain_nothing(slots):
    model = fit_batches(profile(linear(request_s=0.01, jitter=0.1), slots=slots), SLOTS)
    assert model.forms_batches == (slots > 1)
    assert model.batch_s + model.request_s + 100 * model.token_s == pytest.approx(0.01, rel=0.03)


def test_one_request_in_flight_shows_no_gain_from_batching():
    model = fit_batches(profile(linear(batch_s=0.01), levels=[1], delay_s=0.01), SLOTS)
    assert model.request_s + 100 * model.token_s == pytest.approx(0.02, rel=0.02)


def test_the_fit_separates_a_delay_from_work_in_an_open_loop():
    recording = open_loop(linear(request_s=0.01), 60, count=1000, slots=1, delay_s=0.03)
    assert fit_batches([recording], SLOTS).delay_s == pytest.approx(0.03, rel=0.05)
