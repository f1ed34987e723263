"""The metrics that are computed from real AIPerf exports agree with AIPerf's own summaries."""

import json
import shutil

import pytest

from cotenant.benchmark.metrics.request_metrics import point_metrics
from cotenant.benchmark.metrics.validity import flag_point
from cotenant.common.errors import InputError
from cotenant.exchange.tools.aiperf_export import read_exports

METRICS = {
    "ttft": "time_to_first_token",
    "itl": "inter_token_latency",
    "latency": "request_latency",
}


@pytest.fixture
def copy_of(aiperf_samples, tmp_path):
    def copy(name):
        (tmp_path / name).mkdir()
        for file in (aiperf_samples / name).iterdir():
            shutil.copyfile(file, tmp_path / name / file.name)
        return tmp_path / name

    return copy


@pytest.mark.parametrize("name", ["single", "pair-a", "pair-b", "poisson", "errors"])
def test_aiperfs_summary_follows_from_the_records(aiperf_samples, name):
    summary = json.loads((aiperf_samples / name / "profile_export_aiperf.json").read_text())
    ours = point_metrics(read_exports([aiperf_samples / name])).device
    assert ours.requests == summary["request_count"]["avg"]
    assert ours.failed_requests == summary.get("error_request_count", {"avg": 0})["avg"]
    assert ours.input_tokens == summary["total_isl"]["avg"]
    assert ours.output_tokens == summary["total_output_tokens"]["avg"]
    assert ours.tokens_per_s_summed == pytest.approx(summary["output_token_throughput"]["avg"])
    for metric, theirs in METRICS.items():
        for rank in ("p50", "p99"):
            assert getattr(ours, f"{metric}_{rank}_ms") == pytest.approx(summary[theirs][rank])


def test_the_common_window_of_a_real_pair_has_the_known_bounds_and_tokens(aiperf_samples):
    figures = point_metrics(read_exports([aiperf_samples / "pair-a", aiperf_samples / "pair-b"]))
    assert (figures.window.start_ns, figures.window.end_ns) == (
        1798184033886539193,
        1798184052767633382,
    )
    assert round(figures.window.length_s, 3) == 18.881
    assert [own.window_tokens for own in figures.tenants.values()] == [169, 123]
    assert figures.device.tokens_per_s == pytest.approx(292 / 18.881, rel=1e-4)


def test_failures_are_flagged_although_aiperf_called_the_run_complete(aiperf_samples):
    loads = read_exports([aiperf_samples / "errors"])
    assert "8 of 20" in flag_point(loads, point_metrics(loads))["errors"]


def test_runs_that_never_overlapped_have_no_device_throughput(aiperf_samples):
    loads = read_exports([aiperf_samples / "single", aiperf_samples / "poisson"])
    figures = point_metrics(loads)
    assert figures.device.tokens_per_s is None
    assert "short_window" in flag_point(loads, figures)


def test_without_a_manifest_the_summary_gives_the_phase(aiperf_samples, copy_of):
    folder = copy_of("poisson")
    summary = json.loads((folder / "profile_export_aiperf.json").read_text())
    del summary["input_config"]["phases"][0]
    (folder / "profile_export_aiperf.json").write_text(json.dumps(summary))
    (folder / "phase_manifest.json").unlink()
    rate = point_metrics(read_exports([folder])).device.tokens_per_s_summed
    assert rate == pytest.approx(summary["output_token_throughput"]["avg"])


@pytest.mark.parametrize("with_manifest", [True, False])
def test_an_export_cut_between_two_lines_is_refused(copy_of, with_manifest):
    folder = copy_of("single")
    records = folder / "profile_export.jsonl"
    records.write_bytes(b"".join(records.read_bytes().splitlines(keepends=True)[:15]))
    if not with_manifest:
        (folder / "phase_manifest.json").unlink()
    with pytest.raises(InputError, match=r"export\.jsonl, line 15: .* 13 records .* counted 20"):
        read_exports([folder])


def test_a_cut_summary_names_its_file_and_line(copy_of):
    summary = copy_of("single") / "profile_export_aiperf.json"
    summary.write_text("\n".join(summary.read_text().splitlines()[:7]))
    with pytest.raises(InputError, match=r"aiperf\.json, line 7: not whole JSON"):
        read_exports([summary.parent])


def test_one_tenant_cannot_be_counted_twice(aiperf_samples, copy_of):
    with pytest.raises(InputError, match="hold the same requests"):
        read_exports([aiperf_samples / "single", copy_of("single")])


@pytest.mark.parametrize(("name", "asked"), [("single", 16), ("pair-b", 8), ("poisson", None)])
def test_a_fixed_output_length_is_read_from_the_export(aiperf_samples, name, asked):
    assert read_exports([aiperf_samples / name])[0].asked_output_tokens == asked
