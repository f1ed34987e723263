"""How the result files of `vllm bench serve` become points."""

import json
import math

import pytest

from cotenant.common.errors import InputError
from tests.support.tool_results import case, points, saved, source, vllm_result

LATENCIES = [f"{name}_p{rank}_ms" for name in ("ttft", "itl", "latency") for rank in (50, 99)]


def level(point):
    return point["arrival"], point["load"], list(point["flags"])


def detailed(**changes):
    """Return a `--save-detailed` result of 2 requests in flight for 10 s.

    Every tenth request waits 0.3 s for its first token, and the rest 0.1 s.
    """
    slow = [number % 10 == 0 for number in range(40)]
    return (
        vllm_result(
            2,
            duration=10.0,
            num_prompts=40,
            completed=40,
            total_output_tokens=120,
            output_throughput=12,
            **dict.fromkeys(
                ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms"), "absent"
            ),
            **dict.fromkeys(("mean_ttft_ms", "mean_tpot_ms"), "absent"),
            input_lens=[512] * 40,
            output_lens=[3] * 40,
            ttfts=[0.3 if each else 0.1 for each in slow],
            itls=[[0.1, 0.1] if each else [0.2, 0.2] for each in slow],
            start_times=[7000 + number // 2 * 0.5 for number in range(40)],
            generated_texts=["a"] * 40,
            errors=[""] * 40,
        )
        | changes
    )


def test_the_figures_of_a_result_with_tpot_as_itl(tmp_path):
    result = vllm_result(median_e2el_ms=2000.0, p99_e2el_ms=2400.0)
    [entry] = source(saved(tmp_path / "r.json", result)).entries
    assert [entry.point[name] for name in LATENCIES] == [19, 45, 20.5, 22, 2000, 2400]
    assert (level(entry.point), entry.point["tokens_per_s_summed"]) == (("closed", 8, []), 400)
    assert entry.run.settings == {"model": "demo/model", "input_tokens": 512, "output_tokens": 100}


def test_a_real_result_is_imported_and_analysed(cotenant):
    path = case("import-vllm-bench-json") / "result.json"
    [point] = points(path)
    assert [point[name] for name in LATENCIES[:3]] == [120, 410, 15]
    assert (level(point), point["tokens_per_s_summed"]) == (("closed", 16, []), 1024)
    assert json.loads(cotenant("analyze", path, "--format", "json")[1])["ttft_p99_ms"] == 410


def test_another_percentile_is_never_taken_for_the_p99(tmp_path):
    result = vllm_result(p99_ttft_ms="absent", p95_ttft_ms=30.0, **{"p99.9_ttft_ms": 80.0})
    assert points(saved(tmp_path / "r.json", result))[0]["ttft_p99_ms"] is None


OPEN = {"max_concurrency": None, "request_rate": 4.0, "duration": 42.0}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (OPEN, ("poisson", 4, [])),
        # The last replies of a dataset may be far longer than the mean.
        (OPEN | {"request_rate": 16.0, "duration": 17.0}, ("poisson", 16, [])),
        (OPEN | {"burstiness": 0.3}, ("bursty", 4, [])),
        (OPEN | {"burstiness": math.inf}, ("constant", 4, [])),
        (OPEN | {"max_concurrency": 64}, ("poisson", 4, [])),
        (OPEN | {"max_concurrency": 10}, ("poisson", 4, ["load_not_reached"])),
        (OPEN | {"request_rate": 40}, ("poisson", 40, ["load_not_reached"])),
        ({"request_rate": 40.0}, ("closed", 8, [])),
        ({"request_rate": math.inf}, ("closed", 8, [])),
        ({"max_concurrency": 500, "duration": 2.0}, ("closed", 500, ["load_not_reached"])),
        ({"max_concurrency": None, "duration": 2.1}, ("closed", 160, [])),
        ({"max_concurrency": None, "duration": 4.0}, ("closed", 160, ["load_not_reached"])),
        ({"ramp_up_strategy": "linear"}, ("poisson", 4, ["load_not_reached"])),
        ({"completed": 150, "failed": 10}, ("closed", 8, ["errors"])),
        ({"completed": 150, "failed": "absent"}, ("closed", 8, ["errors"])),
    ],
)
def test_the_settings_give_the_load_and_its_flags(tmp_path, changes, expected):
    assert level(points(saved(tmp_path / "r.json", vllm_result(**changes)))[0]) == expected


def test_the_zeros_of_failures_and_embeddings_are_missing_values(tmp_path):
    zeros = {key: 0.0 for key in vllm_result() if key.endswith(("_ms", "throughput"))}
    failed = vllm_result(completed=0, failed=160, total_output_tokens=0, **zeros)
    embedded = vllm_result(minute=1, backend="openai-embeddings", total_output_tokens=0, **zeros)
    found = points(saved(tmp_path / "r.json", failed, embedded))
    assert [list(each["flags"]) for each in found] == [["errors"], ["no_tokens"]]
    assert {each[name] for each in found for name in (*LATENCIES, "tokens_per_s_summed")} == {None}


