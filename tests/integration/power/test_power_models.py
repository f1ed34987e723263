"""From a recording to stored models and their report, against a real warehouse."""

import json
from dataclasses import replace
from uuid import uuid4

import numpy as np
import pytest

from cotenant.common.errors import CotenantError, InputError
from cotenant.power import steps
from cotenant.power.store.models import best_model, published_models
from cotenant.power.train.recording import Meter
from tests.support.power_jobs import power_job
from tests.support.power_recordings import MACHINE, gpu_recording, idle_w, true_power_w
from tests.support.stored_power_models import quick_params, trained_job
from tests.support.stored_recording import store_recording

VIEWS = ("power_trainings", "power_training_rows", "power_models", "power_predictions")
UNSEEN = {
    "utilization_pct": np.array([55.0]),
    "memory_utilization_pct": np.array([35.0]),
    "sm_clock_mhz": np.array([1500.0]),
    "memory_clock_mhz": np.array([1600.0]),
}


def everything(rows, job_id):
    return [
        rows(f"SELECT * FROM results.{v} t WHERE job_id = '{job_id}' ORDER BY t::text")
        for v in VIEWS
    ]


def models_of(rows, job_id, test="true"):
    return rows(f"SELECT * FROM results.power_models WHERE job_id = '{job_id}' AND {test}")


def of_type(node_type, **settings):
    return gpu_recording(machine=MACHINE.model_copy(update={"node_type": node_type}), **settings)


def test_the_stored_models_recover_the_recordings_true_power(engine, rows):
    job_id = trained_job(engine, of_type("lawful"))
    chosen = models_of(rows, job_id, "chosen ORDER BY output")
    assert [(m["output"], m["trainer"], m["feature_group"], m["gate"]) for m in chosen] == [
        (output, "clock_aware", "utilization_clocks", "passed")
        for output in ("AbsPower", "DynPower")
    ]
    whole, dynamic = (best_model(engine, "lawful", m["output"]).load() for m in chosen)
    assert whole.predict(UNSEEN) == pytest.approx(true_power_w(55, 35, 1500), abs=1)
    assert dynamic.idle.power_w(UNSEEN) == pytest.approx(idle_w(1500), abs=1)
    assert dynamic.predict(UNSEEN) == pytest.approx(
        true_power_w(55, 35, 1500) - idle_w(1500), abs=1
    )
    assert whole.machine.details == MACHINE.details
    for model in chosen:
        [error] = rows(
            "SELECT avg(abs(predicted_w - measured_w)) AS mae_w FROM results.power_predictions "
            f"WHERE model_id = '{model['model_id']}'"
        )
        assert error["mae_w"] == pytest.approx(model["held_out_mae_w"])
    [failed] = models_of(rows, job_id, "status = 'failed' AND output = 'AbsPower'")
    assert (failed["feature_group"], failed["gate"]) == ("utilization", None)
    assert "needs a clock" in failed["reason"]


def test_a_repeat_changes_nothing_and_a_new_recording_replaces_all(engine, rows):
    job_id = trained_job(engine)
    before = everything(rows, job_id)
    assert all(before)
    trained_job(engine, job_id=job_id)
    assert everything(rows, job_id) == before
    steps.extract(engine, job_id, gpu_recording(clocks=[900]), quick_params())
    assert not models_of(rows, job_id)


def test_only_models_that_passed_are_published_or_found(engine, rows):
    old, new = (trained_job(engine, of_type("found")) for _ in range(2))
    strict = trained_job(engine, of_type("found"), max_mae_w=0.01, max_mape_pct=0.01)
    few = trained_job(engine, of_type("found", loads=["compute"]))
    assert {m["gate"] for m in models_of(rows, strict, "chosen")} == {"failed"}
    assert {m["gate"] for m in models_of(rows, few)} == {"not_gated", None}
    assert published_models(engine, strict) == published_models(engine, few) == []
    passed = {m["model_id"] for m in models_of(rows, old, "gate = 'passed'")}
    assert {model.model_id for model in published_models(engine, old)} == passed != set()
    best = best_model(engine, "found", "AbsPower")
    assert (best.job_id, best.chosen, best.machine_id) == (new, True, "node-1")
    assert best_model(engine, "found", "AbsPower", features=["sm_clock_mhz"]) is None
    assert best_model(engine, "found", "AbsPower", energy_source="rapl") is None
    assert best_model(engine, "another", "AbsPower") is None


