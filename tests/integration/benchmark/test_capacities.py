"""The view `capacities`, and a rate search that resumes from stored points."""

from uuid import uuid4

import pytest

from cotenant.benchmark.plan.rate_search import next_level
from cotenant.benchmark.store.runs import SearchRows
from cotenant.config.levels import Level
from tests.support.builders import at, failed, load, plan, scheduled
from tests.support.stored_run import StoredAttempt

SLO = {"slo_ttft_ms": 500, "price_per_hour": 3.6, "duration_s": 10}


def loads(kind):
    second = {
        "met": lambda: scheduled(range(9), "tenant-2"),
        "slow": lambda: scheduled(range(9), "tenant-2", ttft_ms=600),
        "saturated": lambda: scheduled(range(9), "tenant-2", busy_pct=99),
        "down": lambda: load([failed(1)], "tenant-2", due_ns=[at(1)]),
    }
    return [scheduled(range(9)), second[kind]()]


def capacity(rows, run_id):
    [row] = rows("SELECT * FROM results.capacities WHERE run_id = %s", run_id)
    return row


@pytest.mark.parametrize(
    ("kinds", "outcome", "met", "missed"),
    [
        (["met", "met", "down"], "bracketed", 2, 3),
        (["met", "slow", "met"], "bracketed", 1, 2),
        (["met", "met", "met"], "met_at_highest", 3, None),
        (["met", "saturated"], "unproven_above", 1, None),
        (["down", "met"], "none_met", None, 1),
        (["saturated"], "unproven", None, None),
        (["slow", "met", "met", "slow"], "bracketed", 3, 4),
        (["slow", "slow", "met", "met"], "none_met", None, 1),
    ],
)
def test_capacity_follows_from_the_loads_and_overload_fails_no_run(
    engine, rows, kinds, outcome, met, missed
):
    run_plan = plan(rates=list(range(1, len(kinds) + 1)), **SLO)
    attempt = StoredAttempt(engine, uuid4(), made=run_plan)
    attempt.finish({level: loads(kind) for level, kind in zip(run_plan.levels, kinds, strict=True)})
    row = capacity(rows, attempt.run_id)
    found = [row[key] for key in ("outcome", "highest_load_met", "lowest_load_missed", "points")]
    assert found == [outcome, met, missed, len(kinds)]
    assert (row["rankable"], row["searched"], row["joules_per_token"]) == (True, False, None)
    assert row["goodput_tokens_per_s"] == (met and pytest.approx(28.8))
    assert row["cost_per_million_tokens"] == (met and pytest.approx(1000 / 28.8))
    assert attempt.row.valid_levels() == set(run_plan.levels)


def test_a_load_counts_only_if_every_trial_met_it(engine, rows):
    attempt = StoredAttempt(engine, uuid4(), made=plan(rates=[1, 2], trials=2, **SLO))
    attempt.finish({Level(*each, "poisson"): loads("met") for each in [(1, 1), (2, 1), (1, 2)]})
    row = capacity(rows, attempt.run_id)
    assert (row["highest_load_met"], row["rankable"]) == (1, False)


def test_a_search_resumes_from_its_valid_points_only(engine, rows):
    run_plan, run_id = plan(search="rate", **SLO), uuid4()

    def search(limit, steps, after):
        attempt, tried = StoredAttempt(engine, run_id, made=run_plan), []
        stored = SearchRows(engine, run_plan, run_id, attempt.number)
        stored.resume()
        while (level := next_level(run_plan.params, stored.met())) and len(tried) < steps:
            attempt.store.add_point(level, loads("met" if level.load <= limit else "down"))
            tried.append(level.load)
        if not level:
            stored.conclude()
        attempt.finish({}, after)
        return tried, attempt.row.outcome()[0]

    assert search(limit=0, steps=2, after=None) == ([1, 0.595], "failed")
    assert search(limit=5, steps=3, after="holds") == ([1, 2, 4], "failed")
    assert search(limit=5, steps=99, after="holds") == ([8, 5.66, 4.76, 5.19], "succeeded")
    assert search(limit=5, steps=99, after="holds") == ([], "succeeded")
    row = capacity(rows, run_id)
    assert (row["highest_load_met"], row["lowest_load_missed"], row["points"]) == (4.76, 5.19, 7)
    assert (row["searched"], row["arrival"]) == (True, "poisson")
