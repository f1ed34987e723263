"""How often intervals and verdicts err, over hundreds of simulated studies."""

import pytest

from tests.support.simulated_studies import called_different_pct, coverage_pct


@pytest.mark.parametrize(
    ("count", "noise"), [(2, {}), (3, {"spreads": [0.01, 0.1], "heavy_tails": True}), (5, {})]
)
def test_the_interval_covers_the_truth(count, noise):
    assert 93 <= coverage_pct(1000, count, **noise) <= 97


def test_identical_arms_are_rarely_called_different_anywhere_in_a_study():
    assert called_different_pct(600, 3, [1, 1, 1, 1]) <= 5


def test_a_real_difference_is_found():
    assert called_different_pct(50, 5, [1, 1, 1, 1.3]) >= 90
