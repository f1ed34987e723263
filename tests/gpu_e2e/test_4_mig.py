"""Runs MIG tenants on a node with two GPUs, whose device plugin spreads instances over both."""

import pytest

from tests.support.gpu_stack import TINY

pytestmark = pytest.mark.long


def test_the_plugin_is_not_asked_for_instances_that_it_may_spread(stack):
    run = stack.trigger("bench_mig", **TINY, attach="plugin")
    assert run.ending() == "failed"
    assert "use attach=uuid" in run.stored()[0]["failure"]
    assert stack.gpu.history == []


@pytest.mark.parametrize(("attach", "share"), [("plugin", 0.5), ("uuid", 0.25)])
def test_each_of_two_gpus_gets_its_own_pair_of_tenants(stack, attach, share):
    conf = TINY | {"duration_s": 15, "gpus": 2, "share": share, "attach": attach}
    run = stack.trigger("bench_mig", **conf)
    assert run.ending() == "success", run.stored()
    device_of = {row["point_id"]: row["device"] for row in run.stored("points")}
    devices = sorted(device_of[row["point_id"]] for row in run.stored("tenant_points"))
    assert devices == ["gpu0", "gpu0", "gpu1", "gpu1"]


def test_the_pods_of_a_fault_trial_take_their_tenants_instances(stack):
    conf = TINY | {"faults": ["trap"], "fault_trials": 1, "victims": ["server", "loop"]}
    stack.copy_site("allows-traps", may_inject=["trap"])
    run = stack.trigger("bench_mig", **conf | {"site": "allows-traps"})
    assert run.ending() == "success", run.stored()
    assert [row["survived_trials"] for row in run.stored("faults")] == [1, 1]
    places = {(row["role"], row["device"]) for row in run.stored("fault_neighbours")}
    assert places == {("victim", "gpu0"), ("canary", "gpu1")}
