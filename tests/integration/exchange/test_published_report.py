"""A newcomer's first report, and the published study's own findings in it."""

import json


def test_with_nothing_measured_one_command_reports_the_published_study(cotenant, tmp_path):
    out = tmp_path / "a100.html"
    _, printed, _ = cotenant(
        "report", "--out", out, "--set", "isolation=required", "--format", "json"
    )
    standings = {(row["arm"], row["standing"], row["origin"]) for row in json.loads(printed)}
    assert {each for each in standings if each[0].startswith("mps")} == {
        ("mps_v3_shared", "ruled_out", "imported"),
        ("mps_v3_static", "ruled_out", "imported"),
        ("mps_v2", "untested", "imported"),
    }
    page = out.read_text()
    for phrase in ("were imported", "HAMi Authors", "100.1%", "133.9%", "119.4%", "cache hits"):
        assert phrase in page


def test_a_report_overwrites_no_other_kind_of_file(cotenant, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "would be overwritten" in cotenant("report", "--out", notes)[2]
    assert notes.read_text() == "mine"
