"""AIPerf's exports of other versions and names, cut files, and files that cannot be read."""

import json
from itertools import product

import pytest

from cotenant.common.errors import InputError
from cotenant.exchange.tools.aiperf_export import read_exports
from tests.support.builders import at, record_line
from tests.support.tool_results import (
    aiperf_export,
    case,
    closed_loop,
    in_waves,
    points,
    saved,
    source,
)

OLD = {"endpoint": {"model_names": ["demo"]}}


def test_old_renamed_and_truncated_real_exports():
    entries = source(case("aiperf-before-0.10") / "sweep").entries
    assert [(e.point["load"], e.point["tokens_per_s_summed"]) for e in entries] == [
        (1, 10),
        (4, 40),
    ]
    assert entries[0].run.settings == {
        "model": "demo-model",
        "input_tokens": 32,
        "output_tokens": 5,
    }
    [renamed] = points(case("aiperf-renamed-export") / "run")
    assert [renamed[name] for name in ("load", "requests", "tokens_per_s_summed")] == [2, 8, 20]
    with pytest.raises(InputError, match=r"12 records .* counted 24"):
        read_exports([case("aiperf-cut-before-0.13") / "cut"])


@pytest.mark.parametrize(
    ("config", "level"),
    [
        ({"loadgen": {"concurrency": 2, "request_rate_mode": "concurrency_burst"}}, ("closed", 2)),
        ({"loadgen": {"request_rate": 4}}, ("poisson", 4)),
        ({"loadgen": {"request_rate": 4, "request_rate_mode": "constant"}}, ("constant", 4)),
        ({"loadgen": {"request_rate": 40, "concurrency": 2}}, ("closed", 2)),
        ({"loadgen": {"user_centric_rate": 4, "num_users": 2}}, ("user_centric", 4)),
        (
            {"loadgen": {"request_rate": 4, "arrival_pattern": "gamma", "arrival_smoothness": 0.5}},
            ("bursty", 4),
        ),
        ({"loadgen": {"concurrency": 1}, "input": {"fixed_schedule": True}}, ("trace", 4)),
    ],
)
def test_the_load_of_versions_without_phases(tmp_path, config, level):
    [point] = points(aiperf_export(tmp_path, [each / 4 for each in range(80)], **OLD, **config))
    assert (point["arrival"], point["load"], point["flags"]) == (*level, {})


def test_a_trace_that_an_old_version_replayed_silently_is_flagged(tmp_path):
    [point] = points(aiperf_export(tmp_path, in_waves(3, 9), loadgen={"concurrency": 1}, **OLD))
    assert "on average 3 " in point["flags"]["load_not_reached"]


@pytest.mark.parametrize(
    "names",
    [
        ("a.jsonl", "a.json"),
        ("a.jsonl", "a_aiperf.json"),
        ("rows.jsonl", "totals.json"),
        ("a_sweep.jsonl", "a_sweep.json"),
    ],
)
def test_an_export_under_any_name(tmp_path, names):
    folder = aiperf_export(tmp_path, in_waves(2, 4), closed_loop(2), names=names)
    (folder / "a_raw.jsonl").write_bytes((folder / names[0]).read_bytes())
    (folder / "a_timeslices.json").write_bytes((folder / names[1]).read_bytes())
    for path in (folder, folder / names[0], folder / names[1]):
        [entry] = source(path).entries
        assert (entry.point["load"], len(entry.loads[0].requests), len(entry.files)) == (2, 8, 2)
        assert not read_exports([path])[0].phase.cancelled


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize(
    ("run", "aggregate"),
    [
        ("profile_runs/trial_{trial:04}/concurrency_{load}", "aggregate/concurrency_{load}"),
        ("concurrency_{load}/profile_runs/trial_{trial:04}", "concurrency_{load}/aggregate"),
    ],
)
def test_aiperfs_own_sweep_gives_each_run_once(tmp_path, run, aggregate, records):
    """These are the two layouts of `--concurrency 2,10 --num-profile-runs 2`, with aggregates."""
    means = {"request_count": {"unit": "requests", "avg": 24}}
    for load, trial in product((2, 10), (1, 2)):
        folder = tmp_path / run.format(load=load, trial=trial)
        begun_s = 600 * trial + 10 * load
        aiperf_export(
            folder, in_waves(load, 4), closed_loop(load), begun_s=begun_s, records=records
        )
        for name in ("aggregate", "collated"):
            path = tmp_path / aggregate.format(load=load) / f"profile_export_aiperf_{name}.json"
            saved(path, {"metadata": {"aggregation_type": "confidence"}, "metrics": means})
    sweep = {"aggregation_type": "sweep", "per_combination_metrics": [{"metrics": means}]}
    saved(tmp_path / "sweep_aggregate" / "profile_export_aiperf_sweep.json", sweep)
    found = [
        (each["load"], each["trial"], each["tokens_per_s_summed"]) for each in points(tmp_path)
    ]
    assert found == [(2, 1, 20), (10, 1, 100), (2, 2, 20), (10, 2, 100)]
    with pytest.raises(InputError, match="additional exports"):
        source(tmp_path / "sweep_aggregate")


