"""Splitting a GPU's energy among idle and its tenants."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotenant.benchmark.metrics.energy import Energy, PowerSample, window_energy
from cotenant.power.attribution import DEVICE_FEATURES, GpuSample, Slice, slices_of, split
from cotenant.power.train.model import IdleLevel, IdleProfile, PowerModel

ERRORS = {"rows": 9, "mae_w": 1, "mape_pct": 1}
# 50 W, and 2.5 W for each percent of use. It has seen no clock above 1500 MHz.
MODEL = PowerModel.model_validate(
    {
        "output": "AbsPower",
        "trainer": "linear",
        "feature_group": "utilization_clocks",
        "origin": "measured",
        **dict.fromkeys(("energy_source", "component", "machine", "isolator")),
        "idle": IdleProfile.flat(50),
        "features": [
            {"name": "utilization_pct", "least": 0, "most": 100},
            {"name": "sm_clock_mhz", "least": 200, "most": 1500},
        ],
        "assessment": {"gate": "passed", "reason": None, "extrapolates_wildly": False}
        | dict.fromkeys(("training", "held_out", "held_out_of_mean"), ERRORS)
        | {"workloads": 9, "clusters": 3},
        "regressor": {"form": "linear", "intercept": 50, "weights": [250, 0]},
    }
)


def energy(watts, seconds=2, coverage_pct=100):
    return Energy(watts * seconds, "counter", coverage_pct, watts)


def make_slice(watts=250, a=60, b=20, busy=80, clock=1400, **more):
    def read(**values):
        return {name: value for name, value in values.items() if value is not None}

    device = read(utilization_pct=busy, sm_clock_mhz=clock)
    return Slice(energy(watts), device, read(a=a, b=b), **more)


def split_of(*slices, model=MODEL, coverage_pct=100):
    watts = sum(part.energy.power_mean_w for part in slices) / len(slices)
    return split(energy(watts, 2 * len(slices), coverage_pct), slices, ["a", "b"], model)


def test_what_is_above_idle_is_divided_by_use():
    found = split_of(make_slice())
    assert (found.idle_j, found.tenant_j) == (100, {"a": 300, "b": 100})
    assert (found.unattributed_j, found.reason, found.predicted_w) == (0, None, 250)


def test_a_tenant_pays_for_the_moments_in_which_it_ran():
    found = split_of(make_slice(350, a=80, b=0), make_slice(150, a=0, b=80))
    assert found.tenant_j == {"a": 600, "b": 200}
    assert found.predicted_w == 250


def test_idle_follows_the_clocks():
    levels = [IdleLevel(clocks_mhz=[mhz], power_w=w) for mhz, w in ((300, 20), (1400, 60))]
    idle = IdleProfile(clocks=["sm_clock_mhz"], levels=levels)
    found = split_of(
        make_slice(), make_slice(clock=310), model=MODEL.model_copy(update={"idle": idle})
    )
    assert (found.idle_j, found.caveat) == (2 * 60 + 2 * 20, None)
    far = split_of(make_slice(clock=900), model=MODEL.model_copy(update={"idle": idle}))
    assert "only at other clocks" in far.caveat


def test_a_tenant_that_nvml_never_shows_gives_its_energy_to_no_neighbour():
    found = split_of(make_slice(a=48, b=0, busy=100), make_slice(a=95, b=0, busy=100))
    assert (found.idle_j, found.tenant_j, found.unattributed_j) == (200, {}, 800)
    assert found.reason.endswith("no use by b")


def test_busy_time_that_no_process_explains_goes_to_no_tenant():
    found = split_of(make_slice(a=36, b=9, busy=100))
    assert (found.tenant_j, found.unattributed_j) == ({"a": 160, "b": 40}, 200)
    assert "busier than" in found.reason


def test_another_process_is_charged_to_no_tenant():
    found = split_of(make_slice(a=40, b=20, other_use_pct=20))
    assert (found.tenant_j, found.unattributed_j) == ({"a": 200, "b": 100}, 100)
    assert "no tenant's" in found.reason


UNATTRIBUTABLE = [
    (make_slice(b=None), "was not sampled"),
    (make_slice(a=None, b=None, missing="under MPS"), "under MPS"),
    (make_slice(a=0, b=0, other_use_pct=80), "no tenant's kernels"),
    (make_slice(clock=1900), "beyond"),
    (make_slice(busy=None), "that the model needs"),
]


@pytest.mark.parametrize(("unattributable", "cause"), UNATTRIBUTABLE)
def test_an_unusable_slice_is_unattributed_and_no_tenant_gets_0(unattributable, cause):
    alone = split_of(unattributable)
    assert (alone.idle_j, alone.tenant_j, alone.unattributed_j) == (100, {}, 400)
    combined = split_of(unattributable, make_slice())
    assert (combined.tenant_j, combined.unattributed_j) == ({"a": 300, "b": 100}, 400)
    assert cause in alone.reason
    assert combined.reason == alone.reason


@pytest.mark.parametrize(
    ("watts", "options", "cause"),
    [
        (40, {}, "50.0 W, is above the measured 40.0 W"),
        (0, {}, "read 0 W"),
        (250, {"model": MODEL.model_copy(update={"idle": None})}, "no measurement of the idle"),
        (250, {"coverage_pct": 60}, "under 80%"),
    ],
)
def test_without_valid_total_and_idle_power_nothing_is_split(watts, options, cause):
    found = split_of(make_slice(watts), **options)
    assert (found.idle_j, found.tenant_j, found.unattributed_j) == (None, {}, 2 * watts)
    assert cause in found.reason


def sample(time_s, tenant="", **values):
    blank = (*DEVICE_FEATURES, "energy_j", "power_w", "sm_utilization_pct", "missing", "details")
    return GpuSample(time_s, tenant, dict.fromkeys(blank) | values)


def split_samples(samples, end_s, tenants):
    power = [
        PowerSample(s.time_s, s.row["energy_j"], s.row["power_w"]) for s in samples if not s.tenant
    ]
    if not (whole := window_energy(power, 0, end_s)):
        return None, None
    return whole, split(whole, list(slices_of(samples, 0, end_s)), tenants, MODEL)


def test_energy_that_the_counter_gained_while_nothing_was_sampled_goes_to_no_tenant():
    samples = [
        each
        for t in (*range(21), *range(26, 41))
        for each in (
            sample(t, energy_j=250 * t, utilization_pct=80, sm_clock_mhz=1400),
            sample(t, "a", sm_utilization_pct=80),
        )
    ]
    _, found = split_samples(samples, 40, ["a"])
    assert (found.tenant_j["a"], found.unattributed_j) == pytest.approx((34 * 200, 6 * 200))
    assert "gap" in found.reason


def seldom_missing(values):
    return st.tuples(values, st.integers(0, 9)).map(lambda pair: pair[0] if pair[1] < 9 else None)


USE = seldom_missing(st.integers(0, 100))
TICK = st.tuples(
    st.sampled_from([0.5, 1, 1, 1, 1, 1, 4]),
    st.floats(30, 700),
    seldom_missing(st.sampled_from([300, 1400, 1400, 1900])),
    st.tuples(USE, USE, USE, USE),
)


@settings(max_examples=150)
@given(st.lists(TICK, min_size=4, max_size=20), st.booleans())
def test_the_parts_add_up_to_the_measured_whole_whatever_was_sampled(ticks, has_counter):
    samples, now_s, joules = [], -1, 0
    for step_s, watts, clock, (busy, a, b, other) in ticks:
        now_s, joules = now_s + step_s, joules + watts * step_s
        meter = {"power_w": watts, "energy_j": joules if has_counter else None}
        details = {"processes": [{"tenant": None, "sm_pct": other}]}
        samples += [
            sample(now_s, utilization_pct=busy, sm_clock_mhz=clock, details=details, **meter),
            sample(now_s, "a", sm_utilization_pct=a),
            sample(now_s, "b", sm_utilization_pct=b),
        ]
    whole, found = split_samples(samples, now_s, ["a", "b"])
    if whole:
        parts = [found.idle_j or 0, *found.tenant_j.values(), found.unattributed_j]
        assert math.fsum(parts) == pytest.approx(whole.energy_j, rel=1e-8)
        assert min(parts) >= 0
        assert found.reason or not found.unattributed_j
        assert set(found.tenant_j) in ({"a", "b"}, set())
        assert found == split_samples(samples[::-1], now_s, ["a", "b"])[1]
