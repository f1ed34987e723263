"""A point at which the load generator lagged is stored and excluded, but fails no usable run."""

from dataclasses import replace
from uuid import uuid4

import pytest

from cotenant.benchmark.metrics.records import GeneratorReport
from tests.support.builders import plan, scheduled
from tests.support.stored_run import StoredAttempt


def loads(lag_ms, ttft_ms=100):
    tenants = [scheduled(range(9), name, ttft_ms, lag_ms) for name in ("tenant-1", "tenant-2")]
    return [
        replace(each, phase=replace(each.phase, generator=GeneratorReport())) for each in tenants
    ]


def stored(engine, *points):
    run_plan = plan(rates=list(range(1, len(points) + 1)), slo_ttft_ms=500, duration_s=10)
    attempt = StoredAttempt(engine, uuid4(), made=run_plan)
    attempt.finish(dict(zip(run_plan.levels, points, strict=True)))
    return attempt


def test_a_miss_with_a_lagging_generator_is_not_the_servers_limit(engine, rows):
    attempt = stored(engine, loads(lag_ms=1), loads(lag_ms=90, ttft_ms=600))
    of_run = "WHERE run_id = %s"
    valid, lagging = rows(f"SELECT * FROM results.points {of_run} ORDER BY load", attempt.run_id)
    assert (valid["rankable"], valid["slo_met"]) == (True, True)
    assert valid["rate_reached_per_s"] == pytest.approx(1.8)
    assert (lagging["rankable"], lagging["slo_met"]) == (False, None)
    assert lagging["flags"] == ["saturated_generator"]
    [capacity] = rows(f"SELECT * FROM results.capacities {of_run}", attempt.run_id)
    assert (capacity["outcome"], capacity["lowest_load_missed"]) == ("unproven_above", None)
    assert attempt.row.outcome() == ("succeeded", None)
    assert [level.load for level in attempt.row.valid_levels()] == [1]


def test_a_run_without_a_usable_point_fails_and_says_what_to_change(engine):
    status, failure = stored(engine, loads(lag_ms=90)).row.outcome()
    assert status == "failed"
    assert "90.0 ms late" in failure
    assert "resources.load" in failure
