"""Predictions and highest loads, against queueing theory and servers whose truth is known."""

import math

import numpy as np
import pytest

from cotenant.config.services import Slo
from cotenant.planning.latency.batches import BatchModel
from cotenant.planning.latency.fitting import Fit, FitReason, Predictor, Seen, fit_latency
from cotenant.planning.latency.requests import Recording, Requests, ServerLimits, Timings
from cotenant.planning.latency.steps import StepModel
from cotenant.planning.latency.traffic import (
    MOST_UTILISATION,
    OutOfRange,
    Traffic,
    highest_load,
    predict,
    refusal,
)
from tests.unit.planning.latency.batch_servers import latencies_ms, linear, open_loop, profile


def traffic_of(input_tokens, output_tokens, burstiness):
    return Traffic(np.array([input_tokens]), np.array([output_tokens]), burstiness)


SLOTS = ServerLimits(16)
POISSON, CLOSED = traffic_of(100, 0, 1), traffic_of(100, 0, None)


def exact(model, **seen):
    """Return a passing fit of a known model, with no residuals."""
    whole = Seen((1, 1000), (0, 1000), concurrency=16, utilisation=1)
    return Fit(None, Predictor(model, {}), whole._replace(**seen), error_pct=0)


ONE_SECOND = BatchModel(0, 0, 1, 0, forms_batches=False)


def m_d_1_within(rate, wait_s):
    """Return Erlang's probability of a wait of at most `wait_s`, for a service of one second."""
    terms = ((rate * (k - wait_s), k) for k in range(int(wait_s) + 1))
    return (1 - rate) * sum(x**k / math.factorial(k) * math.exp(-x) for x, k in terms)


@pytest.mark.parametrize(("limit_s", "percentile"), [(2, 90), (4, 99), (8, 99), (6, 99.9), (3, 50)])
def test_the_highest_rate_is_that_of_an_m_d_1_queue(limit_s, percentile):
    rates = np.arange(0.001, 1, 0.001)
    true = max(rate for rate in rates if 100 * m_d_1_within(rate, limit_s - 1) >= percentile)
    slo = Slo(slo_latency_ms=1000 * limit_s, slo_percentile=percentile)
    assert highest_load(exact(ONE_SECOND), POISSON, slo, SLOTS) == pytest.approx(true, rel=0.05)


@pytest.mark.parametrize("burstiness", [1, 0.25])
def test_bursts_wait_as_in_a_g_m_1_queue(burstiness):
    jitter = np.random.default_rng(1).exponential(size=40_000)
    fit = exact(BatchModel(0, 0, 1, 0, forms_batches=False, jitter=jitter / jitter.mean()))
    # The chance of finding the server busy is a fixed point of the gaps' Laplace transform.
    busy = 0.5
    for _ in range(200):
        busy = (1 + (1 - busy) / (0.5 * burstiness)) ** -burstiness
    latencies = predict(fit, traffic_of(100, 0, burstiness), 0.5, SLOTS)
    assert latencies.latency_ms.mean() == pytest.approx(1000 / (1 - busy), rel=0.07)


def test_a_loose_slo_stays_below_saturation_and_the_measured_throughput():
    slo = Slo(slo_latency_ms=1e7)
    assert highest_load(exact(ONE_SECOND), POISSON, slo, SLOTS) == pytest.approx(MOST_UTILISATION)
    lightly_loaded = exact(ONE_SECOND, utilisation=0.3)
    assert highest_load(lightly_loaded, POISSON, slo, SLOTS) == pytest.approx(0.3)
    assert np.isinf(predict(lightly_loaded, POISSON, 0.31, SLOTS).latency_ms).all()
    assert np.isinf(predict(exact(ONE_SECOND), POISSON, 1.01, SLOTS).latency_ms).all()


@pytest.mark.parametrize(("limit_ms", "expected"), [(999, 0), (1001, 1), (5500, 5), (1e6, 16)])
def test_a_closed_loop_takes_as_many_as_the_limit_and_the_slots_allow(limit_ms, expected):
    assert highest_load(exact(ONE_SECOND), CLOSED, Slo(slo_latency_ms=limit_ms), SLOTS) == expected


def test_an_slo_that_one_request_alone_misses_allows_no_rate():
    assert highest_load(exact(ONE_SECOND), POISSON, Slo(slo_latency_ms=999), SLOTS) == 0


