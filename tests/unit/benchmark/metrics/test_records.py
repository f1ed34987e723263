"""AIPerf's request records are read whole, or refused by file and line."""

import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotenant.benchmark.metrics import records
from cotenant.benchmark.metrics.pod_output import parse_records, read_records
from cotenant.common.errors import CotenantError, InputError
from cotenant.exchange.tools.aiperf_export import read_exports
from tests.support.builders import record_line

LINES = [record_line("a", 0), record_line("b", 1)]


def test_a_record_is_read_with_its_metrics():
    [read] = parse_records([record_line()], "f")
    assert (read.ttft_ms, read.itl_ms, read.output_tokens, read.succeeded) == (100, 100, 3, True)
    assert read.input_tokens is None


def test_an_error_without_a_type_is_still_a_failure():
    [read] = parse_records([record_line(metrics={}, error={"code": 500, "message": "a\0b"})], "f")
    assert (read.succeeded, read.error_type, read.error_message) == (False, "HTTP 500", "ab")


def test_order_repeats_and_blank_lines_change_nothing():
    assert parse_records([LINES[1], b"\r\n", *LINES], "f") == parse_records(LINES, "f")


@given(st.integers(1, len(LINES[1]) - 2))
def test_a_line_cut_anywhere_names_its_file_and_line(length):
    with pytest.raises(InputError, match="f, line 2: not a whole AIPerf record"):
        parse_records([LINES[0], LINES[1][:length]], "f")


@pytest.mark.parametrize(
    "line",
    [
        b"[]",
        b'{"metadata": {}, "metrics": {}}',
        b"\xff\xfe",
        record_line("a", 5),
        record_line("b", metrics={"time_to_first_token": {"value": 0.1, "unit": "s"}}),
        record_line("b", metrics={"time_to_first_token": {"value": -1, "unit": "ms"}}),
        record_line("b", metrics={"time_to_first_token": {"value": float("nan"), "unit": "ms"}}),
    ],
)
def test_a_record_that_cannot_be_right_is_refused(line):
    with pytest.raises(InputError, match="f, line 2"):
        parse_records([LINES[0], line], "f")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = b"".join(LINES).decode().replace("\n", "\r\n")
    (tmp_path / "profile_export.jsonl").write_bytes(text.encode(encoding))
    assert read_exports([tmp_path])[0].requests == parse_records(LINES, "f")


def test_phases_are_never_blended(tmp_path):
    lines = [record_line("w", 0, "warmup"), record_line("a", 1, "low"), record_line("b", 2, "high")]
    (tmp_path / "profile_export.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(InputError, match="choose one with --phase: low, high"):
        read_exports([tmp_path])
    assert [each.request_id for each in read_exports([tmp_path], "high")[0].requests] == ["b"]


def test_records_that_wait_on_disk_come_back_whole_by_start_and_then_by_id(monkeypatch):
    names = [f"{number:02}" for number in range(40)]
    lines = [record_line(name, int(name) // 3) for name in reversed(names)]
    in_memory = parse_records(lines, "f")
    monkeypatch.setattr(records, "_IN_MEMORY_BYTES", 500)
    spool = records.Spool()
    first, second = (read_records(own, "f", spool) for own in (lines + lines[:5], LINES))
    assert [each.request_id for each in first] == names
    assert (first, second) == (in_memory, parse_records(LINES, "f"))


def test_a_temporary_folder_that_takes_nothing_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(CotenantError, match=r"gone while they are read.*TMPDIR"):
        parse_records(LINES, "f")
