"""`verify`, on the bundle of a real CPU study in format 1, which every later version must open.

Its logs, manifests and AIPerf's own exports were left out, and its rules are marked as earlier.
"""

import json
import tarfile
from pathlib import Path

import pytest

from cotenant.common.errors import InputError
from cotenant.exchange.bundle.contents import STORED, table_file
from cotenant.exchange.bundle.table_files import CsvCheck, TableData, read_parquet, write_table
from cotenant.exchange.verify.bundle import verify_bundle
from cotenant.warehouse.tables import runs
from tests.support.bundles import edit_table, raised, reseal, sha256


@pytest.fixture
def bundle(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path


def problems(bundle):
    return "\n".join(verify_bundle(bundle).problems)


def records(bundle):
    return min(bundle.glob("runs/*/*/*/phases/trial*/*/profile_export.jsonl"))


def test_it_verifies_and_says_what_it_did_not_recompute(bundle):
    found = verify_bundle(bundle)
    assert found.problems == []
    assert [found.recomputed[name] for name in ("points", "requests", "fault_trials")] == [2, 33, 1]
    assert "evidence" in found.skipped


@pytest.mark.parametrize(
    "name", ["provenance.json", "provenance.sha256", "tables/points.csv", None]
)
def test_a_changed_byte_fails_and_names_its_file(bundle, name):
    path = bundle / name if name else records(bundle)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert path.relative_to(bundle).as_posix() in problems(bundle)


def test_missing_extra_and_linked_files_are_each_named(bundle):
    (bundle / "tables/runs.csv").unlink()
    (bundle / "notes.txt").write_text("mine")
    (bundle / "link").symlink_to("settings.json")
    assert verify_bundle(bundle).problems == [
        "link: not a plain file",
        "notes.txt: not listed in provenance.json",
        "tables/runs.csv: missing",
    ]


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("points", raised("tokens_per_s"), "tokens_per_s of"),
        ("points", lambda rows: rows[0].update(ttft_p99_ms=None), "ttft_p99_ms of"),
        ("points", lambda rows: rows[0].update(energy_j=5.0), "energy_j of"),
        ("points", lambda rows: rows[0].update(device_kind="gpu"), "labels"),
        ("tenant_points", raised("goodput_tokens_per_s"), "goodput_tokens_per_s of"),
        ("requests", raised("ttft_ms"), "ttft_ms of"),
        ("requests", list.pop, "it lacks"),
        ("fault_neighbours", raised("longest_stall_ms"), "longest_stall_ms of"),
        ("fault_trials", lambda rows: rows[0].update(verdict="fatal"), "verdict of"),
        ("runs", lambda rows: rows[0].update(status="running"), "it has not ended"),
        ("runs", lambda rows: rows[0].update(model="a-larger-one"), "model of"),
        ("runs", lambda rows: rows[0].update(device="H100"), "device of"),
        ("evidence", lambda rows: rows[0].update(attempt=9), "belongs to no run"),
    ],
)
def test_an_edited_row_fails_though_its_hash_fits(bundle, table, change, cause):
    edit_table(bundle, table, change)
    assert f"tables/{table}.parquet" in (found := problems(bundle))
    assert cause in found


def test_an_edited_csv_settings_or_records_fail_though_their_hashes_match(bundle):
    for name in ("tables/points.csv", "settings.json"):
        before = (bundle / name).read_text()
        (bundle / name).write_text(before.replace("cpu_shared", "cpu_quota"))
        reseal(bundle)
        assert problems(bundle).startswith(name)
        (bundle / name).write_text(before)
    path, old_hash = records(bundle), sha256(records(bundle))
    path.write_text(path.read_text().partition("\n")[2])
    edit_table(
        bundle,
        "artifacts",
        lambda rows: [row.update(sha256=sha256(path)) for row in rows if row["sha256"] == old_hash],
    )
    assert "points.parquet: requests of" in problems(bundle)


def test_a_name_that_leads_out_of_the_folder_is_never_followed(bundle):
    edit_table(bundle, "artifacts", lambda rows: rows[0].update(name="../../../settings.json"))
    assert "not the file that tables/artifacts.parquet lists" in problems(bundle)


def test_a_later_format_or_no_bundle_is_refused(bundle):
    reseal(bundle, format=json.loads((bundle / "provenance.json").read_text())["format"] + 99)
    for folder, cause in ((bundle, "upgrade cotenant"), (bundle / "tables", "not a bundle")):
        with pytest.raises(InputError, match=cause):
            verify_bundle(folder)


def test_a_ranked_point_needs_its_records_even_after_a_failed_attempt(bundle):
    def drop_records(rows):
        rows[:] = [row for row in rows if "/phases/trial" not in row["name"]]

    edit_table(bundle, "attempts", lambda rows: [row.update(failure="x") for row in rows])
    edit_table(bundle, "artifacts", drop_records)
    files = json.loads((bundle / "provenance.json").read_text())["files"]
    for name in [name for name in files if "/phases/trial" in name]:
        (bundle / name).unlink()
        del files[name]
    (bundle / "provenance.json").write_text(
        json.dumps(json.loads((bundle / "provenance.json").read_text()) | {"files": files})
    )
    reseal(bundle)
    assert "lacks the records of" in problems(bundle)


def test_the_templates_and_the_rerun_command_are_checked(bundle):
    template = min(bundle.glob("templates/*/*.yaml"))
    template.write_text(template.read_text() + "image: another\n")
    reseal(bundle, run_again="something else")
    assert f"{template.relative_to(bundle)}: not as in any run's plan" in problems(bundle)
    assert "run_again" in problems(bundle)


def test_a_cell_stays_one_cell_and_no_formula_in_a_bundles_csv(tmp_path):
    data = TableData(["failure"], [{"failure": "a\r=cmd()"}, {"failure": "=cmd()"}])
    write_table(runs, data.columns, [data.rows], tmp_path / "runs.parquet")
    path = tmp_path / "runs.csv"
    assert path.read_bytes() == b'failure\n"a\r=cmd()"\n\'=cmd()\n'
    (check := CsvCheck()).add(data)
    for start, matches in ((b"a", True), (b"b", False)):
        path.write_bytes(b"failure\n" + start + b"\r=cmd()\n'=cmd()\n")
        assert check.matches(path) is matches


@pytest.mark.parametrize(
    ("table", "column"), [("fault_trials", "offender_service"), ("fault_neighbours", "service")]
)
def test_a_fault_cannot_be_put_down_to_another_service(bundle, table, column):
    stored, path = STORED[table], bundle / table_file(table)
    data = read_parquet(stored, path)
    rows = [row | {column: "another"} for row in data.rows]
    write_table(stored, [*data.columns, column], [rows], path)
    reseal(bundle)
    assert f"{table}.parquet: {column} of" in problems(bundle)
