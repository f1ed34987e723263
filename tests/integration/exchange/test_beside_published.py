"""The comparison of a rerun of a published study with that study's results."""

from uuid import uuid4

import pytest

from cotenant.benchmark.store.measurements import Measurements
from cotenant.config.levels import Level
from cotenant.exchange.importers.published import compare_to_published
from cotenant.warehouse.reading import connect
from tests.support.builders import gpu_plan, load, request
from tests.support.stored_run import StoredAttempt


def beside_at(url, run_id):
    with connect(url) as connection:
        return compare_to_published(connection, run_id)


def rerun(engine, after="holds", suite="fixed_cache", **params):
    run_plan = gpu_plan("hami", suite=suite, gpus=1, **params)
    attempt = StoredAttempt(engine, uuid4(), "hami", made=run_plan)
    store = Measurements(engine, run_plan, attempt.run_id, 1)
    loads = []
    for tenant, ttft_ms in zip(run_plan.tenants, (100, 300), strict=True):
        store.tenants.note(tenant.name, device=run_plan.devices[0].name)
        requests = [request(second, ttft_ms, gap_ms=10, tokens=16) for second in range(10)]
        loads.append(load(requests, tenant.name))
    attempt.row.set_deviations(["gpus is 1, not 2"])
    attempt.finish({Level(1, 8): loads}, after)
    return attempt.run_id


@pytest.mark.parametrize(
    ("params", "arm", "summed", "span"),
    [
        ({"core_limit": True}, "hami_50", 335.87, 334.97),
        ({"core_limit": False, "execution": "eager"}, "hami_unlimited", 183.62, 180.85),
    ],
)
def test_each_metric_is_compared_with_the_same_metric_of_the_matching_arm(
    engine, analyst, rows, params, arm, summed, span
):
    run_id = rerun(engine, **params)
    found = {row["figure"]: row for row in beside_at(analyst, run_id)}
    [point] = rows("SELECT * FROM results.points WHERE run_id = %s", run_id)
    assert "tokens_per_s" not in found
    for figure, stated in (("tokens_per_s_summed", summed), ("tokens_per_s_span", span)):
        row = found[figure]
        assert (row["published_arm"], row["published"], row["load"]) == (arm, stated, 8)
        assert row["ratio"] == pytest.approx(point[figure] / stated)
        assert "HAMi Authors" in row["credit"]
    assert (point["ttft_p99_ms"], found["ttft_p99_ms"]["measured"]) == (300, 200)


@pytest.mark.parametrize(
    "other", [{"suite": "quick"}, {"output_tokens": 16}, {"share": 0.48}, {"after": "violated"}]
)
def test_another_workload_or_an_unverified_run_has_no_counterpart(engine, analyst, other):
    assert beside_at(analyst, rerun(engine, **other)) == []