def test_several_exports_in_one_folder_are_a_sweep(tmp_path):
    for load in (1, 2):
        names = f"c{load}.jsonl", f"c{load}.json"
        aiperf_export(
            tmp_path, in_waves(load, 4), closed_loop(load), begun_s=60 * load, names=names
        )
    assert [each["load"] for each in points(tmp_path)] == [1, 2]
    assert [each["load"] for each in points(tmp_path / "c2.json", tmp_path / "c2.jsonl")] == [2]
    with pytest.raises(InputError, match=r"name one of c1\.jsonl, c2\.jsonl"):
        read_exports([tmp_path])


@pytest.mark.parametrize(
    ("name", "kept", "cause"),
    [
        ("a.jsonl", 5, "5 records .* 'profiling'.* counted 8"),
        ("a.jsonl", 0, "before any measured"),
        ("a.json", 9, "not whole JSON"),
        ("a.json", 1, "not whole JSON"),
    ],
)
def test_a_renamed_file_cut_at_a_line_end_is_refused(tmp_path, name, kept, cause):
    aiperf_export(tmp_path, in_waves(2, 4), closed_loop(2), names=("a.jsonl", "a.json"))
    lines = (tmp_path / name).read_text().splitlines(keepends=True)
    (tmp_path / name).write_text("".join(lines[:kept]))
    for read in (source, lambda path: read_exports([path])):
        with pytest.raises(InputError, match=cause):
            read(tmp_path)


def test_a_file_cut_between_two_phases_is_refused(tmp_path):
    (tmp_path / "profile_export.jsonl").write_bytes(record_line(phase="low"))
    listed = [
        {"phase_name": name, "start_ns": at(at_s), "end_ns": at(at_s + 1), "total_request_count": 1}
        for name, at_s in (("warmup", -5), ("low", 0), ("high", 5))
    ]
    (tmp_path / "phase_manifest.json").write_text(json.dumps({"phases": listed}))
    with pytest.raises(InputError, match=r"0 records .* 'high'.* counted 1"):
        source(tmp_path, concurrency=1)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("profile_export_genai_perf.json", '{"request_latency": {"unit": "ms"}}', "GenAI-Perf"),
        ("profile_export.json", '{"experiments": []}', "an export of GenAI-Perf"),
        ("x_genai_perf.csv", "Metric,avg,min\n", "an export of GenAI-Perf"),
        ("profile_export_aiperf.csv", "Metric,avg,min\n", "the CSV summary of AIPerf"),
        ("benchmarks.yaml", "benchmarks:\n- config:\n", "GuideLLM report as YAML or CSV"),
        ("benchmarks.csv", "Run Info,Run Info\n", "GuideLLM report as YAML or CSV"),
        ("other.json", '[\n {"tps": 9, "p99": 2}]', "JSON, but .* keys are tps, p99.* GuideLLM"),
    ],
)
def test_an_unsupported_format_is_named_in_the_error(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    for path in (tmp_path, tmp_path / name):
        for read in (source, lambda path: read_exports([path])):
            with pytest.raises(InputError, match=cause):
                read(path)
