"""The terminal's table of a study's arms at each load."""

import json

from cotenant.reporting.formats import Format
from cotenant.study.report.terminal import level_rows, print_comparison
from tests.support.made_up_studies import judged, point, run

ERRORS = {"flag_reasons": {"errors": "some"}}


def test_rates_are_averaged_and_latencies_pooled_over_trials_and_rounds():
    first, second = point(20, ttft_ms=[[1, 2, 3, 4]]), point(40, ttft_ms=[[1000]])
    _, b = level_rows(judged(run("a", point(10)), run("b", first), run("b", second, number=2)))
    figures = [b[key] for key in ("points", "tokens_per_s", "of_baseline_pct", "ttft_p50_ms")]
    assert figures == [2, 30, 300, 3]


def test_flagged_and_unproven_points_are_shown_but_never_ranked():
    found = judged(
        run("a", point(10)),
        run("b", point(20), point(90, **ERRORS)),
        run("c", point(99, verified=False)),
    )
    keys = ("mode", "tokens_per_s", "of_baseline_pct", "unranked")
    assert [tuple(map(row.get, keys)) for row in level_rows(found)] == [
        ("a", 10, 100, []),
        ("b", 20, 200, []),
        ("b", 90, None, ["errors"]),
        ("c", 99, None, ["mode_not_proven"]),
    ]


def test_nothing_is_compared_with_an_unproven_baseline_or_another_load():
    found = judged(run("a", point(10, verified=False), point(10, 4)), run("b", point(20)))
    assert [row["of_baseline_pct"] for row in level_rows(found) if row["mode"] == "b"] == [None]


def test_the_printed_table_has_its_labels_and_marks_each_excluded_metric(capsys):
    mixed = {"models": ["m", "n", "n"]}
    cached = point(20, other_cpu_cores=0.2, cache_hit_pct=9)
    found = judged(run("a", point(10), settings=mixed), run("b", cached, settings=mixed))
    print_comparison(found, Format.TABLE)
    text = " ".join(capsys.readouterr().out.split())
    for phrase in (
        "GPU results, measured: m and n on e",
        "equal load per device",
        "2 a 2 10.0 100 100 100 10.0 100",
        "2 b 2 20.0* - 100* 100* 10.0 100",
        "* Excluded",
    ):
        assert phrase in text
    print_comparison(found, Format.JSON)
    a, b = json.loads(capsys.readouterr().out)
    assert (a["origin"], a["device_kind"], a["excluded"]) == ("measured", "gpu", [])
    assert b["excluded"] == ["tokens_per_s", "ttft_p50_ms", "ttft_p99_ms"]
    assert "cache_hits" in b["caveat_codes"]


def test_each_gpu_is_compared_with_the_same_gpu_of_the_baseline_or_else_with_all():
    base = run("a", point(10, device="gpu0"), point(30, device="gpu3"))
    other = run("b", point(5, device="gpu0"), point(5, device="gpu1"))
    rows = [(row["device"], row["of_baseline_pct"]) for row in level_rows(judged(base, other))]
    assert rows[2:] == [("gpu0", 50), ("gpu1", 25)]