def test_the_highest_rate_is_repeatable_and_falls_with_speed_limit_and_bursts():
    fit = fit_latency("rerank", profile(linear(0.008, 0.002, jitter=0.2)), SLOTS)

    def rate(limit_ms=80, slowdown=1, burstiness=1):
        traffic = traffic_of(100, 0, burstiness)
        return highest_load(fit, traffic, Slo(slo_latency_ms=limit_ms), SLOTS, slowdown)

    assert rate() == rate()
    for rates in (
        [rate(limit_ms=limit_ms) for limit_ms in (90, 70, 50, 30)],
        [rate(slowdown=slowdown) for slowdown in (0.9, 1.1, 1.3, 2)],
        [rate(burstiness=burstiness) for burstiness in (1, 0.3, 0.1)],
    ):
        assert (np.diff(rates) < 0).all()
        assert rates[-1] > 0


@pytest.mark.parametrize(
    ("costs", "server", "limit_ms"),
    [
        (
            {"batch_s": 0.008, "token_s": 1e-5, "jitter": 0.05},
            {"delay_s": 0.005, "sizes": (20, 100, 400)},
            60,
        ),
        ({"request_s": 0.01, "jitter": 0.25}, {}, 100),
        ({"request_s": 0.01, "jitter": 0.25}, {"slots": 1, "delay_s": 0.02}, 100),
    ],
)
def test_a_rate_planned_from_closed_loops_holds_and_wastes_little(costs, server, limit_ms):
    recordings = profile(linear(**costs), count=500, **server)
    fit = fit_latency("embedding", recordings, SLOTS)
    slo, traffic = Slo(slo_latency_ms=limit_ms), Traffic.recorded(recordings, 1)

    rate = highest_load(fit, traffic, slo, SLOTS, 1 + fit.error_pct / 100)

    def p99_ms(rate):
        recording = open_loop(linear(**costs, seed=9), rate, **server)
        return np.percentile(latencies_ms(recording), 99)

    assert p99_ms(rate) <= limit_ms < p99_ms(rate / 0.7)


def test_the_measured_jitter_of_a_chat_server_reaches_its_predicted_tail():
    requests = Requests(np.zeros(900), np.full(900, 100), np.full(900, 20), concurrency=1)
    draws = np.random.default_rng(0)
    ttft_s, decode_s = draws.lognormal(np.log(0.05), 0.3, 900), draws.normal(0.19, 0.01, 900)
    end_s = np.cumsum(ttft_s + decode_s)
    timings = Timings(end_s - decode_s - ttft_s, end_s - decode_s, end_s)
    fit = fit_latency("chat", [Recording(requests, timings, np.ones(900, bool))], SLOTS)

    ttft_ms = predict(fit, traffic_of(100, 20, None), 1, SLOTS).ttft_ms

    assert np.percentile(ttft_ms, [50, 99]) == pytest.approx(
        1000 * np.percentile(ttft_s, [50, 99]), rel=0.07
    )


def test_no_more_run_at_once_than_were_seen():
    slo = Slo(slo_latency_ms=1e6)
    fit = exact(BatchModel(0, 1, 0, 0), concurrency=4)
    assert highest_load(fit, POISSON, slo, SLOTS) == pytest.approx(4 * MOST_UTILISATION, rel=0.01)
    assert highest_load(fit, CLOSED, slo, SLOTS) == 4


def test_fewer_slots_in_the_replay_do_not_flatter_the_time_between_tokens():
    model, traffic = StepModel(0.01, 1e-5, 0.005), traffic_of(100, 50, 1)
    slo = Slo(slo_itl_ms=31)
    true = highest_load(exact(model), traffic, slo, SLOTS)
    assert 0.5 * true < highest_load(exact(model, concurrency=4), traffic, slo, SLOTS) < 1.05 * true


def test_shorter_requests_cost_as_much_as_the_shortest_measured():
    fit = exact(BatchModel(0, 0, 0, 0.001), input_tokens=(500, 600))
    assert predict(fit, CLOSED, 1, SLOTS).latency_ms == pytest.approx(500)


def test_fewer_in_flight_take_as_long_as_the_only_concurrency_measured():
    fit = exact(ONE_SECOND, only_concurrency=4)
    assert predict(fit, CLOSED, 1, SLOTS).latency_ms == pytest.approx(4000)


@pytest.mark.parametrize(
    ("fit", "code"),
    [
        (exact(ONE_SECOND, input_tokens=(10, 99)), OutOfRange.LONGER_INPUTS),
        (exact(ONE_SECOND, output_tokens=(4, 7)), OutOfRange.LONGER_OUTPUTS),
        (exact(ONE_SECOND, only_concurrency=4), OutOfRange.ONE_CONCURRENCY),
        (Fit(FitReason.TOO_FEW_REQUESTS.of(requests=3)), FitReason.TOO_FEW_REQUESTS),
    ],
)
def test_traffic_that_a_fit_cannot_answer_for_is_refused(fit, code):
    traffic = traffic_of(100, 8, 1)
    assert refusal(fit, traffic).code is code
    with pytest.raises(ValueError, match="cannot answer"):
        highest_load(fit, traffic, Slo(slo_latency_ms=1), SLOTS)
