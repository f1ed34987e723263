"""`cotenant import` of load tools' results, through to rankings, plans and bundles."""

import json

import pytest

from tests.support.bundles import edit_table, raised
from tests.support.tool_results import (
    aiperf_export,
    closed_loop,
    guidellm_benchmark,
    guidellm_report,
    in_waves,
    saved,
    vllm_result,
)

STANDINGS = "SELECT arm, scenario FROM results.standings WHERE study_id = %s ORDER BY 1"


@pytest.fixture
def imported(cotenant):
    def call(*arguments):
        code, out, messages = cotenant("import", *arguments, "--format", "json")
        assert code == 0, messages
        return json.loads(out)[0]

    return call


def test_only_like_workloads_are_compared_across_imports(imported, cotenant, rows, tmp_path):
    for arm, prompt in {"a": 1024, "b": 1021, "c": 4096}.items():
        path = saved(tmp_path / f"{arm}.json", vllm_result(prompt=prompt))
        study = imported(path, "--study", "lengths", "--arm", arm)["study_id"]
    assert [row["scenario"] for row in rows(STANDINGS, study)] == [
        *("input_tokens=1024", "input_tokens=1024", "input_tokens=4096")
    ]
    again = imported(tmp_path / "b.json", "--study", "lengths", "--arm", "b")
    assert again["status"] == "already there"
    code, _, messages = cotenant("export", study, "--out", tmp_path / "bundle")
    assert code == 0, messages


def test_two_datasets_of_one_arm_are_two_runs_across_imports(imported, rows, tmp_path):
    for name in ("chat", "rag"):
        file = [{"type": "file", "path": f"{name}.jsonl"}]
        folder = aiperf_export(tmp_path / name, in_waves(2, 8), closed_loop(2), datasets=file)
        study = imported(folder, "--study", "datasets", "--arm", "a")["study_id"]
    found = sorted(row["scenario"] for row in rows(STANDINGS, study))
    assert found == ["dataset=chat.jsonl", "dataset=rag.jsonl"]


@pytest.mark.parametrize("limit", [{}, {"concurrency": 2}])
def test_no_plan_is_based_on_a_rate_that_was_not_reached(imported, cotenant, tmp_path, limit):
    asked = {"type": "poisson", "rate": 40} | limit
    folder = aiperf_export(tmp_path / "run", in_waves(2, 20), asked)
    study = imported(folder, "--study", f"missed{len(limit)}", "--mode", "exclusive")["study"]
    demand = ["--models", 1, "--rate", 35, "--slo-ttft-ms", 500, "--slo-percentile", 90]
    _, out, _ = cotenant("plan", "size", "--study", study, *demand, "--format", "csv")
    assert ("not_measured" in out, ",fits," in out) == (True, False)
    assert ("9 GPUs" in out) == bool(limit), out


def test_every_tools_results_export_and_verify(imported, cotenant, rows, tmp_path):
    names = "run1.jsonl", "run1.json"
    aiperf_export(tmp_path / "all" / "a", in_waves(2, 8), closed_loop(2), names=names)
    embeddings = {"tokens": 0, "endpoint": {"type": "embeddings"}, "begun_s": 60}
    aiperf_export(tmp_path / "all" / "e", in_waves(2, 8), closed_loop(2), **embeddings)
    saved(tmp_path / "all" / "v.json", vllm_result(4), vllm_result(8, minute=9))
    timed = guidellm_benchmark({"type_": "constant", "rate": 4}, incomplete=8)
    saved(tmp_path / "all" / "g.json", guidellm_report(timed))
    study = imported(tmp_path / "all", "--study", "tools")["study_id"]
    stored = rows("SELECT rankable FROM results.points WHERE study_id = %s ORDER BY 1", study)
    assert [row["rankable"] for row in stored] == [False, True, True, True, True]
    for command in (
        ["report", study, "--out", tmp_path / "report.html"],
        ["export", study, "--out", tmp_path / "bundle"],
    ):
        code, _, messages = cotenant(*command)
        assert code == 0, messages


def test_an_edited_metric_fails_even_if_it_poses_as_an_earlier_import(imported, cotenant, tmp_path):
    folder = aiperf_export(tmp_path / "run", in_waves(2, 8), closed_loop(2))
    study = imported(folder, "--study", "edited")["study_id"]
    bundle = tmp_path / "bundle"
    assert cotenant("export", study, "--out", bundle)[0] == 0
    edit_table(bundle, "imports", lambda rows: rows[0]["options"].pop("edition"))
    assert "version 0.1 imported it" in cotenant("verify", bundle, "--format", "csv")[1]
    edit_table(bundle, "points", raised("tokens_per_s"))
    # Overriding a load that the source states makes it unreadable, and `verify` must still fail.
    for given, cause in (({}, "tokens_per_s of"), ({"concurrency": 2}, "the load cannot be set")):
        edit_table(bundle, "imports", lambda rows, own=given: rows[0]["options"].update(given=own))
        code, _, messages = cotenant("verify", bundle)
        assert (code, cause in messages) == (1, True), messages
