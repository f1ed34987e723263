"""A point is excluded if, and only if, the load generator distorted it."""

import json
import math
import re
from dataclasses import replace

import pytest

from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.benchmark.metrics.records import GeneratorReport, Phase, TenantLoad
from cotenant.benchmark.plan.rate_search import next_level
from cotenant.config.params import Goal
from tests.support.builders import at, failed, plan, request

GOAL = Goal(slo_ttft_ms=10_000)
DURATION_S = 10


def tenant(requests, name="tenant-1", due_s=None, sent=None, busy_pct=20, asked=4, **generator):
    """Return a tenant's load of 10 s. A delay is one value for all requests, or a list."""
    numbered = [each._replace(number=number) for number, each in enumerate(requests)]
    for delay in ("read_lag_ms", "ttft_error_ms", "run_queue_wait_ms"):
        given = generator.get(delay, 0.0)
        given = given if isinstance(given, list) else [given] * len(requests)
        generator[delay] = given + [0.0] * (len(requests) - len(given))
    phase = Phase(
        at(0),
        max(at(DURATION_S), *(each.end_ns for each in requests)),
        DURATION_S,
        len(requests) if sent is None else sent,
        busy_pct=busy_pct,
        due_ns=due_s and [at(each) for each in due_s],
        generator=GeneratorReport(**generator),
    )
    return TenantLoad(name, phase, numbered, asked)


def closed(slots=4, pause_ms=0, ttft_ms=40, gap_ms=20, tokens=4, **more):
    turn_s = (ttft_ms + (tokens - 1) * gap_ms + pause_ms) / 1000
    starts = [turn * turn_s for turn in range(math.ceil(DURATION_S / turn_s)) for _ in range(slots)]
    requests = [request(start_s, ttft_ms, gap_ms, tokens) for start_s in starts]
    return tenant(requests, **{"concurrency": slots} | more)


def open_loop(late_s=lambda number: 0.001, ttft_ms=20, count=200, **more):
    due_s = [number / 20 for number in range(200)]
    requests = [request(due_s[n] + late_s(n), ttft_ms, 5) for n in range(count)]
    return tenant(requests, due_s=due_s, **more)


def point(*loads):
    return point_values(loads, goal=GOAL).point


def excluded(*loads):
    found = point(*loads)
    assert found["slo_met"] is None
    return found["flags"]


def is_valid(*loads):
    found = point(*loads)
    return (found["flags"], found["slo_met"]) == ({}, True)


def test_the_load_that_was_reached_is_stored_for_the_whole_device():
    other = closed(name="tenant-2", slots=2, read_lag_ms=0.5, run_queue_wait_ms=0.25)
    found = point(closed(throttled_pct=1.5), other)
    assert found["flags"] == {}
    assert found["concurrency_reached"] == pytest.approx(6)
    assert found["rate_reached_per_s"] == pytest.approx(60)
    assert (found["read_lag_p99_ms"], found["run_queue_wait_p99_ms"]) == (0.5, 0.25)
    assert found["generator_throttled_pct"] == 1.5


def test_slots_that_stand_empty_exclude_a_closed_loop():
    assert is_valid(closed(pause_ms=2))
    assert list(excluded(closed(pause_ms=4))) == ["load_not_reached"]
    reason = excluded(closed(pause_ms=100))["load_not_reached"]
    assert re.match(r"tenant-1: 2\.00 .* not 4\b", reason)


def test_one_tenants_shortfall_is_not_hidden_by_a_larger_one():
    flags = excluded(closed(slots=64), closed(name="tenant-2", slots=1, pause_ms=25))
    assert flags["load_not_reached"].startswith("tenant-2: 0.80 requests")


def test_requests_that_the_server_refuses_at_once_are_its_own_errors():
    refused = tenant([failed(number / 10) for number in range(100)], concurrency=4)
    found = point(refused)
    assert "errors" in found["flags"]
    assert "load_not_reached" not in found["flags"]


def test_a_schedule_that_is_sent_too_slowly_is_not_reached_even_if_the_server_is_slow():
    flags = point(open_loop(lambda number: number / 100, ttft_ms=30_000))["flags"]
    assert re.search(r"16\.75 .* 20\b", flags["load_not_reached"])


def test_requests_that_were_never_sent_are_the_generators_limit_and_no_lost_records():
    flags = excluded(open_loop(count=198))
    assert list(flags) == ["load_not_reached"]
    assert "198 of 200" in flags["load_not_reached"]
    assert "incomplete" in point(open_loop(count=198, sent=200))["flags"]


def test_a_last_request_that_slips_past_the_end_costs_nothing():
    due_s = [1, 2, 3, 4, 9.999]
    assert is_valid(tenant([request(each + 0.002, 20, 5) for each in due_s], due_s=due_s))


@pytest.mark.parametrize(
    ("late_ms", "ttft_ms", "valid"),
    [(8, 20, True), (12, 20, False), (60, 20, False), (60, 800, True), (90, 800, False)],
)
def test_late_sending_is_judged_against_the_ttft(late_ms, ttft_ms, valid):
    load = open_loop(lambda number: late_ms / 1000 * (number % 20 == 0), ttft_ms)
    assert list(point(load)["flags"]) == ([] if valid else ["saturated_generator"])


