"""The verdict on HAMi's core limit, against a model of the library's own controller."""

from statistics import fmean

import pytest

from cotenant.benchmark.evidence.gpu_checks import compute_cap
from cotenant.benchmark.evidence.gpu_observations import GpuObservations, SmReading
from cotenant.benchmark.plan.estimate import SOLO_LOAD_S, estimate_run
from tests.gpu.hami_limiter import CoreLimiter
from tests.support.builders import gpu_plan


def readings_after_idle(limit_pct, demand_pct=95, seconds=SOLO_LOAD_S, uses_graphs=False, **engine):
    """Return one reading a second of a steady load that starts after the tenant has idled."""
    limiter = CoreLimiter(limit_pct, **engine)
    limiter.advance(30.37, 0)
    readings = []
    for second in range(1, seconds + 1):
        limiter.advance(1.003, demand_pct, uses_graphs)
        readings.append(SmReading(second, limiter.use_pct))
    return readings


def judge_readings(*stretches, share=0.5, alone=True, execution="eager"):
    shares = [share, 1 - share]
    plan = gpu_plan(
        "hami",
        core_limit=True,
        execution=execution,
        share=shares,
        model="smollm2-135m",
        engine="vllm",
    )
    observations = GpuObservations(
        plan, {}, {}, sm_use={"tenant-1": list(stretches)}, loaded_alone=alone
    )
    return compute_cap(observations.views[0])


@pytest.mark.parametrize("mode", ["hami", "volcano"])
def test_by_default_no_core_limit_is_asked_for_or_claimed(mode):
    plan = gpu_plan(mode)
    tenant = plan.tenants[0]
    assert (tenant.grant.compute_limit_pct, tenant.checks("compute_cap")) == (None, False)
    assert plan.share_meanings(tenant)["compute_share"] == "bookkeeping"


def test_the_estimate_counts_each_tenants_time_alone():
    limited, free = (estimate_run(gpu_plan("hami", core_limit=on)) for on in (True, False))
    assert limited.device_s - free.device_s == 2 * SOLO_LOAD_S


def test_a_limiter_that_starts_late_holds():
    readings = readings_after_idle(50, blocks_per_s=6e6)
    assert fmean(each.pct for each in readings[2:6]) > 50 + 15
    assert judge_readings(readings)[0] == "holds"


@pytest.mark.parametrize("share", [0.25, 0.33, 0.5])
@pytest.mark.parametrize("blocks_per_s", [6e6, 8e6, 10e6, 16e6])
def test_a_limiter_that_keeps_the_limit_over_minutes_holds(share, blocks_per_s):
    limit_pct = round(100 * share)
    readings = readings_after_idle(limit_pct, seconds=240, blocks_per_s=blocks_per_s)
    assert fmean(each.pct for each in readings[20:]) <= limit_pct + 15
    assert judge_readings(readings[:SOLO_LOAD_S], share=share)[0] == "holds"


def test_a_limiter_whose_steps_are_too_large_for_the_engines_launches_is_not_enforced():
    verdict, _, observed = judge_readings(readings_after_idle(50, blocks_per_s=1e6))
    assert (verdict, observed[:12]) == ("violated", "not enforced")


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_graphs_pass_the_limiter_and_the_message_says_so(share):
    readings = readings_after_idle(round(100 * share), demand_pct=99, uses_graphs=True)
    verdict, _, observed = judge_readings(readings, share=share, execution="graph")
    assert verdict == "violated"
    assert "execution=eager" in observed


@pytest.mark.parametrize("demand_pct", [30, 50, 64])
@pytest.mark.parametrize("is_limited", [True, False])
def test_a_tenant_that_would_pass_without_a_limiter_proves_nothing(demand_pct, is_limited):
    verdict, _, observed = judge_readings(
        readings_after_idle(50, demand_pct, uses_graphs=not is_limited)
    )
    assert verdict == "inconclusive"
    assert "wanted more" in observed


def test_a_tenant_that_only_wavers_around_the_tolerance_proves_nothing():
    readings = [SmReading(second, (58, 70)[second % 2]) for second in range(SOLO_LOAD_S)]
    assert judge_readings(readings)[0] == "inconclusive"


@pytest.mark.parametrize(
    ("stretches", "cause"),
    [
        ([], "no use"),
        ([readings_after_idle(50, seconds=15)], "too few readings"),
        ([readings_after_idle(50, demand_pct=0)], "idle"),
    ],
)
def test_missing_readings_prove_nothing(stretches, cause):
    verdict, _, observed = judge_readings(*stretches)
    assert (verdict, cause in observed) == ("inconclusive", True)


def test_under_the_load_only_the_later_part_of_long_windows_is_judged():
    short, light = readings_after_idle(50, seconds=3), readings_after_idle(50, demand_pct=30)
    assert fmean(each.pct for each in short) > 50 + 15
    assert judge_readings(short, alone=False) is None
    assert judge_readings(short, light, alone=False)[0] == "holds"
    assert (
        judge_readings(light, readings_after_idle(50, uses_graphs=True), alone=False)[0]
        == "violated"
    )
