"""Storing a power recording in a real warehouse, and finding it again for a retraining."""

from dataclasses import replace
from uuid import uuid4

import numpy as np
import pytest

from cotenant.common.errors import InputError
from cotenant.power.store.recordings import RecordingRows, flags_of, load_recording, reuse_recording
from cotenant.power.train.recording import Feature, Machine, Meter, Recording, Step
from tests.support.power_jobs import power_job
from tests.support.stored_recording import store_recording

TIMES = 1_800_000_000.25 + np.arange(6.0)
RECORDING = Recording(
    Machine(
        machine_id="it's mine",
        node_type="Xeon",
        device_kind="cpu",
        device_name="Xeon",
        details={"cores": 2.0, "kernel": None},
    ),
    [
        Step(1, "idle", "", None, None, TIMES[0], TIMES[2]),
        Step(2, "stress", "cpu", 2, 800, TIMES[3], TIMES[5]),
    ],
    [
        Meter("package", True, TIMES, 40 * np.arange(6.0), "rapl"),
        Meter("package", False, TIMES[::2], np.array([90.0, 91, 120]), "prometheus"),
    ],
    [
        Feature("cpu_used_cores", False, TIMES, np.linspace(0, 2, 6)),
        Feature("cpu_used_cores", False, TIMES, np.full(6, 0.1), "background"),
    ],
)


def plain(recording):
    series = [*recording.meters, *recording.features]
    listed = [replace(s, times_s=s.times_s.tolist(), values=s.values.tolist()) for s in series]
    return recording.machine, recording.steps, listed


def test_a_recording_loads_unchanged_also_for_a_run_that_reuses_it(engine, rows):
    first, second, third = (power_job(engine) for _ in range(3))
    store_recording(engine, first, RECORDING)
    reuse_recording(engine, second, first)
    reuse_recording(engine, third, second)
    assert plain(load_recording(engine, first)) == plain(RECORDING)
    assert plain(load_recording(engine, third)) == plain(RECORDING)
    [run] = rows("SELECT * FROM results.power_runs WHERE job_id = %s", third)
    assert (str(run["recorded_by"]), run["energy_sources"]) == (str(first), ["prometheus", "rapl"])
    with pytest.raises(InputError, match="no power samples"):
        reuse_recording(engine, uuid4(), uuid4())


def test_samples_are_shown_in_their_step_and_unit(engine, rows):
    store_recording(engine, job := power_job(engine), RECORDING)
    found = rows(
        "SELECT step, power_w, energy_counter_j FROM results.power_samples "
        "WHERE job_id = %s AND source = 'prometheus' ORDER BY sampled_at",
        job,
    )
    assert [tuple(row.values()) for row in found] == [
        (1, 90, None),
        (None, 91, None),
        (2, 120, None),
    ]


def test_overlapping_batches_are_stored_once_and_a_new_attempt_starts_afresh(engine):
    recording = RecordingRows(engine, job := power_job(engine))
    meter = RECORDING.meters[0]
    recording.begin(RECORDING.machine)
    for part in (slice(0, 4), slice(0, 4), slice(2, 6)):
        recording.extend([replace(meter, times_s=TIMES[part], values=meter.values[part])])
    assert load_recording(engine, job).meters[0].values.tolist() == meter.values.tolist()
    assert list(flags_of(engine, job)) == ["incomplete"]
    recording.conclude({"gaps": "why"})
    assert flags_of(engine, job) == {"gaps": "why"}
    recording.begin(RECORDING.machine)
    assert load_recording(engine, job).meters == []


def test_the_command_finds_the_run_to_retrain_from_or_lists_those_with_samples(engine, cotenant):
    store_recording(engine, job := power_job(engine), RECORDING)

    def dry_run(name):
        return cotenant("run", "power_model", "--set", f"retrain_from=' {name}'", "--dry-run")

    code, _, errors = dry_run(job.hex[:8].upper())
    assert not code
    assert "Device time: none" in errors
    for name in ("x'' OR true --", power_job(engine)):
        code, _, errors = dry_run(name)
        assert code == 2
        assert f"the latest are {job}" in errors