@pytest.mark.parametrize(
    ("errors_ms", "ttft_ms", "valid"),
    [(1.5, 20, True), (4.0, 20, False), (4.0, 200, True), (19.0, 200, False)],
)
def test_a_ttft_that_may_be_too_long_is_judged_against_its_size(errors_ms, ttft_ms, valid):
    load = closed(ttft_ms=ttft_ms, gap_ms=200, ttft_error_ms=errors_ms)
    assert list(point(load)["flags"]) == ([] if valid else ["saturated_generator"])


def test_a_few_late_reads_exclude_a_point_whose_tail_they_make():
    due_s = [number / 20 for number in range(200)]
    requests = [request(each, 65 if each < 0.5 else 21, 5) for each in due_s]
    assert is_valid(tenant(requests, due_s=due_s))
    flags = excluded(tenant(requests, due_s=due_s, ttft_error_ms=[44.0] * 10))
    assert re.search(r"TTFT p99 .* 21\.0 to 65\.0 ms", flags["saturated_generator"])


def test_a_late_first_token_must_not_shrink_the_itl_either():
    load = closed(ttft_ms=900, gap_ms=10, ttft_error_ms=30.0)
    assert re.search(r"ITL p50 .* 10\.0 to 20\.0 ms", excluded(load)["saturated_generator"])


@pytest.mark.parametrize(
    ("waits_ms", "ttft_ms", "valid"),
    [
        (4.0, 20, False),
        ([4.0] * 10, 20, True),
        ([9.0] * 10, 20, False),
        (30.0, 400, True),
        (None, 20, True),
    ],
    ids=["always", "a slice now and then", "in the tail", "beside a slow server", "no schedstat"],
)
def test_the_wait_for_a_cpu_is_judged_against_the_ttft(waits_ms, ttft_ms, valid):
    load = closed(ttft_ms=ttft_ms, run_queue_wait_ms=waits_ms)
    assert list(point(load)["flags"]) == ([] if valid else ["saturated_generator"])


def test_a_busy_worker_whose_numbers_are_right_excludes_nothing():
    assert is_valid(closed(busy_pct=95, read_lag_ms=15.0))


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({"throttled_pct": 40, "busy_pct": 90}, "raise or remove the limit"),
        ({"busy_pct": 90, "run_queue_wait_ms": 9.0}, "which adds workers"),
        ({"run_queue_wait_ms": 9.0}, "load_cores or load_node_selector"),
        ({}, "ask for longer replies"),
    ],
)
def test_the_reason_says_what_to_change(state, advice):
    assert advice in excluded(closed(pause_ms=50, **state))["load_not_reached"]


def timed_out(error_type, message):
    due_s = [number / 20 for number in range(200)]
    failure = {"error_type": error_type, "error_message": message}
    requests = [failed(each + 0.05)._replace(end_ns=at(each + 2), **failure) for each in due_s]
    return tenant(requests, due_s=due_s)


@pytest.mark.parametrize(
    "failure", [("TimeoutError", ""), ("Internal Server Error", "Too many open files")]
)
def test_an_overloaded_server_stays_a_result(failure):
    found = point(timed_out(*failure))
    assert (list(found["flags"]), found["slo_met"]) == (["errors"], False)


@pytest.mark.parametrize("words", ["Too many open files", "Cannot assign requested address"])
def test_the_generators_own_failures_are_not_the_servers(words):
    flags = excluded(timed_out("ClientConnectorError", f"Cannot connect to host [{words}]"))
    assert words in flags["saturated_generator"]


def test_a_search_that_meets_the_generators_limit_finds_no_rate_that_misses():
    params, verdicts = plan(search="rate", slo_ttft_ms=100).params, {}
    while level := next_level(params, {each: met is True for each, met in verdicts.items()}):
        verdicts[level] = point(open_loop(lambda _: 0.5 * (level.load > 20)))["slo_met"]
    assert set(verdicts.values()) == {True, None}


def test_replies_far_longer_than_asked_are_flagged():
    assert is_valid(closed(tokens=5))
    reason = point(closed(tokens=40))["flags"]["long_outputs"]
    assert re.match(r"tenant-1: .* 40\.0 tokens .* not 4\b", reason)


def test_a_phase_of_the_first_release_gives_the_values_that_were_stored_for_it():
    phase = {"start_ns": at(0), "end_ns": at(11), "duration_s": 10, "sent": 50, "busy_pct": 20}
    files = {"p/t/phase.json": json.dumps(phase).encode(), "p/t/profile_export.jsonl": b""}
    requests = [request(number / 5, 10, 1, 40) for number in range(50)]
    found = point(replace(parse_phase(files, "t", 4), requests=requests))
    assert (found["flags"], found["slo_met"], found["concurrency_reached"]) == ({}, True, None)
