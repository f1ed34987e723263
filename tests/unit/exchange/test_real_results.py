"""Imports of what the real load tools wrote agree with each tool's own metrics.

`real_results.tar.xz` holds their runs on a loopback stub, which sends its first token after
100 ms and the others 50 ms apart, and fails every fifth request of the model `flaky`. The machine
was busy, so they are no performance figures. Paths were edited, GuideLLM's lists of requests
were shortened to one, and its prompts and messages were removed.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from cotenant.common.errors import InputError
from tests.support.tool_results import points, source

AIPERF_VERSIONS = ["0.3.0", "0.7.0", "0.8.0", "0.9.0", "0.10.0"]
LATENCIES = {"ttft": "time_to_first_token", "itl": "inter_token_latency"}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("real_results.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("real"), filter="data")
    return folder


@pytest.mark.parametrize("with_records", [True, False])
@pytest.mark.parametrize("version", AIPERF_VERSIONS)
def test_metrics_agree_with_aiperf(real, tmp_path, version, with_records):
    left_out = None if with_records else shutil.ignore_patterns("*.jsonl")
    folder = shutil.copytree(real / "aiperf" / f"{version}-flaky", tmp_path / "a", ignore=left_out)
    summary = json.loads((folder / "profile_export_aiperf.json").read_text())
    [entry] = source(folder).entries
    point = entry.point
    assert entry.run.settings == {"model": "flaky", "input_tokens": 32, "output_tokens": 5}
    assert [point[name] for name in ("load", "requests", "failed_requests")] == [2, 16, 4]
    assert list(point["flags"]) == ["errors"]
    assert point["tokens_per_s_summed"] == pytest.approx(summary["output_token_throughput"]["avg"])
    for ours, theirs in LATENCIES.items():
        assert point[f"{ours}_p50_ms"] == pytest.approx(summary[theirs]["p50"])


@pytest.mark.parametrize("version", AIPERF_VERSIONS)
def test_aiperfs_records_without_their_last_line_are_refused(real, tmp_path, version):
    folder = shutil.copytree(real / "aiperf" / f"{version}-flaky", tmp_path / "a")
    records = folder / "profile_export.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match=r"19 records .* counted 20"):
        source(folder)


def test_aiperfs_renamed_export_of_a_rate_under_a_limit(real):
    [point] = points(real / "aiperf" / "0.13.0-capped")
    assert re.search(r"40 requests/s .* 5\.2 were sent", point["flags"]["load_not_reached"])


@pytest.mark.parametrize(
    ("name", "levels", "flags"),
    [
        ("0.3.1-sweep", [1, 16, 6.933, 12.171], [[], [], [], ["load_not_reached"]]),
        ("0.5.4-conc", [2, 4], [["errors"]] * 2),
        ("0.8.1-sweep", [1, 16, 16.5, 31], [[], [], ["load_not_reached"], []]),
    ],
)
def test_metrics_agree_with_guidellm(real, name, levels, flags):
    path = real / "guidellm" / f"{name}.json"
    entries = source(path).entries
    assert [each.point["load"] for each in entries] == pytest.approx(levels, abs=1e-3)
    assert [list(each.point["flags"]) for each in entries] == flags
    for entry, benchmark in zip(entries, json.loads(path.read_text())["benchmarks"], strict=True):
        rate = benchmark["metrics"]["output_tokens_per_second"]["successful"]["mean"]
        assert (entry.point["tokens_per_s_summed"], entry.run.settings["output_tokens"]) == (
            rate,
            8,
        )
        assert 50 <= entry.point["itl_p50_ms"] < 70
        assert entry.point["latency_p50_ms"] > 100 + 7 * 50


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("closed", [("closed", 4, [])]),
        ("detailed", [("closed", 4, [])]),
        ("flaky", [("closed", 4, ["errors"])]),
        ("embed", [("closed", 2, ["no_tokens"])]),
        (
            "appended",
            [
                # A rate of 40 under a limit of 2, a rate, all at once, a ramp, and an even pace.
                ("closed", 2, []),
                ("poisson", 8, []),
                ("closed", 24, []),
                ("poisson", 7.08, ["load_not_reached"]),
                ("constant", 8, []),
            ],
        ),
    ],
)
def test_metrics_agree_with_vllm(real, name, levels):
    path = real / "vllm" / f"{name}.json"
    found = points(path)
    assert [(each["arrival"], each["load"], list(each["flags"])) for each in found] == levels
    for point, result in zip(found, map(json.loads, path.read_text().splitlines()), strict=True):
        ours = [point[key] for key in ("tokens_per_s_summed", "ttft_p99_ms", "itl_p50_ms")]
        theirs = [result.get(key) for key in ("output_throughput", "p99_ttft_ms", "median_tpot_ms")]
        assert ours == pytest.approx(theirs)