def test_the_trainer_isolator_takes_its_own_or_an_earlier_runs_models(engine, rows):
    first = trained_job(engine, isolator="trainer")
    later = trained_job(engine, isolator="trainer", abs_models_from=str(first), abs_trainers=[])
    labels = [
        [row["dynamic_power_w"] for row in everything(rows, job_id)[1]] for job_id in (first, later)
    ]
    assert labels[0] == labels[1]
    assert max(labels[0]) == pytest.approx(true_power_w(100, 5, 1500) - idle_w(1500), abs=4)
    assert {m["output"] for m in models_of(rows, later)} == {"DynPower"}
    other = trained_job(engine, of_type("other"), isolator="trainer", abs_models_from=str(first))
    assert "not of other" in everything(rows, other)[0][0]["isolation_failure"]
    assert {m["output"] for m in models_of(rows, other)} == {"AbsPower"}
    with pytest.raises(InputError, match="has no AbsPower model"):
        steps.check_abs_models(
            engine, quick_params(isolator="trainer", abs_models_from=str(uuid4()))
        )


def test_a_dead_meter_does_not_stop_the_training_of_the_others(engine, rows):
    recording = gpu_recording()
    times_s = recording.meters[0].times_s
    dead = Meter("dram", True, times_s, np.zeros(len(times_s)), "rapl")
    job_id = trained_job(engine, replace(recording, meters=[dead, *recording.meters]))
    assert {m["energy_source"] for m in models_of(rows, job_id)} == {"nvml"}
    assert steps.why_no_model(engine, job_id) is None
    job_id = power_job(engine)
    with pytest.raises(CotenantError, match="No meter gave a row"):
        trained_job(engine, replace(recording, meters=[dead]), job_id)
    assert "rapl dram: no step has readings" in steps.why_no_model(engine, job_id)
    with pytest.raises(CotenantError, match="no feature group was trained"):
        trained_job(engine, feature_groups=["counters"])


def test_the_report_shows_what_is_stored_and_a_model_comes_out_as_a_file(
    engine, rows, cotenant, tmp_path
):
    job_id = power_job(engine)
    page, file = tmp_path / "report.html", tmp_path / "model.json"
    code, output, _ = cotenant("report", job_id, "--out", page)
    assert (code, "No model has been trained" in output) == (0, True)
    assert "Still running" in page.read_text()
    assert cotenant("power", "export", job_id, "--out", file)[0] == 2

    recording = of_type("<script>GPU")
    store_recording(engine, job_id, recording)
    trained_job(engine, recording, job_id)
    code, output, _ = cotenant("report", job_id, "--out", page, "--format", "json")
    assert {m["model_id"] for m in json.loads(output)} == {
        str(m["model_id"]) for m in models_of(rows, job_id)
    }
    html = page.read_text()
    assert (html.count("<svg"), "<script" in html, "&lt;script&gt;GPU" in html) == (3, False, True)
    assert "it needs a clock" in html
    assert "clock_aware" in cotenant("report", job_id, "--out", page)[1]

    listed = json.loads(cotenant("power", "models", "--format", "json")[1])
    assert [m["job_id"] for m in listed[:2]] == [str(job_id)] * 2
    for arguments, output in (
        ([], "AbsPower"),
        ([job_id.hex[:8], "--dynamic"], "DynPower"),
        ([listed[0]["model_id"][:8]], "AbsPower"),
    ):
        assert cotenant("power", "export", *arguments, "--out", file)[0] == 0
        assert file.read_bytes() == best_model(engine, "<script>GPU", output).content
    [failed, _] = models_of(rows, job_id, "status = 'failed'")
    code, _, message = cotenant("power", "export", failed["model_id"], "--out", file)
    assert (code, "needs a clock" in message) == (2, True)
