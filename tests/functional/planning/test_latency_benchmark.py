"""Tests `./run bench latency-model` on published runs, and that it never sees what it predicts."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.latency_model import main, predict_loads, predict_run, read_loads, read_run
from cotenant.planning.latency.requests import Requests, ServerLimits
from cotenant.planning.latency.steps import StepModel

DATA = Path(__file__).resolve().parents[4] / "shared" / "data"
SETTINGS = {"max_num_seqs": 8, "max_num_batched_tokens": 256}
META = {"engine_kwargs": SETTINGS, "kv_cache": {"num_kv_tokens": 3000}}


def published(name):
    if not (DATA / name).exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return DATA / name


def made_up_rows():
    random = np.random.default_rng(0)
    requests = Requests(np.cumsum(random.exponential(0.2, 60)), *random.integers(20, 400, (2, 60)))
    timings = StepModel(0.01, 1e-4, 1e-4).replay(requests, ServerLimits(8, 256, 3000, True))
    names = ("input_toks", "output_toks", "queued_ts", "first_token_ts", "last_token_ts")
    columns = (column.tolist() for column in (*requests[1:3], *timings))
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def write_run(folder, rows, meta=META):
    (folder / "requests.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "meta.json").write_text(json.dumps(meta))
    return folder


def slowed(rows):
    return [
        row | {name: row[name] * 2 + 1 for name in ("first_token_ts", "last_token_ts")}
        for row in rows
    ]


@pytest.mark.parametrize(
    "meta", [META, pytest.param({"engine_kwargs": SETTINGS}, marks=pytest.mark.long)]
)
def test_only_the_first_thirds_timings_change_the_predictions(tmp_path, meta):
    rows = made_up_rows()
    before = predict_run(write_run(tmp_path, rows, meta))
    later = predict_run(write_run(tmp_path, rows[:20] + slowed(rows[20:]), meta))
    earlier = predict_run(write_run(tmp_path, slowed(rows[:20]) + rows[20:], meta))
    assert later.predicted.tolist() == before.predicted.tolist()
    assert (later.measured > before.measured).all()
    assert earlier.measured.tolist() == before.measured.tolist()
    assert (earlier.predicted > before.predicted).all()


def test_the_last_line_is_the_worst_error_alone(tmp_path, capsys):
    rows = made_up_rows()
    main([str(write_run(tmp_path, rows[:20] + slowed(rows[20:])))])
    worst = np.abs(predict_run(tmp_path).errors_pct).max()
    assert float(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(worst, abs=0.01)
    assert worst > 40


def test_the_option_first_moves_the_split(tmp_path, capsys):
    rows = made_up_rows()
    write_run(tmp_path, rows[:20] + slowed(rows[20:]))
    expected = np.abs(predict_run(tmp_path, 40).errors_pct).max()
    main([str(tmp_path), "--first", "40"])
    assert float(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(expected, abs=0.01)
    assert (predict_run(tmp_path, 40).predicted > predict_run(tmp_path).predicted).all()
    for first in ("0", "60"):
        with pytest.raises(SystemExit, match="2"):
            main([str(tmp_path), "--first", first])


def test_data_parallel_ranks_add_up_to_one_engine(tmp_path):
    meta = META | {"engine_kwargs": SETTINGS | {"data_parallel_size": 2}}
    _, limits = read_run(write_run(tmp_path, made_up_rows(), meta))
    assert limits == ServerLimits(16, 512, 6000, prefix_caching=True)


ROW = {"input_toks": 5, "output_toks": 5, "queued_ts": 1, "first_token_ts": 2, "last_token_ts": 3}


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("requests.jsonl", None, "requests.jsonl"),
        ("meta.json", None, "meta.json"),
        ("meta.json", "[]", "meta.json"),
        ("meta.json", '{"engine_kwargs": {}}', "max_num_seqs"),
        ("meta.json", json.dumps(META | {"kv_cache": {"num_kv_tokens": 50}}), "KV cache"),
        ("requests.jsonl", "\n{", "line 2"),
        ("requests.jsonl", json.dumps(ROW), "too few"),
        ("requests.jsonl", json.dumps(ROW | {"last_token_ts": None}), "last_token_ts"),
        ("requests.jsonl", json.dumps(ROW | {"first_token_ts": 0}), "out of order"),
        ("requests.jsonl", json.dumps(ROW | {"input_toks": -1}), "input_toks"),
    ],
)
def test_a_bad_run_is_refused_with_its_cause(tmp_path, capsys, name, text, named):
    file = write_run(tmp_path, made_up_rows()) / name
    file.unlink()
    if text is not None:
        file.write_text(text)
    with pytest.raises(SystemExit) as stop:
        main([str(tmp_path)])
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert named in printed.err


@pytest.mark.parametrize("name", ["", "absent"])
def test_a_folder_without_a_run_is_refused(tmp_path, name):
    with pytest.raises(SystemExit) as stop:
        main([str(tmp_path / name)])
    assert stop.value.code == 2


@pytest.mark.parametrize(
    "name",
    ["RTX4090_Llama-3.1-8B", pytest.param("RTXPRO6000_Llama-3.1-8B", marks=pytest.mark.long)],
)
def test_a_dense_model_is_predicted_within_3_pct(name):
    assert np.abs(predict_run(published(f"vllm-requests/{name}")).errors_pct).max() < 3


@pytest.mark.long
def test_the_p99s_of_a_mixture_of_experts_are_within_10_pct():
    found = predict_run(published("vllm-requests/RTXPRO6000_Qwen3-30B-A3B-Instruct-2507"))
    assert np.abs(found.errors_pct[1::2]).max() < 10


@pytest.mark.long
def test_a_full_cache_is_found_when_its_size_is_not_given(tmp_path):
    folder = published("vllm-requests/RTX4090_Llama-3.1-8B")
    rows = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
    settings = json.loads((folder / "meta.json").read_text())["engine_kwargs"]
    found = predict_run(write_run(tmp_path, rows, {"engine_kwargs": settings}))
    assert np.abs(found.errors_pct[:3]).max() < 3


@pytest.mark.long
def test_each_load_of_llm_pilot_is_predicted_unless_many_requests_failed():
    file = published("llm-pilot/llama-7b_gpu1_a10.csv")
    found = predict_loads(file)
    assert list(found) == list(read_loads(file)) == [1, 2, 4, 8, 16]
    assert max(abs(load.errors_pct[2]) for load in found.values()) < 20
