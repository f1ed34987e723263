"""The check of a latency model's fit: what it passes, what it fails, and the error it allows."""

import numpy as np
import pytest

from cotenant.planning.latency.fitting import MIN_REQUESTS, FitReason, fit_latency
from cotenant.planning.latency.requests import Recording, Requests, ServerLimits
from cotenant.planning.latency.steps import StepModel
from tests.unit.planning.latency.batch_servers import linear, open_loop, profile, throttled

SLOTS = ServerLimits(16)


def fit_of(recordings):
    return fit_latency("embedding", recordings, SLOTS)


def error_pct(fit, is_tail=False):
    checks = (each for each in fit.checks if (each.rank > 50) == is_tail)
    return max((100 * (each.predicted_ms / each.measured_ms - 1) for each in checks), key=abs)


def test_a_batching_server_passes_at_loads_that_the_check_never_saw():
    fit = fit_of(profile(linear(0.008, 0.001, jitter=0.1), count=600, delay_s=0.002))

    assert fit.passes
    assert {check.at for check in fit.checks if check.is_held_out_load} == {
        "with 2 in flight",
        "with 8 in flight",
    }
    assert {check.rank for check in fit.checks} == {50, 95, 99}
    assert abs(error_pct(fit)) < 10
    assert abs(error_pct(fit, is_tail=True)) < 15
    assert 0 < fit.error_pct < 12
    assert (fit.seen.concurrency, fit.seen.input_tokens) == (16, (100, 100))


@pytest.mark.parametrize("levels", [(4,), (1, 4)])
def test_under_three_loads_are_checked_on_their_later_requests(levels):
    fit = fit_of(profile(linear(0.008, 0.001, jitter=0.1), levels))
    assert fit.passes
    assert {(check.is_held_out_load, check.requests) for check in fit.checks} == {(False, 100)}


@pytest.mark.parametrize(
    "seconds",
    [
        pytest.param(lambda batch, _: 0.01 * len(batch) ** 2, id="thrashes in large batches"),
        pytest.param(lambda batch, _: 0.04 if 3 < len(batch) < 8 else 0.01, id="one slow size"),
    ],
)
def test_a_server_that_the_model_cannot_describe_fails(seconds):
    fit = fit_of(profile(seconds))
    assert not fit.passes
    assert fit.reason.code is FitReason.TOO_FAST
    assert "in flight" in str(fit.reason)


@pytest.mark.parametrize(("later_s", "code"), [(0.02, "TOO_FAST"), (0.003, "TOO_SLOW")])
def test_a_server_whose_speed_changes_fails_on_its_later_requests(later_s, code):
    fit = fit_of(profile(lambda _, now: 0.01 if now < 2.05 else later_s, [1]))
    assert fit.reason.code is FitReason[code]
    assert error_pct(fit) == pytest.approx(100 * (0.01 / later_s - 1), rel=0.01)


def test_a_tail_that_the_earlier_requests_lacked_fails_though_the_median_holds():
    draws = np.random.default_rng(0)
    fit = fit_of(
        profile(lambda _, now: 0.05 if now > 6.1 and draws.random() < 0.2 else 0.01, [1], 900)
    )
    assert (fit.reason.code, fit.reason.values["rank"]) == (FitReason.TOO_FAST, 95)
    assert abs(error_pct(fit)) < 1


def test_the_error_covers_a_server_that_became_a_little_slower():
    fit = fit_of(profile(lambda _, now: 0.01 if now < 2.02 else 0.012, [1]))
    assert fit.passes
    assert 20 <= fit.error_pct < 45


def test_few_noisy_requests_pass_with_a_wider_error():
    def fits(count, seeds):
        servers = (linear(request_s=0.01, jitter=0.3, seed=seed) for seed in range(seeds))
        return [fit_of(profile(seconds, (1, 2, 4), count)) for seconds in servers]

    few, [many] = fits(12, seeds=8), fits(1000, seeds=1)

    assert all(fit.passes for fit in few)
    assert np.median([fit.error_pct for fit in few]) > many.error_pct


@pytest.mark.parametrize(("levels", "count"), [((), 0), ((1,), MIN_REQUESTS - 1), ((1,) * 9, 3)])
def test_too_few_requests_are_refused(levels, count):
    fit = fit_of(profile(linear(0.01), levels, count))
    assert fit.reason.code is FitReason.TOO_FEW_REQUESTS
    assert (fit.model, fit.error_pct, fit.checks) == (None, None, [])


def test_a_server_under_a_cpu_quota_passes():
    fit = fit_of(profile(throttled(linear(0.002, 0.003, jitter=0.1)), (1, 2, 4), 600))
    assert fit.passes


def test_open_loops_are_held_out_by_their_rate():
    seconds = linear(request_s=0.01, jitter=0.1)
    fit = fit_of([open_loop(seconds, rate, 600, slots=1) for rate in (70, 20, 45)])
    assert fit.passes
    assert len({check.at for check in fit.checks if check.is_held_out_load}) == 1
    assert fit.seen.utilisation == pytest.approx(0.7, abs=0.1)


def test_a_chat_server_is_checked_on_each_latency():
    draws, recordings = np.random.default_rng(0), []
    for level in (1, 2, 4):
        lengths = draws.integers(50, 400, 60), draws.integers(10, 60, 60)
        requests = Requests(np.arange(60) * 1e-4, *lengths, level)
        timings = StepModel(0.01, 1e-4, 2e-4).replay(requests, SLOTS)
        recordings.append(Recording(requests, timings, np.ones(60, bool)))

    fit = fit_latency("chat", recordings, SLOTS)

    assert fit.passes
    assert isinstance(fit.model, StepModel)
    assert {check.latency for check in fit.checks} == {"ttft", "itl", "latency"}
    assert fit.error_pct < 5
