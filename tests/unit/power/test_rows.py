"""Extracting training rows from a recording, and isolating their dynamic power."""

from dataclasses import replace

import numpy as np
import pytest

from cotenant.common.errors import CotenantError
from cotenant.power.logs.fitting import fit_table
from cotenant.power.params import Gate, TrainingParams
from cotenant.power.train.isolation import isolate
from cotenant.power.train.recording import Feature, Meter, Recording, Step, extract
from tests.support.power_recordings import MACHINE, gpu_recording, idle_w, true_power_w

TIMES_S = np.arange(0, 40.5, 0.5)
STEPS = [Step(1, "idle", "", None, None, 0, 20), Step(2, "stress", "cpu", 2, None, 20, 40)]
IS_BUSY = TIMES_S > 20
WATTS = np.where(IS_BUSY, 110.0, 50.0)
JOULES = np.cumsum(WATTS / 2)
CORES = Feature("cpu_used_cores", True, TIMES_S, np.cumsum(np.where(IS_BUSY, 2.5, 0.5) / 2))


def extracted(values=JOULES, is_counter=True, times_s=TIMES_S, features=(CORES,), **choices):
    meter = Meter("package", is_counter, times_s, values, "rapl")
    return extract(Recording(MACHINE, STEPS, [meter], features), meter, TrainingParams(**choices))


def test_an_idle_step_is_idle_only_while_the_gpu_is():
    use = Feature("utilization_pct", False, TIMES_S, np.where(TIMES_S > 15, 90.0, 0))
    found = extracted(features=(use,))
    assert found.times_s[found.samples.kinds == "idle"].max() == 15
    [note] = found.notes
    assert "5 idle rows" in note


def pairs(samples):
    columns = (samples.workloads, samples.power_w, samples.features["cpu_used_cores"])
    return set(zip(*columns, strict=True))


@pytest.mark.parametrize(
    ("meter", "rows"),
    [
        ({}, 36),
        ({"row_s": 3}, 12),
        ({"values": WATTS, "is_counter": False}, 36),
        # The meter lags by a second.
        ({"values": np.roll(WATTS, 2), "is_counter": False}, 36),
        # The counter is read every half second, but updated every 2.5 s.
        ({"values": np.repeat(JOULES[::5], 5)[:81]}, 14),
        ({"values": JOULES[::14], "times_s": TIMES_S[::14]}, 2),
        # The counter is reset, and later passes its old value again.
        ({"values": JOULES - np.where(TIMES_S > 30, 56, 0)}, 35),
        ({"values": np.where(TIMES_S == 30, np.nan, JOULES)}, 35),
        ({"extractor": "smooth", "smooth_rows": 5}, 28),
        ({"extractor": "smooth"}, 20),
    ],
)
def test_each_row_has_the_watts_and_rates_of_its_own_step(meter, rows):
    samples = extracted(**meter).samples
    assert (pairs(samples), len(samples)) == ({("idle", 50, 0.5), ("cpu 2", 110, 2.5)}, rows)


def test_smoothing_is_a_trailing_mean():
    plain = extracted(50 + TIMES_S, False)
    smooth = extracted(50 + TIMES_S, False, extractor="smooth", smooth_rows=3)
    assert smooth.times_s[0] == plain.times_s[2]
    assert smooth.samples.power_w[0] == pytest.approx(plain.samples.power_w[:3].mean())


def test_patchy_features_and_empty_steps_are_left_out_with_a_note():
    patchy = Feature("fan", False, TIMES_S[:30], TIMES_S[:30], third_party=True)
    effect = Feature("temperature_c", False, TIMES_S, WATTS)
    found = extracted(features=[CORES, patchy, effect])
    assert list(found.samples.features) == ["cpu_used_cores"]
    [note] = found.notes
    assert (note.split()[0], "50%" in note) == ("fan", True)
    assert "1 of 1 stress steps" in extracted(np.where(IS_BUSY, 0, WATTS), False).notes[0]
    with pytest.raises(CotenantError, match="no step has readings"):
        extracted(JOULES[::60], times_s=TIMES_S[::60])


def test_only_the_profile_isolator_subtracts_the_background():
    background = Feature("cpu_used_cores", False, TIMES_S, np.full(81, 0.5), "background")
    samples = extracted(features=[CORES, background]).samples
    assert pairs(isolate(samples, "none").samples) == pairs(samples)
    assert pairs(isolate(samples, "min").samples) == {("idle", 0, 0.5), ("cpu 2", 60, 2.5)}
    assert pairs(isolate(samples, "profile").samples) == {("idle", 0, 0), ("cpu 2", 60, 2)}
    with pytest.raises(CotenantError, match="idle device"):
        isolate(samples.only(samples.kinds == "stress"), "profile")


def gpu_samples():
    recording = gpu_recording(noise_w=0)
    return extract(recording, recording.meters[0], TrainingParams()).samples


def test_the_profile_follows_the_clocks_and_says_where_it_cannot():
    samples = gpu_samples()
    clock = samples.features["sm_clock_mhz"]
    isolated = isolate(samples, "profile")
    assert isolated.samples.power_w == pytest.approx(samples.power_w - idle_w(clock), abs=1e-6)
    assert isolated.note is None
    unlocked = samples.only((samples.kinds != "idle") | (clock == 900))
    assert "only up to sm_clock_mhz = 900" in isolate(unlocked, "profile").note


def test_the_trainer_isolator_subtracts_what_the_best_model_predicts_for_the_background():
    samples = gpu_samples()
    models = [
        c.model for c in fit_table(samples, None, ["linear", "clock_aware"], Gate()).candidates
    ]
    busy = samples.features["utilization_pct"] / 10
    isolated = isolate(replace(samples, background={"utilization_pct": busy}), "trainer", models)
    expected_w = samples.power_w - true_power_w(busy, 0, samples.features["sm_clock_mhz"])
    assert isolated.samples.power_w == pytest.approx(expected_w, abs=1e-6)
    assert "clock_aware" in isolated.note
    with pytest.raises(CotenantError, match="needs an AbsPower model"):
        isolate(samples, "trainer", [])
