"""Runs open-loop loads on the real stack: a rate search and a trace replay."""

import pytest


@pytest.mark.long
def test_a_search_brackets_the_rate_of_unequal_tenants(stack):
    stack.copy_template("suites/quick", "short-timeout", request_timeout_s=8)
    # Like nimble, this model gets one thread, since two threads are very slow on a busy machine.
    one_thread = {"args": ["--threads", "1"], "env": {"OMP_NUM_THREADS": "1"}}
    stack.copy_template("workloads/smollm2-135m", "wordy", **one_thread)
    run = stack.trigger(
        "bench_cpu_shared",
        suite="short-timeout",
        search="rate",
        rates=[2],
        slo_ttft_ms=4000,
        slo_percentile=90,
        price_per_hour=1,
        load_split=[2, 1],
        models=["nimble", "wordy"],
        duration_s=10,
        input_tokens=4,
        output_tokens=4,
    )
    assert run.ending() == "success", run.stored()
    [row], [found] = run.stored(), run.stored("capacities")
    points = sorted(run.stored("points"), key=lambda point: point["load"])
    shown = ("load", "slo_attainment_pct", "flags", "generator_busy_pct", "send_lag_p99_ms")
    print(found, *([point[key] for key in shown] for point in points), sep="\n")
    assert row["model"] == "nimble,wordy"
    assert found["rankable"]
    assert found["outcome"] == "bracketed"
    assert 1 < found["lowest_load_missed"] / found["highest_load_met"] < 1.2
    assert found["cost_per_million_tokens"] == pytest.approx(1e6 / 3600 / found["tokens_per_s"])
    assert found["points"] == len(points) <= 8
    for point in points:
        assert point["concurrency"] is None
        assert point["requests"] + point["failed_requests"] == round(10 * point["load"])
    models = {(each["tenant"], each["model"]) for each in run.stored("tenant_points")}
    assert models == {("tenant-1", "nimble"), ("tenant-2", "wordy")}
    assert stack.leftovers() == []


def test_a_trace_is_replayed_and_stored(stack):
    run = stack.trigger("bench_cpu_shared", model="nimble", trace="made-up-example")
    assert run.ending() == "success", run.stored()
    [point] = run.stored("points")
    assert (point["arrival"], point["load"], point["requests"]) == ("trace", 0.8, 12)
    assert "traces/made-up-example.jsonl" in [each["name"] for each in run.stored("artifacts")]
