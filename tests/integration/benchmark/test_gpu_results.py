"""A GPU run's energy, telemetry and devices, as stored and as the views show them."""

from uuid import uuid4

import pytest

from cotenant.benchmark.metrics.engine import CacheCounters
from cotenant.benchmark.metrics.pod_output import Sample
from cotenant.config.levels import Level
from cotenant.study.report.terminal import level_rows
from tests.support.builders import at, gpu_plan, steady
from tests.support.stored_run import StoredAttempt, judgement_at

LEVEL = Level(1, 4)


def gpu_attempt(engine, devices, run_id=None, **params):
    """Open an attempt whose tenants were observed on `devices`."""
    run_plan = gpu_plan(
        "time_slicing", model="smollm2-135m", engine="vllm", concurrency=[4], trials=1, **params
    )
    attempt = StoredAttempt(engine, run_id or uuid4(), made=run_plan)
    for tenant, device in zip(run_plan.tenants, devices, strict=True):
        attempt.store.tenants.note(tenant.name, device=device, sms=108, kv_cache_tokens=1000)
    attempt.loads = [steady(tenant.name) for tenant in run_plan.tenants]
    return attempt


def measure(attempt, caches=None, only=None):
    attempt.prove("before")
    for device, loads in attempt.store.by_device(attempt.loads).items():
        if only in (None, device):
            attempt.store.add_point(LEVEL, loads, caches)
    attempt.store.telemetry.fill_in_energy()
    attempt.prove("after")
    attempt.row.close(attempt.number)


def gpu_samples(seconds, watts=lambda second: 300, **values):
    return [
        Sample(at(second), "gpu0", None, {"power_w": watts(second), **values}, {})
        for second in seconds
    ]


@pytest.fixture
def view_rows(rows):
    return lambda view, attempt: rows(
        f"SELECT * FROM results.{view} WHERE run_id = %s", attempt.run_id
    )


def test_four_tenants_on_a_300_w_card_for_10_s_total_3000_j_in_every_view(engine, rows, view_rows):
    attempt = gpu_attempt(engine, ["gpu0"] * 4, tenants=4)
    used = [
        Sample(at(second), "gpu0", load.tenant, {"gpu_memory_used_mib": 9}, {})
        for second in range(11)
        for load in attempt.loads
    ]
    attempt.store.add_samples([*gpu_samples(range(11)), *used])
    measure(attempt)
    [point] = view_rows("points", attempt)
    assert (point["energy_j"], point["energy_method"]) == (3000, "power_samples")
    assert point["joules_per_token"] == 3000 / (4 * 10 * 16)
    summed = (
        "SELECT sum(power_w) AS j FROM results.device_samples WHERE run_id = %s AND sampled_at < %s"
    )
    assert rows(summed, attempt.run_id, point["window_end"]) == [{"j": 3000}]
    assert not [
        name
        for name in view_rows("tenant_points", attempt)[0]
        if "energy" in name or "power" in name
    ]


def test_samples_are_matched_to_a_window_across_the_offset_between_two_clocks(engine, view_rows):
    attempt = gpu_attempt(engine, ["gpu0"] * 2)
    attempt.row.record_load_node(
        attempt.number, "other", clock_offset_ms=60_000, clock_uncertainty_ms=2
    )
    use = [
        Sample(at(second), "gpu0", "tenant-1", {"sm_utilization_pct": 40}, {})
        for second in range(-60, -49)
    ]
    attempt.store.add_samples(
        [
            *gpu_samples(range(-60, -49), clock_event_mask=4),
            *gpu_samples(range(11), lambda _: 50, clock_event_mask=1),
            *use,
        ]
    )
    measure(attempt)
    [point] = view_rows("points", attempt)
    assert (point["power_mean_w"], point["throttled_pct"]) == (300, 100)
    assert {row["sm_utilization_pct"] for row in view_rows("tenant_points", attempt)} == {40, None}
    assert attempt.store.telemetry.sm_use() == {
        "tenant-1": [[(second, 40) for second in range(11)]]
    }


def test_a_missing_reading_keeps_its_row_and_stays_out_of_averages(engine, rows, view_rows):
    attempt = gpu_attempt(engine, ["gpu0"] * 2)
    values, details = (
        {"power_w": 300, "clock_event_mask": 0x45},
        {"xids": [31, 43], "missing": {"processes": "no"}},
    )
    gap = Sample(at(1), "gpu0", None, values, {"utilization_pct": "Not Supported"}, details)
    attempt.store.add_samples([*gpu_samples([0], utilization_pct=80), gap])
    mean = (
        "SELECT avg(utilization_pct) AS pct, count(*) FROM results.device_samples WHERE run_id = %s"
    )
    assert rows(mean, attempt.run_id) == [{"pct": 80, "count": 2}]
    [row] = [row for row in view_rows("device_samples", attempt) if row["missing"]]
    assert (row["xids"], row["throttle_reasons"]) == ([31, 43], ["power_cap", "hardware_thermal"])
    assert row["missing"] == {"utilization_pct": "Not Supported", "processes": "no"}


def test_unequal_kv_caches_among_equal_tenants_exclude_the_point_from_ranking(engine, view_rows):
    for share, flags in (("equal", ["unequal_kv_cache"]), ([0.6, 0.4], [])):
        attempt = gpu_attempt(engine, ["gpu0"] * 2, share=share)
        attempt.store.tenants.note("tenant-2", kv_cache_tokens=390)
        measure(attempt, {"tenant-1": CacheCounters(5, 100)})
        assert view_rows("points", attempt)[0]["flags"] == flags
        stored = {
            (row["kv_cache_tokens"], row["prefix_cache_hit_tokens"])
            for row in view_rows("tenant_points", attempt)
        }
        assert stored == {(1000, 5), (390, None)}


def test_a_level_counts_only_when_every_gpu_has_it_and_tenants_are_grouped_as_seen(
    engine, analyst, view_rows
):
    first = gpu_attempt(engine, ["gpu0", "gpu0", "gpu1", "gpu1"], gpus=2)
    measure(first, only="gpu1")
    assert first.row.valid_levels() == set()
    assert first.row.outcome() == ("failed", "only 1 of 2 points were measured")

    second = gpu_attempt(engine, ["gpu1", "gpu0", "gpu1", "gpu0"], first.run_id, gpus=2)
    measure(second)
    assert second.row.outcome() == ("succeeded", None)
    device = {point["point_id"]: point["device"] for point in view_rows("points", second)}
    on_gpu0 = {
        row["tenant"]
        for row in view_rows("tenant_points", second)
        if device[row["point_id"]] == "gpu0"
    }
    assert (len(device), on_gpu0) == (2, {"tenant-2", "tenant-4"})
    printed = level_rows(judgement_at(analyst, second.run_id))
    assert [(row["device"], row["tenants"], row["tokens_per_s"]) for row in printed] == [
        ("gpu0", 2, 32),
        ("gpu1", 2, 32),
    ]
