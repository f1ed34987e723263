"""How AIPerf's folders become points, without a warehouse."""

import json
import shutil

import pytest

from cotenant.common.errors import InputError
from cotenant.exchange.importers.sources import read_sources
from tests.support.builders import record_line


def entries(*paths, phase=None, judged=None, **described):
    return read_sources(paths, described, judged or {}, phase)[0].entries


def export(folder, *phases):
    """Write an export. Each phase is given as (start in seconds, settings), and lasts 10 s."""
    folder.mkdir(parents=True)
    lines = (
        record_line(f"{folder}/{start_s + second}", start_s + second, f"p{number}")
        for number, (start_s, _) in enumerate(phases)
        for second in range(10)
    )
    (folder / "profile_export.jsonl").write_bytes(b"".join(lines))
    configured = [{"name": f"p{number}"} | settings for number, (_, settings) in enumerate(phases)]
    summary = {"input_config": {"phases": configured}}
    (folder / "profile_export_aiperf.json").write_text(json.dumps(summary))
    return folder


def closed(concurrency):
    return {"type": "concurrency", "concurrency": concurrency}


def shape(found):
    return [(e.point["load"], e.point["trial"], e.run.tenants) for e in found]


@pytest.fixture
def summaries(aiperf_samples, tmp_path):
    without = shutil.ignore_patterns("*.jsonl")
    return lambda name: shutil.copytree(aiperf_samples / name, tmp_path / name, ignore=without)


def test_folders_that_ran_together_are_the_tenants_of_one_point(aiperf_samples):
    [pair] = entries(aiperf_samples / "pair-a", aiperf_samples / "pair-b", mode="cpu_shared")
    assert (pair.point["load"], pair.point["requests"], pair.run.device_kind) == (3, 31, "cpu")
    assert pair.point["tokens_per_s"] == pytest.approx((169 + 123) / 18.881, rel=1e-3)
    assert [row["concurrency"] for row in pair.tenant_points] == [2, 1]
    assert (pair.run.settings["output_tokens"], len(pair.files)) == ("8 + 16", 6)
    assert sorted(entry.run.tenants for entry in entries(aiperf_samples)) == [1, 1, 1, 2]


def test_an_open_loop_has_a_rate_and_with_an_slo_a_goodput(aiperf_samples):
    [entry] = entries(aiperf_samples / "poisson", judged={"slo_ttft_ms": 900, "slo_itl_ms": 80})
    level = [entry.point[name] for name in ("arrival", "load", "concurrency")]
    assert level == ["poisson", 0.7, None]
    assert entry.point["slo_attainment_pct"] == 100 * 14 / 20


def test_summaries_give_no_window_and_no_pooled_percentile(summaries):
    [pair] = entries(summaries("pair-a"), summaries("pair-b"))
    assert pair.point["tokens_per_s_summed"] == pytest.approx(10.72 + 6.74, abs=0.01)
    assert {"tokens_per_s", "tokens_per_s_span", "ttft_p99_ms"}.isdisjoint(pair.point)
    assert pair.tenant_points[1]["ttft_p99_ms"] == pytest.approx(1040.39, abs=0.01)
    [alone] = entries(summaries("errors"))
    assert (alone.point["failed_requests"], list(alone.point["flags"])) == (8, ["errors"])
    assert alone.point["ttft_p50_ms"] > 0


def test_sweeps_phases_and_repeats_are_points_of_their_own(tmp_path):
    for tenant in "ab":
        for place, level in enumerate((1, 2, 1)):
            export(tmp_path / "sweep" / tenant / f"step_{place}", (20 * place, closed(level)))
        export(tmp_path / "phased" / tenant, (0, closed(1)), (20, closed(4)))
    assert shape(entries(tmp_path / "sweep")) == [(2, 1, 2), (4, 1, 2), (2, 2, 2)]
    assert shape(entries(tmp_path / "phased")) == [(2, 1, 2), (8, 1, 2)]
    assert shape(entries(tmp_path / "phased", phase="P1")) == [(8, 1, 2)]


def test_load_from_another_point_is_flagged(tmp_path):
    found = entries(*(export(tmp_path / f"t{start}", (start, closed(1))) for start in (0, 7)))
    assert ["stray_load" in entry.point["flags"] for entry in found] == [True] * 2


def test_ambiguous_tenants_and_unknown_loads_are_refused(tmp_path):
    drifting = [export(tmp_path / f"t{start}", (start, closed(1))) for start in (0, 4, 8)]
    bursty = export(tmp_path / "open", (0, {"type": "gamma", "rate": 2, "smoothness": 0.2}))
    unstated = export(tmp_path / "unstated", (0, {}))
    (tmp_path / "empty").mkdir()
    for paths, cause in (
        (drifting, "one point at a time"),
        ([drifting[0], bursty], "bursty and closed"),
        ([drifting[0], shutil.copytree(drifting[0], tmp_path / "copy")], "the same requests"),
        ([unstated], "--set concurrency"),
        ([tmp_path / "empty"], "no bundle"),
    ):
        with pytest.raises(InputError, match=cause):
            entries(*paths)
    assert shape(entries(unstated, concurrency=6)) == [(6, 1, 1)]
