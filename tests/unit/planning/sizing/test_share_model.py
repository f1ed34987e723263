"""Throughput at shares that were not measured."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.share_model import PROFILES, read_profiles, spread_out
from cotenant.common.errors import InputError
from cotenant.planning.sizing.profiles.share_model import ALLOWANCE_PCT, SharePoint, fit_shares


def fitted(by_share):
    return fit_shares([SharePoint(share, 1, 1, rate) for share, rate in by_share.items()])


def test_fifteen_points_predict_the_published_profiles():
    if not PROFILES.is_file():
        pytest.skip("ParvaGPU's profiles are not in ../shared/data/packing")
    errors = []
    for points in read_profiles(PROFILES).values():
        model = fit_shares(seen := spread_out(points))
        assert len(set(seen)) == 15
        errors += [model.miss_pct(each) for each in points if each not in seen]
    assert np.mean(errors) < 8


@settings(max_examples=25)
@given(st.dictionaries(st.floats(0.01, 1), st.floats(1e-3, 1e6), min_size=1, max_size=3))
def test_any_points_give_a_rising_curve_that_is_at_most_proportional(by_share):
    model, shares = fitted(by_share), np.linspace(0.005, 1, 40)
    rates = np.array([model.throughput(share) for share in shares])
    assert all(rates[1:] >= rates[:-1] * (1 - 1e-9))
    assert all((rates / shares)[1:] <= (rates / shares)[:-1] * (1 + 1e-9))
    for share, rate in by_share.items():
        assert 100 * abs(model.throughput(share) / rate - 1) <= model.error_pct


def test_a_gain_that_is_more_than_proportional_does_not_lift_the_smaller_share():
    model = fitted({0.25: 1, 1: 10})
    assert model.throughput(0.25) == pytest.approx(1, rel=0.05)
    assert model.error_pct > 50


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
@pytest.mark.parametrize(("whole", "half"), [(4, 2), (1, 1)])
def test_two_points_tell_a_busy_device_from_a_busy_host(unit, whole, half):
    model = fitted({0.25: unit, 1: whole * unit})
    assert model.throughput(0.5) == pytest.approx(half * unit, rel=0.05)
    assert model.error_pct == ALLOWANCE_PCT


def test_no_gain_is_assumed_beyond_the_measured_shares():
    model = fitted({0.25: 10, 0.5: 12})
    assert model.throughput(1) == model.throughput(0.5)
    assert model.throughput(0.125) == pytest.approx(model.throughput(0.25) / 2)


def test_the_stated_error_follows_the_noise_of_many_points():
    def error_pct(noise):
        draw = np.random.default_rng(0)
        settings = [(share, batch) for share in (0.25, 0.5, 0.75, 1) for batch in (1, 4, 16)]
        points = [
            SharePoint(share, batch, 1, share * batch / (2 + batch) * draw.lognormal(0, noise))
            for share, batch in settings
        ]
        return fit_shares(points).error_pct

    assert error_pct(0) < 5 < ALLOWANCE_PCT < error_pct(0.3)


@pytest.mark.parametrize("by_share", [{}, {0.5: 0}, {0: 1}, {2: 1}, {1: math.nan}, {1: math.inf}])
def test_points_that_measure_nothing_are_refused(by_share):
    with pytest.raises(InputError):
        fitted(by_share)
