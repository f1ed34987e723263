"""The metrics and flags of embedding, reranking, transcription and batch tenants, and of a mix."""

import logging
from dataclasses import replace
from functools import partial

import pytest

from cotenant.benchmark.load.levels import log_point
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.benchmark.metrics.records import GeneratorReport, Phase, TenantLoad, Work
from cotenant.benchmark.metrics.request_metrics import Window, steps_in, work_rates
from cotenant.config.identity import EXTERNAL_MODE
from tests.support.builders import at, failed, load, plan, request, steady
from tests.support.mixes import mix_plan

WINDOW = Window(at(0), at(10))
EMBED, HEAR = Work("embedding", "embed", inputs=8), Work("transcription", "hear", audio_s=5)
TOKEN_METRICS = ("tokens_per_s", "output_tokens", "ttft_p50_ms", "itl_p99_ms", "window_tokens")
RATES = ("requests_per_s", "inputs_per_s", "real_time_factor", "steps_per_s")


def reply(start_s, latency_ms, **changes):
    """Return a request whose reply is not streamed."""
    whole = request(start_s, latency_ms, tokens=1, **changes)
    return whole._replace(ttft_ms=None, chunk_gaps_ms=None, output_tokens=None)


def served(work, latencies_ms, tenant="tenant-2", failures=0, **phase):
    """Return an open loop of 10 s whose requests are evenly spaced."""
    due_s = [10 * number / len(latencies_ms) for number in range(len(latencies_ms))]
    requests = [reply(due_s[n], ms, number=n) for n, ms in enumerate(latencies_ms)]
    requests += [failed(9.99) for _ in range(failures)]
    made = load(requests, tenant, due_ns=[at(each) for each in due_s], **phase)
    return replace(made, work=work, asked_output_tokens=None)


def job(reports, tenant="tenant-3", service="tiny-training"):
    phase = Phase(at(-0.25), at(12), progress=[(at(time_s), steps) for time_s, steps in reports])
    return TenantLoad(tenant, phase, [], None, Work("batch", service))


TRAINING = job([(-1, 100), (1, 110), (4, 116), (8, 124), (12, 140)])


@pytest.fixture
def mix(own_templates):
    """Return a function that computes a point of a chat model, an embedding model and a job."""

    def values(embedding, training=TRAINING, **slo):
        talk = {"model": "talk", "concurrency": 1, "slo_ttft_ms": 150}
        embed = {"model": "embed", "rate": 1, "inputs": 8, **slo}
        run_plan = mix_plan(own_templates, talk, embed, {"model": "tiny-training"})
        loads = [replace(steady(), work=Work("chat", "talk")), embedding, training]
        return point_values(loads, run_plan.levels[0], run_plan)

    return values


def test_rates_count_the_successes_that_end_inside_the_window():
    # The last request starts at 9 s and ends at 10.5 s.
    late = served(EMBED, [100] * 9 + [1500], failures=3)
    assert work_rates([late], WINDOW) == (0.9, 7.2, None, None)
    other = served(replace(EMBED, service="other", inputs=2), [100] * 5)
    assert work_rates([late, other], WINDOW)[:2] == pytest.approx((1.4, 8.2))


@pytest.mark.parametrize(
    ("spans_s", "per_s"),
    [
        # One request at a time takes 3 s.
        ([(0, 3), (3, 6), (6, 9), (9, 12)], 1 / 3),
        # The same server has two more in its queue, which gets no more done.
        ([(0, 3), (0, 6), (0, 9), (3, 12), (6, 15), (9, 18)], 1 / 3),
        # Another one works on two at once.
        ([(0, 4), (4, 8), (8, 12)] * 2, 2 / 4),
        # A server that stalls gets little for its last request.
        ([(0, 1), (1, 91)], 1.1 / 10),
    ],
)
def test_a_closed_loops_rate_does_not_depend_on_where_the_window_cuts_it(spans_s, per_s):
    requests = [reply(start_s, 1000 * (end_s - start_s)) for start_s, end_s in spans_s]
    closed = replace(load(requests), work=HEAR)
    assert work_rates([closed], WINDOW).requests_per_s == pytest.approx(per_s)


def test_the_real_time_factor_is_all_latency_over_all_audio():
    short, long = served(HEAR, [500, 1500]), served(replace(HEAR, audio_s=30), [3000])
    assert work_rates([short], WINDOW) == (0.2, None, 0.2, None)
    assert work_rates([short, long], WINDOW).real_time_factor == 5 / 40


def test_a_rate_that_is_unknown_or_would_add_unlike_work_is_none():
    embedding, unknown = served(EMBED, [100]), (None,) * 4
    assert work_rates([embedding], None) == unknown
    assert work_rates([served(EMBED, [], failures=2)], WINDOW) == unknown
    assert work_rates([embedding, served(HEAR, [100])], WINDOW) == unknown
    assert work_rates([TRAINING, job(((-1, 0), (11, 9)), service="other")], WINDOW) == unknown
    assert work_rates([TRAINING, TRAINING], WINDOW).steps_per_s == 5.4


@pytest.mark.parametrize(
    ("reports", "steps"),
    [
        # These give 105 steps at 0 s, and 132 at 10 s.
        ([(-1, 100), (1, 110), (8, 124), (12, 140)], 27),
        ([(0, 7), (10, 19)], 12),
        ([(1, 110), (12, 140)], None),
        ([(-1, 100), (8, 124)], None),
        ([], None),
    ],
)
def test_steps_are_interpolated_between_reports_and_never_guessed(reports, steps):
    assert steps_in(WINDOW, job(reports)) == steps


