"""The energy of a window, from a counter or from power readings."""

import pytest

from cotenant.benchmark.metrics.energy import PowerSample, joules_per_token, window_energy


def samples(seconds, counter=lambda t: 5000 + 300 * t, power=lambda t: 250):
    return [PowerSample(t, counter(t), power(t)) for t in seconds]


def test_the_counter_is_preferred_and_its_edges_are_interpolated():
    energy = window_energy(samples(range(13)), 1.5, 11.5)
    assert energy == (3000, "counter", 100, 300)
    assert joules_per_token(energy, 600) == 0.5


@pytest.mark.parametrize("counter", [lambda t: None, lambda t: 7], ids=["absent", "stuck"])
def test_without_a_working_counter_power_is_added_up(counter):
    found = window_energy(samples(range(13), counter, power=lambda t: 100 + 10 * t), 1, 11)
    assert found == (1600, "power_samples", 100, 160)


def test_a_counter_that_starts_again_costs_one_step_and_never_counts_backwards():
    reset = samples(range(11), counter=lambda t: 300 * t + (9000 if t < 5 else 0))
    assert window_energy(reset, 0, 10) == (2700, "counter", 90, 300)


def test_a_gap_is_covered_by_a_counter_but_not_by_power_readings():
    seconds = [0, 1, 2, 9, 10]
    assert window_energy(samples(seconds), 0, 10).energy_coverage_pct == 100
    partial = window_energy(samples(seconds, counter=lambda t: None), 0, 10)
    assert partial == (750, "power_samples", 30, 250)
    assert joules_per_token(partial, 600) is None


def test_a_slow_counters_step_across_an_edge_is_not_spread_over_idle_time():
    busy_from_20 = samples([0, 30, 60, 90], lambda t: 50 * t + 250 * max(0, t - 20), lambda t: None)
    assert window_energy(busy_from_20, 20, 95) == (18000, "counter", 80, 300)


def test_no_reading_is_no_energy():
    assert window_energy(samples(range(5), lambda t: None, lambda t: None), 0, 4) is None
