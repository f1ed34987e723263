"""Fuzzes `verify` with damaged bundles whose hashes were updated to match.

A case fails if `verify` raises anything but one of cotenant's own errors.
"""

import tarfile
from pathlib import Path

import pytest

from cotenant.exchange.verify.bundle import verify_bundle
from tests.support.bundles import edit_table, reseal, sha256
from tests.support.damage import damaged

EXTREME_VALUES = {
    int: [None, 0, -1, 2**31, 2**63 - 1],
    float: [None, 0.0, -1.0, 1e308, 1e-320, float("nan"), float("inf")],
    str: [None, "", "../../x", "/x", "\0", "x" * 5000],
    bool: [None, True, False],
    list: [None, []],
    dict: [None, {}, [], {"a": None}, 1],
}


@pytest.fixture
def verified(tmp_path):
    """Return a function that applies a change to the bundle, verifies it, and undoes the change."""
    with tarfile.open(Path(__file__).parents[2] / "functional/exchange/format_1.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    files = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*")) if path.is_file()}

    def after(change):
        try:
            change(tmp_path, files)
            return verify_bundle(tmp_path)
        finally:
            for path, content in files.items():
                if path.read_bytes() != content:
                    path.write_bytes(content)

    assert after(lambda *_: None).problems == []
    return after


def test_a_damaged_file_does_not_crash_verify(fuzz, verified):
    def attempt(random):
        def change(folder, files):
            path = random.choice([each for each in files if each.suffix not in (".csv", ".sha256")])
            path.write_bytes(damaged(files[path], random))
            if path.name == "provenance.json":
                (folder / "provenance.sha256").write_text(f"{sha256(path)}  provenance.json\n")
            elif folder / "runs" in path.parents:
                edit_table(folder, "artifacts", lambda rows: update_hashes(folder, rows))
            else:
                reseal(folder)

        verified(change)

    fuzz(5, attempt)


def update_hashes(folder, artifacts):
    for row in artifacts:
        row["sha256"] = sha256(folder / row["uri"])


def test_an_extreme_value_in_a_table_does_not_crash_verify(fuzz, verified):
    def attempt(random):
        def change_a_cell(rows):
            if rows:
                row = random.choice(rows)
                name = random.choice([name for name in row if row[name] is not None])
                kinds = (
                    extreme for kind, extreme in EXTREME_VALUES.items() if type(row[name]) is kind
                )
                is_json = isinstance(row[name], dict) and row[name] and random.random() < 0.7
                if is_json:
                    extreme = [each for values in EXTREME_VALUES.values() for each in values]
                    row[name] = row[name] | {random.choice(list(row[name])): random.choice(extreme)}
                else:
                    row[name] = random.choice(next(kinds, [None]))

        def change(folder, files):
            tables = [path.stem for path in files if path.suffix == ".parquet"]
            edit_table(folder, random.choice(tables), change_a_cell)

        verified(change)

    fuzz(5, attempt)
