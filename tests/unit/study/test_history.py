"""How a change in a series of like runs is told from noise."""

import numpy as np
import pytest

from cotenant.study.verdict.history import REFERENCE_RUNS, judge_series, series_of
from tests.support.made_up_studies import run

USUAL = [100, 101, 99]


def judge(*occasions, figure="tokens_per_s", driver=lambda _: "1"):
    entries = [
        {"occasion": number, "load": 2, "figure": figure, "value": value}
        | {"versions": {"gpu_driver": driver(number)}}
        for number, values in enumerate(occasions)
        for value in values
    ]
    return list({row["occasion"]: row for row in judge_series(entries)}.values())


def verdicts(*occasions, **options):
    return [row["verdict"] for row in judge(*occasions, **options)]


def test_a_drop_after_an_upgrade_is_flagged_with_what_changed():
    first, second = judge(USUAL, [85, 86, 84], driver=lambda number: str(580 + number))
    assert (first["verdict"], second["verdict"]) == ("too_little_history", "regressed")
    assert (second["change_pct"], second["usual_value"]) == (pytest.approx(-15, abs=0.1), 100)
    assert second["setup_changes"] == ["gpu_driver: 580 to 581"]


def test_a_drop_within_the_noise_is_steady():
    assert verdicts([100, 125, 80], [85])[-1] == "steady"


def test_a_significant_change_within_the_margin_is_steady():
    assert verdicts([100, 100.01, 99.99], [98, 98.01])[-1] == "steady"


def test_a_rise_in_latency_is_a_regression():
    assert verdicts(USUAL, [150, 151], figure="ttft_p50_ms")[-1] == "regressed"
    assert verdicts(USUAL, [50, 51], figure="ttft_p50_ms")[-1] == "improved"


def test_a_regression_does_not_become_usual_by_being_measured_again():
    found = verdicts(USUAL, *([70, 71],) * (REFERENCE_RUNS // 2 + 2))
    assert found[1:8] == ["regressed"] * 7
    assert found[-1] == "steady"


def test_noise_alone_rarely_raises_an_alarm():
    generator = np.random.default_rng(1)
    series = (100 * np.exp(0.15 * generator.normal(size=(3, 3))) for _ in range(1000))
    assert sum(verdicts(*each)[-1] == "regressed" for each in series) <= 10


def test_a_series_ignores_seeds_and_default_params_but_not_the_workload():
    def series(**settings):
        return series_of(run("a", settings=settings))

    assert series() == series(seed=7, slo_ttft_ms=5, execution="graph", trials=9)
    assert len({series(), series(execution="eager"), series(tenants=3), series(site="b")}) == 4
