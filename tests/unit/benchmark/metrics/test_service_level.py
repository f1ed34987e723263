"""A point's SLO attainment, fairness and overlap, and when they are unknown."""

import re
from dataclasses import replace

import pytest

from cotenant.benchmark.load.levels import await_no_backlog
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.benchmark.metrics.validity import why_saturated
from cotenant.common.errors import CotenantError
from cotenant.config.levels import Level
from cotenant.config.params import Goal
from tests.support.builders import at, failed, load, plan, request, scheduled, steady

GOAL = Goal(slo_ttft_ms=200, slo_itl_ms=20, slo_percentile=90)


def point(*loads, goal=GOAL):
    return point_values(loads, goal=goal).point


def second_tenant_with(*others, **phase):
    good = steady("tenant-2").requests[len(others) :]
    return load([*good, *others], "tenant-2", **phase)


@pytest.mark.parametrize(
    "miss",
    [request(0, 201, 10, 16), request(0, 100, 21, 16), failed(0)],
    ids=["ttft", "itl", "failure"],
)
def test_a_point_attains_what_its_worst_tenant_does(miss):
    once = point(steady(), second_tenant_with(miss))
    assert (once["slo_attainment_pct"], once["slo_met"]) == (90, True)
    assert once["goodput_tokens_per_s"] == pytest.approx(19 * 16 / 10)
    # 18 of 20 together would still be 90%.
    twice = point(steady(), second_tenant_with(miss, miss))
    assert (twice["slo_attainment_pct"], twice["slo_met"]) == (80, False)


def test_requests_without_a_record_are_misses():
    assert point(second_tenant_with(sent=20))["slo_attainment_pct"] == 50
    due = scheduled(range(10))
    unsent = point(replace(due, requests=due.requests[:4]))
    assert unsent["slo_attainment_pct"] == 40
    assert re.search(r"\b10 .* 4 sent", unsent["flags"]["incomplete"])


def test_what_cannot_be_known_is_not_claimed():
    unstreamed = load([request(0)._replace(ttft_ms=None), request(1)])
    idle = scheduled([], "tenant-2")
    for unknown in (point(steady(), goal=Goal()), point(unstreamed), point(scheduled([1]), idle)):
        assert (unknown["slo_attainment_pct"], unknown["slo_met"]) == (None, None)
    assert point(scheduled([1], ttft_ms=900), idle)["slo_met"] is False
    assert "no request was due" in point(scheduled([1]), idle)["flags"]["short_window"]


def test_fairness_weighs_each_tenant_by_its_part_of_the_load():
    busy, quiet = steady(tokens=48), steady("tenant-2")
    assert point(busy, quiet)["fairness"] == pytest.approx(16 / 20)
    weighted = point_values([busy, quiet], Level(1, 4), plan(load_split=[3, 1]))
    assert weighted.point["fairness"] == pytest.approx(1)
    assert [own["concurrency"] for own in weighted.tenants.values()] == [3, 1]
    assert point(scheduled(range(9)), scheduled([5], "tenant-2"))["fairness"] == pytest.approx(1)
    assert point(busy, load([failed(0)], "tenant-2"))["fairness"] == 0.5
    assert point(busy)["fairness"] is None


def test_overlap_is_the_part_of_the_span_with_all_at_work():
    late = point(steady(), steady("tenant-2", start_s=3))
    assert late["overlap_pct"] == pytest.approx(100 * 6.25 / 12.25)
    assert point(steady(), steady("tenant-2", start_s=30))["overlap_pct"] == 0


def test_a_quiet_tenants_late_request_does_not_shorten_an_open_window():
    both = point(scheduled(range(10)), scheduled([8], "tenant-2"))
    assert (both["window_start_ns"], both["window_end_ns"]) == (at(0), at(10))
    assert (both["flags"], both["overlap_pct"], both["start_spread_ms"]) == ({}, 100, 0)
    assert both["tokens_per_s"] == pytest.approx(11 * 16 / 10)


def test_an_open_loops_edge_error_is_what_came_after_the_window():
    behind = point(scheduled(range(10), ttft_ms=4000))
    assert behind["edge_error_pct"] == pytest.approx(-40)
    assert behind["flags"]["short_window"].startswith("40%")


def test_a_traces_replies_are_each_held_to_their_own_length():
    assert point(scheduled([1, 2], asked_tokens=[16, 16]))["flags"] == {}
    assert "not 24" in point(scheduled([1, 2], asked_tokens=[16, 32]))["flags"]["short_outputs"]


@pytest.mark.parametrize("state", [{"lag_ms": 150}, {"busy_pct": 95}])
@pytest.mark.parametrize("ttft_ms", [100, 900])
def test_a_saturated_generator_proves_nothing_either_way(state, ttft_ms):
    found = point(scheduled(range(9), ttft_ms=ttft_ms, **state))
    assert found["slo_met"] is None
    assert found["send_lag_p99_ms"] == pytest.approx(state.get("lag_ms", 1))
    assert found["generator_busy_pct"] == state.get("busy_pct")


def test_a_lag_counts_only_beside_the_time_to_first_token():
    assert why_saturated(89, 150, 1000)
    assert not why_saturated(89, 150, 2000)
    assert not why_saturated(None, None, None)


def test_only_a_server_that_left_requests_unserved_is_waited_for():
    asked, loads = [], [steady(), second_tenant_with(failed(0))]
    assert await_no_backlog(loads, asked.append)
    assert not await_no_backlog(loads[:1], asked.append)
    assert asked == ["tenant-2"]
    with pytest.raises(CotenantError, match=r"tenant-2 has not recovered .* busy"):
        await_no_backlog(loads, lambda _: "busy", limit_s=-1)
