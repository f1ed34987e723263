"""The tables and charts of queueing and sizing simulations."""

import re

from hypothesis import given
from hypothesis import strategies as st

from cotenant.planning.report.charts import bursting_parts, spread, unbeaten
from cotenant.planning.report.sizing import fleet_parts

FIGURES = ("avg_wait", "avg_cloud_cost")


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=20))
def test_the_unbeaten_points_are_those_that_no_other_beats_on_both(points):
    found = unbeaten([dict(zip(FIGURES, point, strict=True)) for point in points])
    expected = {
        a for a in points if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in points)
    }
    assert [tuple(row.values()) for row in found] == sorted(expected)


@given(st.integers(0, 300), st.integers(2, 20))
def test_a_spread_keeps_both_ends_and_nothing_twice(count, most):
    picked = spread(range(count), most)
    assert len(set(picked)) == len(picked) == min(count, most)
    assert not count or (picked[0], picked[-1]) == (0, count - 1)


def grid(sizes, factors):
    """Return cases in which a larger cluster is better in every way, and waiting costs less."""
    points = [(size, factor) for size in sizes for factor in factors]
    return [
        {"case_number": case, "cluster_size": size, "waiting_policy": "constant"}
        | {"waiting_factor": factor, "avg_wait": factor / size, "avg_cloud_cost": 1 / factor / size}
        for case, (size, factor) in enumerate(points)
    ]


SETTINGS = ("cluster_size", "waiting_policy", "waiting_factor")


def test_policies_compete_only_on_the_same_cluster():
    panels = bursting_parts(grid([8, 16], [1, 2, 3]), SETTINGS)["panels"]
    assert [(each["first"]["cluster_size"], each["unbeaten"]) for each in panels] == [
        (8, 3),
        (16, 3),
    ]


def test_cloud_first_does_not_win_by_its_uncharged_trials():
    plain, first = grid([8], [1, 2])
    plain |= {"avg_wait": 1, "avg_cloud_cost": 5}
    first |= {
        "avg_wait": 1,
        "avg_cloud_cost": 4,
        "total_cloud_cost": 40,
        "uncharged_trial_cost": 20,
    }
    parts = bursting_parts([plain, first], SETTINGS)
    assert parts["panels"][0]["rows"] == [plain]
    assert [row["avg_cloud_cost"] for row in parts["listed"]] == [5, 6]


def test_one_policy_on_several_clusters_makes_one_chart_and_no_winner():
    [panel] = bursting_parts(grid([8, 16], [1]), SETTINGS)["panels"]
    assert (panel["count"], panel["rows"]) == (2, [])
    assert {"cluster size", "8", "16"} <= set(re.findall(r">([^<]+)</text>", panel["chart"]))


def test_a_thousand_points_make_a_page_of_bounded_size():
    parts = bursting_parts(grid(range(1, 26), range(1, 41)), SETTINGS)
    assert (parts["group_count"], len(parts["panels"]), len(parts["listed"])) == (25, 12, 200)
    assert {len(each["rows"]) for each in parts["panels"]} == {12}


def test_a_fleets_chart_draws_its_interval_and_counts_gpus_where_there_is_no_price():
    fleet = {"arm": "hami", "mode": "hami", "device_kind": "gpu", "verdict": "fits", "gpus": 10}
    fleets = [
        fleet | {"case_number": 0, "gpus_low": 8, "gpus_high": 14},
        fleet | {"case_number": 1},
    ]
    [chart] = fleet_parts(fleets)["charts"]
    assert re.findall(r'aria-label="GPUs needed: (\d+)[^"]*?high: (\d+)', chart) == [("8", "14")]
    assert chart.count(">hami</text>") == 2