def test_each_tenant_of_a_mix_has_only_the_metrics_of_its_kind(mix):
    point, tenants = mix(served(EMBED, [100] * 5 + [300] * 5))
    chat, embedding, training = tenants.values()
    assert (point["requests"], point["failed_requests"], point["flags"]) == (20, 0, {})
    unlike = (*TOKEN_METRICS, *RATES, "input_tokens", "latency_p50_ms", "fairness")
    assert {point[name] for name in (*unlike, "goodput_tokens_per_s")} == {None}
    assert [chat[name] for name in ("tokens_per_s", *RATES)] == [16, 1, None, None, None]
    assert [embedding[name] for name in ("latency_p50_ms", *RATES)] == [200, 1, 8, None, None]
    assert [training[name] for name in ("requests", *RATES)] == [None, None, None, None, 2.7]
    assert {row[name] for row in (embedding, training) for name in TOKEN_METRICS} == {None}
    loads = [(row["concurrency"], row["request_rate_per_s"]) for row in tenants.values()]
    assert loads == [(1, None), (None, 1), (None, None)]


@pytest.mark.parametrize(
    ("slo", "attained_pct", "is_met"),
    [
        ({}, None, True),
        ({"slo_latency_ms": 300}, 100, True),
        ({"slo_latency_ms": 299}, 90, False),
        ({"slo_latency_ms": 299, "slo_percentile": 90}, 90, True),
    ],
)
def test_a_mix_passes_only_if_each_service_meets_its_own_slo(mix, slo, attained_pct, is_met):
    point, tenants = mix(served(EMBED, [100] * 9 + [300]), **slo)
    assert [row["slo_attainment_pct"] for row in tenants.values()] == [100, attained_pct, None]
    assert (point["slo_attainment_pct"], point["slo_met"]) == (attained_pct or 100, is_met)


def test_a_failed_request_misses_a_latency_slo_and_its_flag_names_the_service(mix):
    point, _ = mix(served(EMBED, [100] * 8, failures=2), slo_latency_ms=1000)
    assert (point["slo_attainment_pct"], point["slo_met"]) == (80, False)
    assert list(point["flags"]) == ["errors"]
    assert point["flags"]["errors"].startswith("embed (tenant-2): 2 of 10")


@pytest.mark.parametrize(
    ("reports", "flag"),
    [
        ([(-1, 1), (3, 2), (7, 3), (11, 4)], "short_window"),
        ([(-1, 1)], "short_window"),
        ([(-1, 1), (1, 2), (2, 3), (3, 4)], "incomplete"),
    ],
)
def test_a_job_that_reports_seldom_or_falls_silent_is_excluded(mix, reports, flag):
    flags = mix(served(EMBED, [100] * 10), job(reports)).point["flags"]
    assert list(flags) == [flag]
    assert flags[flag].startswith("tiny-training (tenant-3): ")


def test_an_overloaded_service_is_flagged_by_the_requests_that_end_after_the_window(mix):
    flags = mix(served(EMBED, [100] * 7 + [5000] * 3)).point["flags"]
    assert flags["short_window"].startswith("embed: 30% of the requests")


@pytest.mark.parametrize("delay", ["ttft_error_ms", "run_queue_wait_ms"])
@pytest.mark.parametrize(("delay_ms", "flags"), [(5, []), (15, ["saturated_generator"])])
def test_the_generators_delays_are_held_against_a_whole_replys_latency(delay, delay_ms, flags):
    delays = {"read_lag_ms": [0] * 10, "ttft_error_ms": [0] * 10, "run_queue_wait_ms": [0] * 10}
    report = GeneratorReport(**delays | {delay: [delay_ms] * 10})
    assert list(point_values([served(EMBED, [100] * 10, generator=report)]).point["flags"]) == flags


@pytest.mark.parametrize(("mode", "names_the_site"), [("cpu_shared", True), (EXTERNAL_MODE, False)])
def test_a_slow_generators_advice_names_the_site_only_if_there_is_one(mode, names_the_site):
    run_plan = plan()
    run_plan = run_plan.model_copy(update={"mode": run_plan.mode.model_copy(update={"name": mode})})
    late = served(EMBED, [100] * 10, generator=GeneratorReport(ttft_error_ms=[15] * 10))
    reason = point_values([late], plan=run_plan).point["flags"]["saturated_generator"]
    assert ("resources.load" in reason) == names_the_site


def test_copies_of_one_service_have_a_fairness_of_their_requests():
    copy = partial(served, EMBED)
    # They finish 10 of 10 and 5 of 10 requests, which gives 1.5² / (2 * 1.25).
    loads = [copy([100] * 10, "tenant-1"), copy([100] * 5 + [9000] * 5)]
    assert point_values(loads).point["fairness"] == pytest.approx(0.9)


def test_the_log_has_a_line_for_each_listed_service_only(mix, caplog):
    caplog.set_level(logging.INFO)
    level = plan().levels[0]
    log_point(level._replace(arrival="services"), "gpu", mix(served(EMBED, [100] * 10)))
    assert [line.partition(",")[0] for line in caplog.messages[1:4]] == [
        "talk (tenant-1): 16.0 tokens/s",
        "embed (tenant-2): 8.0 inputs/s",
        "tiny-training (tenant-3): 2.70 steps/s",
    ]
    caplog.clear()
    log_point(level, "cpu", point_values([steady(), steady("tenant-2")], level, plan()))
    [line] = caplog.messages
    assert "32.0 tokens/s, 20 requests, 0 failed" in line
