"""`verify` on bundles that were damaged, and whose hashes were then made to fit again."""

import tarfile
from pathlib import Path

import pytest

from cotenant.exchange.verify.bundle import verify_bundle
from tests.support.bundles import edit_table, reseal, sha256
from tests.support.damage import damaged

ODD = {
    int: [None, 0, -1, 2**31, 2**63 - 1],
    float: [None, 0.0, -1.0, 1e308, 1e-320, float("nan"), float("inf")],
    str: [None, "", "../../x", "/x", "\0", "x" * 5000],
    bool: [None, True, False],
    list: [None, []],
    dict: [None, {}, [], {"a": None}, 1],
}


@pytest.fixture
def verified(tmp_path):
    """Applies a change to the bundle, verifies it, and undoes the change."""
    with tarfile.open(Path(__file__).parents[2] / "unit/exchange/format_1.tar.xz") as packed:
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


def test_a_damaged_file(fuzz, verified):
    def attempt(random):
        def change(folder, files):
            path = random.choice([each for each in files if each.suffix not in (".csv", ".sha256")])
            path.write_bytes(damaged(files[path], random))
            if path.name == "provenance.json":
                (folder / "provenance.sha256").write_text(f"{sha256(path)}  provenance.json\n")
            elif folder / "runs" in path.parents:
                edit_table(folder, "artifacts", lambda rows: relist(folder, rows))
            else:
                reseal(folder)

        verified(change)

    fuzz(5, attempt)


def relist(folder, artifacts):
    for row in artifacts:
        row["sha256"] = sha256(folder / row["uri"])


def test_an_odd_value_in_a_table(fuzz, verified):
    def attempt(random):
        def change_a_cell(rows):
            if rows:
                row = random.choice(rows)
                name = random.choice([name for name in row if row[name] is not None])
                kinds = (odd for kind, odd in ODD.items() if type(row[name]) is kind)
                is_json = isinstance(row[name], dict) and row[name] and random.random() < 0.7
                if is_json:
                    odd = [each for values in ODD.values() for each in values]
                    row[name] = row[name] | {random.choice(list(row[name])): random.choice(odd)}
                else:
                    row[name] = random.choice(next(kinds, [None]))

        def change(folder, files):
            tables = [path.stem for path in files if path.suffix == ".parquet"]
            edit_table(folder, random.choice(tables), change_a_cell)

        verified(change)

    fuzz(5, attempt)
