"""Open loops on the real stack."""

import pytest

pytestmark = pytest.mark.long


def test_a_search_brackets_the_rate_of_unequal_tenants(stack):
    stack.copy_template("suites/quick", "impatient", request_timeout_s=6)
    run = stack.trigger(
        "bench_cpu_shared",
        suite="impatient",
        search="rate",
        rates=[2],
        slo_ttft_ms=2000,
        slo_percentile=90,
        price_per_hour=1,
        load_split=[2, 1],
        models=["nimble", "smollm2-135m"],
        duration_s=10,
        input_tokens=4,
        output_tokens=4,
    )
    assert run.ending() == "success", run.stored()
    [row], [found] = run.stored(), run.stored("capacities")
    points = sorted(run.stored("points"), key=lambda point: point["load"])
    shown = ("load", "slo_attainment_pct", "flags", "generator_busy_pct", "send_lag_p99_ms")
    print(found, *([point[key] for key in shown] for point in points), sep="\n")
    assert row["model"] == "nimble,smollm2-135m"
    assert found["rankable"]
    assert found["outcome"] in ("bracketed", "none_met")
    assert found["points"] == len(points) <= 8
    assert points[-1]["slo_met"] is False
    for point in points:
        assert point["concurrency"] is None
        assert point["requests"] + point["failed_requests"] == round(10 * point["load"])
    models = {(each["tenant"], each["model"]) for each in run.stored("tenant_points")}
    assert models == {("tenant-1", "nimble"), ("tenant-2", "smollm2-135m")}
    assert stack.leftovers() == []


def test_a_trace_is_replayed_and_kept(stack):
    run = stack.trigger("bench_cpu_shared", model="nimble", trace="made-up-example")
    assert run.ending() == "success", run.stored()
    [point] = run.stored("points")
    assert (point["arrival"], point["load"], point["requests"]) == ("trace", 0.8, 12)
    assert "traces/made-up-example.jsonl" in [each["name"] for each in run.stored("artifacts")]
