"""Unlike workloads stay apart, and runs without tokens or streaming have no such figures."""

import json
from uuid import UUID

import pytest

from tests.support.tool_results import aiperf_export, case, closed_loop, in_waves, points, source

STARTS, LOOP = in_waves(2, 8), closed_loop(2)


def prompts(**more):
    return [{"name": "main", "prompts": {"isl": {"mean": 32}, "osl": {"mean": 5}} | more}]


def runs_of(found):
    return len({entry.run_id(UUID(int=0)) for entry in found.entries})


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize(
    ("other", "setting"),
    [
        ({"models": {"items": [{"name": "other"}]}}, "model"),
        ({"endpoint": {"type": "completions"}}, "endpoint"),
        ({"streamed": False}, "streaming"),
        ({"datasets": prompts(isl=4000)}, "input_tokens"),
        ({"datasets": prompts(isl={"mean": 32, "stddev": 16})}, "dataset"),
        ({"datasets": [prompts()[0] | {"turns": {"mean": 4}}]}, "dataset"),
        ({"datasets": [prompts()[0] | {"prefix_prompts": {"length": 900}}]}, "dataset"),
        ({"datasets": [prompts()[0] | {"images": {"width": {"mean": 512}}}]}, "dataset"),
        ({"datasets": [{"type": "public", "dataset": "sharegpt"}]}, "dataset"),
        ({"datasets": [{"type": "file", "path": "rag.jsonl"}]}, "dataset"),
    ],
)
def test_another_workload_is_not_counted_as_a_repeat(tmp_path, records, other, setting):
    aiperf_export(tmp_path / "a", STARTS, LOOP, records=records)
    aiperf_export(tmp_path / "b", STARTS, LOOP, records=records, begun_s=60, **other)
    found = source(tmp_path)
    assert (runs_of(found), [each.point["trial"] for each in found.entries]) == (2, [1, 1])
    assert any(f"differ in {setting}, so" in note for note in found.notes)


def test_seeds_and_numbers_of_prompts_make_no_other_workload(tmp_path):
    for number in (1, 2):
        settings = [
            prompts()[0] | {"entries": 50 * number, "random_seed": number, "turns": {"mean": 1}}
        ]
        aiperf_export(tmp_path / str(number), STARTS, LOOP, begun_s=60 * number, datasets=settings)
    assert [each["trial"] for each in points(tmp_path)] == [1, 2]


@pytest.mark.parametrize(("tokens", "lengths"), [(120, [100, 100]), (400, [100, 400])])
def test_one_files_samples_are_one_workload_unless_it_was_rewritten(tmp_path, tokens, lengths):
    file = {"datasets": [{"type": "file", "path": "prompts.jsonl"}], "records": False}
    aiperf_export(tmp_path / "a", STARTS, LOOP, tokens=100, **file)
    aiperf_export(tmp_path / "b", STARTS, LOOP, tokens=tokens, begun_s=60, **file)
    assert [each.run.settings["output_tokens"] for each in source(tmp_path).entries] == lengths


@pytest.mark.parametrize("asked", [None, {"mean": 500, "stddev": 9}])
def test_replies_of_another_length_are_another_workload_whatever_was_asked(tmp_path, asked):
    for tokens in (4, 500):
        settings = {"tokens": tokens, "begun_s": tokens * 9, "datasets": prompts(osl=asked)}
        aiperf_export(tmp_path / str(tokens), STARTS, LOOP, records=False, **settings)
    assert [each.run.settings["output_tokens"] for each in source(tmp_path).entries] == [4, 500]


def test_bursts_of_two_shapes_are_two_workloads(tmp_path):
    for number, shape in enumerate((0.2, 0.5)):
        bursts = {"type": "gamma", "rate": 4, "smoothness": shape}
        aiperf_export(tmp_path / str(number), STARTS, bursts, begun_s=60 * number)
    assert [each.run.settings["burstiness"] for each in source(tmp_path).entries] == [0.2, 0.5]


def test_the_shared_case_of_two_datasets():
    found = source(case("aiperf-two-datasets") / "results")
    rates = {e.run.settings["dataset"][:4]: e.point["tokens_per_s_summed"] for e in found.entries}
    assert (runs_of(found), rates) == (2, {"chat": 1200, "rag.": 20})


def test_a_tables_columns_tell_workloads_apart(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "arm,concurrency,requests,tokens_per_s,dataset_name,endpoint_type,stream\n"
        "a,4,99,10,chat,/v1/chat/completions,yes\n"
        "a,8,99,10,Chat,openai-chat,\n"
        "a,4,99,10,rag,chat,yes\n"
        "a,4,99,10,chat,completions,yes\n"
        "a,4,99,10,chat,chat,no\n"
    )
    found = source(table)
    assert runs_of(found) == 4


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("endpoint", ["embeddings", "nim_rankings", "image_generation", "chat"])
def test_a_run_without_tokens_has_no_token_figures(tmp_path, records, endpoint):
    folder = aiperf_export(
        tmp_path, STARTS, LOOP, tokens=0, records=records, endpoint={"type": endpoint}
    )
    [entry] = source(folder, judged={"slo_itl_ms": 1}).entries
    for row in (entry.point, *entry.tenant_points):
        known = [name for name, value in row.items() if value is not None]
        assert not [name for name in known if "tokens_per_s" in name or name.startswith("slo_")]
        assert (row["requests"], row["latency_p50_ms"]) == (16, 500)
    assert list(entry.point["flags"]) == ["no_tokens"]
    assert endpoint.replace("chat", "no reply has a token") in entry.point["flags"]["no_tokens"]


def test_analyze_on_the_shared_case_of_embeddings(cotenant):
    folder = case("aiperf-embeddings") / "embed"
    _, out, stderr = cotenant("analyze", folder, "--slo-itl-ms", 1, "--format", "json")
    result = json.loads(out)
    assert [result[key] for key in ("tokens_per_s", "slo_attainment_pct", "slo_met")] == [None] * 3
    assert "a run of embeddings" in stderr
    assert "8 requests/s" in stderr


def test_embeddings_beside_chat_leave_the_chats_tokens_but_no_slo(tmp_path):
    aiperf_export(tmp_path / "chat", STARTS, LOOP)
    embeddings = {"endpoint": {"type": "embeddings"}, "datasets": [], "tokens": 0}
    aiperf_export(tmp_path / "embed", STARTS, LOOP, **embeddings)
    [entry] = source(tmp_path, judged={"slo_itl_ms": 200}).entries
    assert (entry.point["tokens_per_s_summed"], entry.point["slo_met"]) == (20, None)
    assert [row["slo_attainment_pct"] for row in entry.tenant_points] == [100, None]


@pytest.mark.parametrize("limit", ["--slo-ttft-ms", "--slo-itl-ms"])
def test_a_run_that_was_not_streamed_meets_no_slo(cotenant, tmp_path, limit):
    folder = aiperf_export(tmp_path, STARTS, LOOP, streamed=False)
    _, out, stderr = cotenant("analyze", folder, limit, 10_000, "--format", "json")
    result = json.loads(out)
    assert [result[key] for key in ("ttft_p50_ms", "itl_p50_ms", "slo_met")] == [None] * 3
    assert (result["tokens_per_s_summed"], "were not streamed" in stderr) == (20, True)
