"""The throughput and latency of a point, computed from its request records."""

from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotenant.benchmark.metrics.request_metrics import Window, point_metrics, tokens_in
from cotenant.benchmark.metrics.validity import flag_point
from tests.support.builders import at, failed, load, request, steady

requests = st.builds(
    request,
    start_s=st.floats(0, 9.9),
    ttft_ms=st.floats(1, 2000),
    gap_ms=st.floats(0.1, 300),
    tokens=st.integers(1, 12),
)
loads = st.lists(st.lists(requests, min_size=1, max_size=6), min_size=1, max_size=3).map(
    lambda lists: [load(each, f"t{index}") for index, each in enumerate(lists)]
)


def test_the_three_throughputs_differ_when_tenants_are_staggered():
    figures = point_metrics([steady("a"), steady("b", start_s=5)])
    assert figures.window == Window(at(5), at(10))
    assert figures.device.tokens_per_s == 2 * 5 * 16 / 5
    assert figures.device.tokens_per_s_summed == 2 * 160 / 10
    assert figures.device.tokens_per_s_span == pytest.approx(320 / 14.25)
    assert figures.start_spread_ms == 5000


def test_a_request_that_straddles_the_windows_end_counts_in_part():
    figures = point_metrics([load([request(0), request(9.75)])])
    assert figures.device.window_tokens == 4 + 2


def test_a_chunk_of_several_tokens_is_weighted():
    assert tokens_in(Window(at(0), at(0.25)), load([request(0, output_tokens=12)])) == 6


def test_a_counted_run_stops_sending_at_its_last_request():
    assert point_metrics([steady(duration_s=None)]).window == Window(at(0), at(9))


def test_percentiles_pool_requests_instead_of_averaging_tenants():
    quick = load([request(second, ttft_ms=10) for second in range(9)], "quick")
    slow = load([request(0, ttft_ms=1000)], "slow")
    assert point_metrics([quick, slow]).device.ttft_p50_ms == 10


def test_what_is_not_known_is_none_and_never_zero():
    nothing = asdict(point_metrics([load([failed(0), failed(5)])]).device)
    assert {key: value for key, value in nothing.items() if value is not None} == {
        "requests": 0,
        "failed_requests": 2,
    }
    uncounted = point_metrics([load([request(0), request(1, output_tokens=None)])]).device
    assert (uncounted.tokens_per_s, uncounted.tokens_per_s_summed, uncounted.cached_tokens) == (
        None,
    ) * 3


@given(loads, st.floats(-2, 15))
def test_every_token_arrives_exactly_once(loads, cut_s):
    for each in loads:
        halves = [Window(at(-5), at(cut_s)), Window(at(cut_s), at(99))]
        total = sum(request.output_tokens for request in each.requests)
        assert sum(tokens_in(half, each) for half in halves) == pytest.approx(total)


@given(loads)
def test_tenants_add_up_to_the_device_in_any_order(loads):
    figures, backwards = point_metrics(loads), point_metrics(loads[::-1])
    assert asdict(figures.device) == pytest.approx(asdict(backwards.device))
    own = figures.tenants.values()
    assert figures.device.tokens_per_s == pytest.approx(sum(each.tokens_per_s for each in own))
    assert figures.device.window_tokens <= figures.device.output_tokens + 1e-9
    assert figures.device.ttft_p50_ms <= figures.device.ttft_p99_ms


@given(loads, requests)
def test_warm_up_and_failures_change_no_metric(loads, extra):
    noise = [extra._replace(is_warmup=True), extra._replace(error_type="Cut", start_ns=at(9.95))]
    noisy = [replace(loads[0], requests=loads[0].requests + noise), *loads[1:]]
    assert point_metrics(noisy).device == replace(point_metrics(loads).device, failed_requests=1)


@given(loads, st.integers(-(10**17), 10**17))
def test_the_clocks_origin_changes_no_metric(loads, shift):
    def shifted(each):
        moved = [
            r._replace(start_ns=r.start_ns + shift, end_ns=r.end_ns + shift) for r in each.requests
        ]
        phase = replace(
            each.phase, start_ns=each.phase.start_ns + shift, end_ns=each.phase.end_ns + shift
        )
        return replace(each, requests=moved, phase=phase)

    assert point_metrics([shifted(each) for each in loads]).device == point_metrics(loads).device


@pytest.mark.parametrize(
    ("loads", "flags"),
    [
        ([steady("a", sent=10), steady("b", start_s=0.1)], []),
        ([load([*steady().requests, failed(3)])], ["errors"]),
        ([steady(tokens=12)], ["short_outputs"]),
        ([steady(sent=11)], ["incomplete"]),
        ([steady(cancelled=True)], ["incomplete"]),
        ([steady("a"), steady("b", start_s=5)], ["short_window"]),
        ([steady("a"), load([], "b")], ["short_window"]),
        ([load([request(0, gap_ms=1000, tokens=16)])], ["short_window"]),
    ],
)
def test_a_point_is_judged_by_its_records(loads, flags):
    assert list(flag_point(loads, point_metrics(loads))) == flags


@pytest.mark.parametrize(
    ("ttft_ms", "error_pct", "flags"), [(4850, 0, []), (5350, -45, ["short_window"])]
)
def test_a_window_that_cuts_off_a_whole_wave_of_tokens_is_flagged(ttft_ms, error_pct, flags):
    latency_s = (ttft_ms + 150) / 1000
    waves = [request(n * latency_s, ttft_ms, gap_ms=10, tokens=16) for n in (0, 1)]
    loads = [load(waves, duration_s=10.001)]
    figures = point_metrics(loads)
    assert figures.edge_error_pct == pytest.approx(error_pct, abs=0.1)
    assert list(flag_point(loads, figures)) == flags
