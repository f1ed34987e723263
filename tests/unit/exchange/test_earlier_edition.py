"""What version 0.1 imported is recomputed to the values that it stored."""

import json

import pytest

from cotenant.common.errors import InputError
from cotenant.exchange.importers.tool_sources import read_again
from tests.support.tool_results import aiperf_export, closed_loop, in_waves


def read(folder, **given):
    options = {"given": given, "slo": {}, "phase": None, "folders": {"a": "a"}}
    [entry] = read_again("aiperf", options, lambda _: folder).entries
    return entry


def test_a_rate_is_the_one_asked_for(tmp_path):
    asked = {"type": "poisson", "rate": 40, "concurrency": 2}
    point = read(aiperf_export(tmp_path, in_waves(2, 20), asked)).point
    assert (point["arrival"], point["load"], point["flags"]) == ("poisson", 40, {})
    assert point["tokens_per_s_summed"] == 20


def test_an_old_summary_gives_its_times_but_no_settings(tmp_path):
    old = {"loadgen": {"concurrency": 1}, "endpoint": {"model_names": ["demo"]}}
    path = aiperf_export(tmp_path, in_waves(1, 4), **old) / "profile_export_aiperf.json"
    times = {"start_time": "2027-01-15T08:00:00", "end_time": "2027-01-15T08:00:04"}
    path.write_text(json.dumps(json.loads(path.read_text()) | times))
    entry = read(tmp_path, concurrency=4)
    assert (entry.point["load"], entry.point["flags"], entry.run.settings) == (4, {}, {})
    assert entry.point["tokens_per_s_summed"] == 4 * 5 / 4


def test_a_stated_load_cannot_be_replaced(tmp_path):
    with pytest.raises(InputError, match="the load cannot be set"):
        read(aiperf_export(tmp_path, in_waves(2, 4), closed_loop(2)), concurrency=64)


def test_a_cut_file_gives_the_figures_of_its_records(tmp_path):
    path = aiperf_export(tmp_path, in_waves(2, 4), closed_loop(2)) / "profile_export.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:4]))
    point = read(tmp_path).point
    assert (point["requests"], point["tokens_per_s_summed"]) == (4, 4 * 5 / 2)
