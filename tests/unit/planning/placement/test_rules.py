"""The kernel against the rules in plain Python, and what must hold under any policy."""

import numpy as np
import pytest

from cotenant.planning.placement import engine, fragmentation
from cotenant.planning.placement.fragmentation import CAUSES
from cotenant.planning.placement.model import ClusterState, draw_arrivals, typical_pods
from cotenant.planning.placement.options import POLICIES
from cotenant.planning.placement.scenario import Policy, Scenario
from tests.support.placement_inputs import PROFILED, SLICED, drawn_cluster, nodes_of, pods_of
from tests.support.placement_oracle import Oracle, fragmentation_by_cause

BEHAVIOURS = [None, SLICED, PROFILED]
PUBLISHED = POLICIES[:6]


def assert_agrees_with_oracle(scenario, policy, seed):
    most_tenants = scenario.behaviour.most_tenants if scenario.behaviour else 1000
    oracle = Oracle(scenario.nodes, scenario.granted, most_tenants)
    node_of, gpu_indexes, fragmentation_milli = oracle.run(policy, scenario.random_draws(seed))
    run = scenario.run(Policy(policy), seed)
    assert run.node_of.tolist() == node_of
    assert run.gpu_indexes.tolist() == gpu_indexes
    assert run.fragmentation_milli[-1].sum() == pytest.approx(fragmentation_milli)


def end_state(scenario, run):
    state, pods, gpu_indexes = (
        ClusterState.empty(scenario.nodes),
        scenario.granted,
        iter(run.gpu_indexes),
    )
    for row, node in zip(run.rows, run.node_of, strict=True):
        if node >= 0:
            spec = pods.gpu_specs[row]
            assert not spec or scenario.nodes.models[node] in spec.split("|")
            gpus = list({next(gpu_indexes) for _ in range(pods.gpus[row])})
            assert len(gpus) == pods.gpus[row]
            state.free_cpu_milli[node] -= pods.cpu_milli[row]
            state.free_memory_mib[node] -= pods.memory_mib[row]
            state.free_gpu_milli[node, gpus] -= pods.gpu_milli[row]
            state.tenants[node, gpus] += 1
    return state


@pytest.mark.parametrize("policy", PUBLISHED)
def test_every_pod_goes_where_the_plain_rules_put_it(policy):
    for seed in range(9):
        scenario = Scenario(*drawn_cluster(seed), BEHAVIOURS[seed % 3])
        assert_agrees_with_oracle(scenario, policy, seed)


@pytest.mark.parametrize("policy", ["random", "packing", "bestfit"])
def test_the_tie_order_holds_across_blocks_of_nodes(policy):
    assert_agrees_with_oracle(Scenario(*drawn_cluster(1, node_count=140)), policy, 1)


@pytest.mark.parametrize("policy", POLICIES)
def test_small_caches_change_no_result(policy, monkeypatch):
    scenario = Scenario(*drawn_cluster(2, node_count=200))
    roomy = scenario.run(Policy(policy), 5)
    monkeypatch.setattr(engine, "MAX_SCORES", 1000)
    monkeypatch.setattr(fragmentation, "MAX_CELLS", 100)
    assert all(map(np.array_equal, scenario.run(Policy(policy), 5), roomy))


@pytest.mark.parametrize("policy", POLICIES)
def test_nothing_is_overcommitted_and_the_final_fragmentation_matches_the_end_state(policy):
    for seed in range(18):
        behaviour = BEHAVIOURS[seed % 3]
        scenario = Scenario(*drawn_cluster(100 + seed), behaviour)
        run = scenario.run(Policy(policy), seed)
        state, most_tenants = end_state(scenario, run), behaviour and behaviour.most_tenants
        assert min(column.min() for column in state) >= 0
        assert state.tenants.max() <= (most_tenants or 1000)
        by_cause = fragmentation_by_cause(scenario.nodes, state, scenario.typical, most_tenants)
        assert by_cause.sum(axis=0) == pytest.approx(run.fragmentation_milli[-1])


@pytest.mark.parametrize("policy", POLICIES)
def test_a_seed_fixes_the_result(policy):
    first, again, other = (
        Scenario(*drawn_cluster(3)).run(Policy(policy), seed) for seed in (7, 7, 8)
    )
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first.node_of, other.node_of)


@pytest.mark.parametrize(
    ("pod", "lost"),
    [
        ((1000, 0, 0, 0, ""), {"no_gpu_wanted": 1500}),
        ((9000, 0, 1, 100, "B"), {"gpu_type": 1500}),
        ((9000, 0, 1, 100, "A|B"), {"cpu_short": 1500}),
        ((1000, 0, 2, 1000, ""), {"too_few_gpus": 1500}),
        ((1000, 0, 1, 400, ""), {"slivers": 500}),
        ((1000, 0, 2, 300, ""), {"slivers": 200}),
        ((8000, 999, 1, 200, ""), {}),
    ],
)
def test_each_loss_has_its_cause(pod, lost):
    nodes = nodes_of((8000, 10, 3, "A"))
    state = ClusterState.empty(nodes)
    state.free_gpu_milli[0] = 300, 1000, 200
    [found] = fragmentation_by_cause(nodes, state, typical_pods(pods_of(pod)))
    assert {cause: milli for cause, milli in zip(CAUSES, found, strict=True) if milli} == lost


def test_a_short_list_is_kept_whole_and_grown_and_a_long_one_thinned():
    pods = pods_of(*[(1, 1, 1, 500, "")] * 30, *[(1, 1, 0, 0, "")] * 10)
    grown = draw_arrivals(pods, 100_000, np.random.default_rng(0))
    assert sorted(grown[:40]) == list(range(40))
    assert pods.demand_milli[grown].sum() == 130_000
    thinned = draw_arrivals(pods, 10_000, np.random.default_rng(0))
    assert len(set(thinned)) == len(thinned)
    assert pods.demand_milli[thinned].sum() == 13_000
