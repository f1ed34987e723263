"""The commands `power fit` and `power predict`, and the tables that they read."""

import json
from pathlib import Path

import numpy as np
import pytest

from cotenant.power.logs.reading import POWER_NAMES, PowerTable
from tests.support.power_tables import as_csv, samples_of

QUICK = ("--trainer", "linear, Clock-Aware", "--trainer", "polynomial")
CLEAN = as_csv(samples_of("linear", workloads=8))


@pytest.fixture
def file(tmp_path):
    def write(text, name="train.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def fit(cotenant):
    def call(train, *arguments):
        code, output, message = cotenant(
            "power", "fit", "--train", train, *arguments, "--format", "json"
        )
        assert code == 0, message
        return json.loads(output)

    return call


def test_the_titan_x_microbenchmarks_give_a_model_of_the_applications(fit):
    folder = Path(__file__).resolve().parents[4] / "shared" / "data" / "gpu-power"
    if not folder.is_dir():
        pytest.skip("the Titan X measurements are not in ../shared/data/gpu-power")
    result = fit(
        folder / "titanx_microbenchmarks.csv", "--test", folder / "titanx_applications.csv"
    )
    assert (result["best"], result["gate"], result["origin"]) == (
        "clock_aware",
        "passed",
        "imported",
    )
    assert 8 < result["test_mape"] <= 9
    assert [m["trainer"] for m in result["models"] if m["extrapolates_wildly"]] == ["polynomial"]


def test_the_test_file_plays_no_part_in_the_choice(fit, file, tmp_path):
    train, out = file(CLEAN), tmp_path / "model.json"
    alone = fit(train, *QUICK, "--out", out)
    model = out.read_bytes()
    assert (alone["best"], alone["test_mape"]) == ("linear", None)
    for law, is_close in (("linear", True), ("clock_aware", False)):
        test = file(as_csv(samples_of(law, seed=5)), "test.csv")
        result = fit(train, *QUICK, "--test", test, "--out", out)
        assert (out.read_bytes(), result["test_mape"] < 2) == (model, is_close)


def test_a_dynamic_model_predicts_from_its_file(fit, cotenant, file, tmp_path):
    idle = "".join(
        f"Idle,{20 + 0.05 * core + 0.01 * memory},{core},{memory},0.001,0\n"
        for core in (600, 900, 1200)
        for memory in (800, 3500)
    )
    out = tmp_path / "model.json"
    assert (
        fit(file(CLEAN + idle), *QUICK, "--isolator", "profile", "--out", out)["output"]
        == "DynPower"
    )
    data = file(
        "SM;DRAM;Core (MHz);Mem (MHz)\n0,5;0,5;900;800\n;0,5;900;800\n9;0;900;800\n", "new.csv"
    )
    code, output, message = cotenant(
        "power", "predict", "--model", out, "--data", data, "--format", "json"
    )
    known, blank, beyond = json.loads(output)
    assert (code, known["idle_w"], blank["estimated_power_w"]) == (0, 73, None)
    assert known["estimated_power_w"] == pytest.approx(73 + 45 + 20, abs=1)
    assert (known["outside_trained_range"], beyond["outside_trained_range"]) == (False, True)
    assert "estimates" in message


def test_the_report_and_the_table_keep_text_as_text(cotenant, file, tmp_path):
    train, page = file(CLEAN.replace("w1,", "<script>,")), tmp_path / "report.html"
    code, output, _ = cotenant(
        "power", "fit", "--train", train, "--test", train, *QUICK, "--report", page
    )
    assert (code, "Best: linear" in output, "imported" in output) == (0, True, True)
    html = page.read_text()
    assert (html.count("<svg"), "<script" in html, "(imported)" in html) == (2, False, True)


def test_an_nvidia_smi_log_is_read_without_the_columns_that_are_effects_of_power():
    text = (
        "timestamp, index, name, power.draw [W], power.limit [W], utilization.gpu [%], "
        "clocks.current.sm [MHz], temperature.gpu\n"
        "2026/01/02 10:00:00.123, 0, NVIDIA L4, 16.25 W, 72.00 W, 0 %, 210 MHz, 40\n"
        "2026/01/02 10:00:01.123, 0, NVIDIA L4, [N/A], 72.00 W, 40 %, 2040 MHz, 45\n"
        "2026/01/02 10:00:02.123, 0, NVIDIA L4, 70.50 W, 72.00 W, 99 %, 1905 MHz, 60\n"
    )
    table = PowerTable(text.encode(), "log")
    samples = table.samples(POWER_NAMES, None)
    assert samples.power_w.tolist() == [16.25, 70.5]
    assert {name: values.tolist() for name, values in samples.features.items()} == {
        "utilization_gpu_pct": [0, 99],
        "clocks_current_sm_mhz": [210, 1905],
    }
    assert samples.kinds.tolist() == ["idle", "stress"]
    assert "The first is line 3" in table.notes[1]


def smi_log(uses, gpus=1):
    noise = np.random.default_rng(0).integers(0, 5, (len(uses), 30))
    rows = [
        f"{place % gpus}, {50 + 2 * (use + n)} W, {use + n} %, {30 + use // 2} %, {900 + use} MiB"
        for use, own in zip(uses, noise, strict=True)
        for place, n in enumerate(own)
    ]
    header = "index, power.draw [W], utilization.gpu [%], fan.speed [%], memory.used [MiB]"
    return "\n".join([header, *rows])


@pytest.mark.parametrize(("uses", "gate"), [((28, 88), "not_gated"), (range(5, 99, 18), "passed")])
def test_the_noise_of_a_steady_load_does_not_make_many_workloads(fit, file, uses, gate):
    [model] = fit(file(smi_log(uses)), "--trainer", "linear")["models"]
    assert model["gate"] == gate


def test_a_logs_features_are_its_causes_and_may_be_named_without_their_unit():
    table = PowerTable(smi_log([20, 80]).encode(), "log")
    [taken] = table.samples(POWER_NAMES, None).features.values()
    [named] = table.samples(POWER_NAMES, ["utilization.gpu"]).features.values()
    np.testing.assert_equal(taken, named)


def test_kilowatts_become_watts():
    table = PowerTable(b"workload,Power (kW),sm\na,0.25,1\n", "t", ["Power (kW)"])
    assert table.samples(["Power (kW)"], None).power_w.tolist() == [250]


def test_a_spreadsheets_file_gives_the_same_rows():
    saved = "\ufeffMy measurements\n\n" + CLEAN.replace(",", ";").replace(".", ",").upper() + ";;\n"
    clean, other = (PowerTable(t.encode(), "t").samples(POWER_NAMES, None) for t in (CLEAN, saved))
    np.testing.assert_equal([other.power_w, other.features], [clean.power_w, clean.features])


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", (), "empty"),
        (CLEAN.replace("power_w", "draw"), (), "no column power_w"),
        (CLEAN + "w9,90,600,800,0.5x,0\n", (), "line 50, column sm: '0.5x'"),
        (CLEAN + "w9,-90,600,800,0.5,0\n", (), "line 50, column power_w"),
        (CLEAN + "w9,90,600,800,50%,0\n", (), "only some cells are in percent"),
        (CLEAN + "Total,900,600,800,5,4\n", (), "row of totals"),
        ("workload,power_w\na,5\n", (), "of numbers to predict"),
        (smi_log([20], gpus=2), (), "several devices"),
        (CLEAN, ("--feature", "Power (W)"), "cannot be a feature"),
        (CLEAN, ("--trainer", "xgbost"), "the nearest is 'xgboost'"),
        (CLEAN, ("--isolator", "profile"), "idle device"),
        (CLEAN, ("--max-mae-w", "nan"), "max_mae_w"),
        (CLEAN, ("--out", "train.csv"), "would be overwritten"),
        (CLEAN[: CLEAN.index("w2")], (*QUICK, "--out", "model.json"), "no model is chosen"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_input_is_refused(cotenant, file, monkeypatch, text, arguments, message):
    monkeypatch.chdir(file(text).parent)
    code, _, errors = cotenant("power", "fit", "--train", "train.csv", *arguments)
    assert (code, message in errors) == (2, True), errors
    assert Path("train.csv").read_text() == text
