"""Checks that an invalid run stops before the load, says why, and restores the node."""

import pytest

from tests.support.gpu_stack import TINY
from tests.support.real_stack import eventually


def production_pod(stack, name):
    """Create another user's GPU pod, and return a function that reads its current state."""
    container = {
        "name": "c",
        "image": stack.node.image,
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
    }
    stack.core.create_namespaced_pod(
        "default",
        {
            "metadata": {"name": name},
            "spec": {"containers": [container], "terminationGracePeriodSeconds": 0},
        },
    )
    return lambda: stack.cluster.pod("default", name)


def failure_of(run):
    assert run.ending() == "failed"
    [row] = run.stored()
    assert (row["verified"], row["stored_points"]) == (False, 0)
    return row["failure"]


def test_a_node_with_another_users_gpu_pod_is_refused_and_left_untouched(stack):
    pod = production_pod(stack, "serving")
    try:
        eventually(lambda: pod()["status"]["phase"] == "Running")
        assert "default/serving" in failure_of(stack.trigger("bench_mig", **TINY))
        assert (pod()["status"]["phase"], stack.gpu.history) == ("Running", [])
    finally:
        stack.cluster.delete_pod("default", "serving")
        eventually(lambda: not pod())


@pytest.mark.long
def test_an_unenforced_memory_cap_stops_the_run_and_new_pods_wait_meanwhile(stack):
    stack.gpu.faults = {"cap_not_enforced"}
    # The site comes from an Airflow connection, not from a file.
    extra = {"kube_config_path": str(stack.kubeconfig), "site": stack.site}
    stack.add_connection("cotenant_site_connected", "kubernetes", extra)
    run = stack.trigger("bench_hami", **TINY | {"site": "connected"})
    run.await_task("prepare_node", "success")
    pod = production_pod(stack, "newcomer")
    try:
        [unscheduled] = eventually(lambda: pod()["status"].get("conditions"))
        assert "untolerated taint" in unscheduled["message"]
    finally:
        stack.cluster.delete_pod("default", "newcomer")
    assert "memory_cap violated" in failure_of(run)
    assert run.tasks()["load"] == "upstream_failed"
    [raw] = {
        row["raw"]
        for row in run.stored("evidence")
        if row["verdict"] != "holds" and row["stage"] == "before" and row["tenant"] == "tenant-1"
    }
    assert "allocated_mib" in raw


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "fault", "cause"),
    [
        ("mps_plugin", "mps_server_fails", "MPS"),
        ("time_slicing", "spread", "same_gpu violated"),
        ("mps", "outside_mps", "mps_client violated"),
        ("volcano", "no_hami_library", "hami_library violated"),
        ("native_pair", "foreign_process", "in use by stray-trainer"),
        ("mig", "foreign_process", "2048 MiB of GPU-"),
        ("mig", "mig_stuck", "mig.config.state is pending"),
    ],
)
def test_a_mode_that_is_not_in_force_gets_no_load(stack, mode, fault, cause):
    stack.gpu.faults = {fault}
    run = stack.trigger(f"bench_{mode}", **TINY)
    if fault == "mig_stuck":
        run.await_task("prepare_node", "failed")
        stack.gpu.faults = set()
    assert cause in failure_of(run)
    assert run.tasks()["load"] == "upstream_failed"


@pytest.mark.long
@pytest.mark.parametrize(
    ("execution", "demand_pct", "cause"),
    [
        ("graph", 95, "not enforced: 95%; HAMi lets CUDA graphs past its limiter"),
        ("eager", 40, "does not show that it wanted more than its limit"),
    ],
)
def test_a_core_limit_that_is_not_shown_to_hold_gets_no_load(
    stack, monkeypatch, execution, demand_pct, cause
):
    monkeypatch.setattr(stack.gpu.driver, "engine_demand_pct", demand_pct)
    conf = TINY | {"core_limit": True, "execution": execution, "tenants": 1, "share": 0.5}
    run = stack.trigger("bench_hami", **conf)
    assert cause in failure_of(run)
    assert run.tasks()["load"] == "upstream_failed"
