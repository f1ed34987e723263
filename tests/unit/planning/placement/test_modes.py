"""Curves, and what a mode's measured behaviour does to them."""

import pytest

from cotenant.planning.behaviour import Behaviour
from cotenant.planning.placement.fragmentation import CAUSES
from cotenant.planning.placement.scenario import Policy, Scenario, curve_of, figures_of
from cotenant.planning.placement.summary import summarise
from cotenant.planning.sweep import Outcome
from tests.support.placement_inputs import PROFILED, SLICED, drawn_cluster, nodes_of, pods_of

ROOMY = nodes_of(*[(128_000, 1000, 8, "A")] * 25)


def curve(nodes, pods, behaviour=None, policy="packing"):
    scenario = Scenario(nodes, pods, behaviour)
    return curve_of(scenario, scenario.run(Policy(policy), 0))


@pytest.mark.parametrize(
    ("behaviour", "pod", "expected"),
    [
        (None, (1, 200), {"allocation": 100, "taken": 100, "work": 100, "slowdown": 1}),
        # Three pods fit on a GPU. Each runs at a quarter of its speed, more than the fifth it asked
        # for.
        (
            SLICED,
            (1, 200),
            {"allocation": 60, "sharing_loss": 9, "fragmentation_tenant_limit": 31, "work": 60},
        ),
        (SLICED, (1, 450), {"allocation": 90, "taken": 96, "work": 80, "slowdown": 2.5}),
        (SLICED, (2, 450), {"allocation": 90, "taken": 96, "work": 80, "slowdown": 2.5}),
        (SLICED, (1, 500), {"allocation": 50, "fragmentation_slivers": 47, "slowdown": 1}),
        (PROFILED, (1, 240), {"allocation": 96, "taken": 100, "work": 80, "slowdown": 5}),
        (PROFILED, (1, 300), {"allocation": 60, "sharing_loss": 40, "work": 60, "slowdown": 2}),
        (PROFILED, (1, 1000), {"allocation": 100, "sharing_loss": 0, "work": 100, "slowdown": 1}),
        (Behaviour(mode="exclusive"), (1, 250), {"allocation": 25, "sharing_loss": 75}),
    ],
)
def test_metrics_of_a_cluster_filled_with_identical_pods(behaviour, pod, expected):
    figures = figures_of(curve(ROOMY, pods_of((1000, 1, *pod, "")), behaviour))
    assert {name: figures[f"{name}_at_130"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("behaviour", [None, SLICED, PROFILED])
def test_the_parts_of_a_curve_add_up(behaviour):
    rows = curve(*drawn_cluster(4, node_count=60), behaviour, "fgd")
    assert [row["arrived_pct"] for row in rows] == list(range(131))
    for row in rows:
        causes = sum(row[f"fragmentation_{cause}_pct"] for cause in CAUSES)
        assert causes == pytest.approx(row["fragmentation_pct"])
        assert row["allocation_pct"] + row["sharing_loss_pct"] == pytest.approx(row["taken_pct"])
        assert row["work_pct"] <= row["allocation_pct"] + 1e-9
        assert row["taken_pct"] + row["fragmentation_pct"] <= 100 + 1e-9


def test_percents_that_one_pod_jumps_over_repeat_the_previous_state():
    rows = curve(nodes_of((8000, 8, 4, "A")), pods_of((1000, 1, 1, 1000, "")))
    allocations = [rows[pct]["allocation_pct"] for pct in (0, 23, 24, 40, 100, 130)]
    assert allocations == [0, 0, 25, 25, 100, 100]
    assert rows[0]["slowdown"] is None


def test_repeats_are_averaged_and_unknown_values_stay_unknown():
    def outcome(policy, seed, value):
        settings = {"pods": "p", "mode": "ideal", "policy": policy, "seed": seed}
        return Outcome(settings, {"x": value, "y": None}, [{"arrived_pct": 7, "x_pct": value}])

    thrice, once = summarise(
        [outcome("a", 5, 1.0), outcome("b", 4, 9.0), outcome("a", 4, 3.0), outcome("a", 6, 5.0)]
    )
    assert (thrice.settings["repeats"], thrice.settings["seed"]) == (3, 4)
    assert (thrice.means, thrice.deviations) == ({"x": 3, "y": None}, {"x": 2, "y": None})
    assert thrice.curve == [{"arrived_pct": 7, "x_pct": 3}]
    assert once.deviations["x"] is None