def test_files_appended_lines_and_a_sweeps_folder_make_one_sweep(tmp_path):
    results = [
        vllm_result(load, minute=10 * at, prompt=510 + at) for at, load in enumerate((4, 8, 8))
    ]
    files = [saved(tmp_path / "sweep" / f"{at}_raw.json", each) for at, each in enumerate(results)]
    saved(tmp_path / "sweep" / "summary.json", results)
    saved(tmp_path / "sweep" / "warmup.json", vllm_result(1, minute=59))
    saved(tmp_path / "sweep" / "notes.json", {"about": "this"})
    for paths in (files, [saved(tmp_path / "all.json", *results)], [tmp_path / "sweep"]):
        entries = source(*paths).entries
        assert [(e.point["load"], e.point["trial"]) for e in entries] == [(4, 1), (8, 1), (8, 2)]
        assert {each.run.settings["input_tokens"] for each in entries} == {510}
    assert "left out: notes.json, warmup.json" in " ".join(source(tmp_path / "sweep").notes)


@pytest.mark.parametrize(
    "other",
    [{"prompt": 600}, {"model_id": "b"}, {"backend": "openai"}, {"metadata": {"dataset": "rag"}}],
)
def test_another_workload_is_not_counted_as_a_repeat(tmp_path, other):
    path = saved(tmp_path / "r.json", vllm_result(), vllm_result(minute=5, **other))
    assert [each["trial"] for each in points(path)] == [1, 1]


def test_labels_that_tell_servers_apart_make_arms(tmp_path):
    results = [
        vllm_result(load, 10 * run + load, {"tp": tp, "run": str(run)}, label=f"c{load}")
        for run, tp in enumerate("112")
        for load in (4, 8)
    ]
    entries = source(saved(tmp_path / "r.json", *results), arm="a").entries
    assert [(e.run.arm, e.point["trial"]) for e in entries[::2]] == [
        *(("a tp=1", 1), ("a tp=1", 2), ("a tp=2", 1))
    ]


def test_results_are_tenants_only_under_a_sharing_mode_or_if_the_user_says_so(tmp_path):
    for name in "ab":
        saved(tmp_path / f"{name}.json", vllm_result(model_id=name))
    assert "ran at the same time" in " ".join(source(tmp_path).notes)
    assert len(points(tmp_path, mode="exclusive")) == 2
    [pair] = points(tmp_path, tenants=2)
    assert points(tmp_path, mode="mps") == [pair]
    assert (pair["load"], pair["tokens_per_s_summed"], pair.get("ttft_p99_ms")) == (16, 800, None)


def test_a_detailed_result_gives_records(tmp_path):
    [entry] = source(saved(tmp_path / "r.json", detailed()), judged={"slo_ttft_ms": 200}).entries
    expected = [100, 300, 200, 200, 500, 500]
    assert [entry.point[name] for name in LATENCIES] == pytest.approx(expected)
    assert (entry.point["tokens_per_s_summed"], entry.point["slo_attainment_pct"]) == (12, 90)
    assert (len(entry.loads[0].requests), entry.point["flags"]) == (40, {})
    [older] = points(saved(tmp_path / "older.json", detailed(start_times=[])))
    assert [older[name] for name in LATENCIES] == pytest.approx(expected)


def test_a_detailed_results_failures_count_toward_no_latency(tmp_path):
    result = detailed(completed=39, failed=1)
    result["errors"][1], result["ttfts"][1], result["output_lens"][1] = "Trace\nReset", 9.0, 0
    [point] = points(saved(tmp_path / "r.json", result))
    assert (point["failed_requests"], point["ttft_p99_ms"]) == (1, pytest.approx(300))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(vllm_result())[:300], "line 1: not whole JSON"),
        (f"{json.dumps(vllm_result())}\n{json.dumps(vllm_result())[:-9]}", "line 2: not whole"),
        (json.dumps(vllm_result())[:30], "not whole JSON"),
        (json.dumps(detailed(completed=50)), "40 completed .* 50"),
        (json.dumps(detailed(ttfts=[0.1])), "differ in length"),
        (json.dumps(vllm_result(completed="absent")), "missing required field `completed`"),
    ],
    ids=range(6),
)
def test_a_cut_or_edited_file_is_refused_also_within_a_folder(tmp_path, text, cause):
    saved(tmp_path / "good.json", vllm_result(4))
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=f"bad.json.*{cause}"):
        source(tmp_path)


@pytest.mark.parametrize("burstiness", [1.0, "inf"])
@pytest.mark.parametrize(("limit", "is_held_back"), [(100, True), (160, False)])
def test_a_limit_that_held_back_a_short_run(tmp_path, burstiness, limit, is_held_back):
    """160 requests of 2 s each are due within 1 s, so a limit of 100 makes 60 of them wait."""
    asked = {"request_rate": 160, "burstiness": burstiness, "duration": 4.4 if is_held_back else 3}
    [point] = points(saved(tmp_path / "r.json", vllm_result(limit, **asked)))
    assert (point["arrival"] != "closed" and not point["flags"]) != is_held_back
