"""The metrics of `plan burst` against those of Starburst's own simulator."""

import csv
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[5] / "shared" / "data" / "burst"
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="the reference cases are not in ../shared/data/burst"
)


def reference_rows(check):
    lines = (FOLDER / "reference.csv").read_text().splitlines() if FOLDER.is_dir() else []
    return [row for row in csv.DictReader(lines) if row["check"] == check]


def simulate(cotenant, row, joined=True):
    names = list(row)
    settings = {name: row[name] for name in names[3 : names.index("cloud_jobs")]}
    if joined:
        settings["waiting_policy"] += f"-{settings.pop('waiting_factor')}"
    words = [word for name in settings for word in (f"--{name.replace('_', '-')}", settings[name])]
    jobs = FOLDER / row["jobs_file"]
    code, out, err = cotenant("plan", "burst", "--jobs", jobs, *words, "--format", "json")
    assert code == 0, err
    [result] = json.loads(out)
    return result


@pytest.mark.parametrize("row", reference_rows("exact"), ids="{0[jobs_file]}-{0[case]}".format)
def test_every_exact_row_is_matched(cotenant, row):
    result = simulate(cotenant, row)
    for name in row.keys() - {"case", "check", "jobs_per_s"}:
        if isinstance(result[name], str):
            assert result[name] == row[name]
        else:
            assert result[name] == pytest.approx(float(row[name]), abs=1e-5), name
    assert result["jobs_per_s"] > 0


def test_the_saving_is_against_the_reference_that_never_waits(cotenant):
    rows = {row["case"]: row for row in reference_rows("exact") if "steady" in row["jobs_file"]}
    assert len(rows) == 14
    without = float(rows["no_wait"]["total_cloud_cost"])
    for case in ("no_wait", "never_burst", "starburst", "star_wait", "constant_short_jobs_out"):
        found = simulate(cotenant, rows[case], joined=False)
        billed = float(rows[case]["total_cloud_cost"]) + found["uncharged_trial_cost"]
        assert found["saving_pct"] == pytest.approx(100 * (1 - billed / without), abs=1e-5)
