"""Tests fault injection and the janitor on the real node. The stand-in GPUs spread the faults."""

import pytest

from tests.support.gpu_stack import TINY
from tests.support.real_stack import eventually

pytestmark = pytest.mark.long
BRIEF = TINY | {"site": "consenting", "suite": "brief", "fault_trials": 1}


@pytest.fixture(scope="module", autouse=True)
def _templates(gpu_stack):
    gpu_stack.copy_site("consenting", may_inject="all")
    gpu_stack.copy_template("suites/quick", "brief", fault_baseline_s=1, fault_watch_s=2)


def outcomes(run):
    """Return each neighbour's row, merged with its trial's, by (fault, victim kind, neighbour)."""
    trials = {row["trial_id"]: row for row in run.stored("fault_trials")}
    return {
        (trial["fault"], trial["victim"], row["neighbour"]): trial | row
        for row in run.stored("fault_neighbours")
        for trial in [trials[row["trial_id"]]]
    }


def test_under_mps_a_neighbour_dies_and_each_trial_has_a_fresh_server(stack):
    faults = ["illegal_address", "terminate_busy", "memory_hog"]
    run = stack.trigger("bench_mps", **BRIEF, faults=faults)
    assert run.ending() == "success", run.stored()
    found = outcomes(run)
    assert len(found) == 3 * 2 * 2
    died = {key: row for key, row in found.items() if not row["survived"]}
    assert set(died) == {("illegal_address", kind, "tenant-1") for kind in ("server", "loop")}
    assert {(row["exit_code"], row["error_code"]) for row in died.values()} == {
        (137, None),
        (None, 700),
    }
    for row in died.values():
        assert (row["verdict"], row["xids"]) == ("fatal", [31])
        assert min(row["failed_requests"], row["recovery_s"]) > 0
    canaries = [row for row in found.values() if row["role"] == "canary"]
    assert {(row["device"], len(row["xids"])) for row in canaries} == {("gpu1", 0)}
    daemons = [row for row in run.stored("artifacts") if row["name"].startswith("manifests/mps")]
    assert len(daemons) == 5


@pytest.mark.parametrize("mode", ["hami", "mig", "dra", "mps_v3"])
def test_an_offender_takes_a_tenants_place_in_each_kind_of_stack(stack, mode):
    run = stack.trigger(f"bench_{mode}", **BRIEF, faults=["device_assert", "oom"], victims=["loop"])
    assert run.ending() == "success", run.stored()
    assert [row["survived_trials"] for row in run.stored("faults")] == [1, 1]


def test_tenants_on_another_gpu_are_canaries_and_show_a_fault_of_the_node(stack):
    stack.gpu.faults = {"faults_reach_the_node"}
    conf = BRIEF | {"gpus": 2, "faults": ["trap"], "victims": ["loop"]}
    run = stack.trigger("bench_native_pair", **conf)
    assert run.ending() == "success", run.stored()
    roles = {row["neighbour"]: row["role"] for row in run.stored("fault_neighbours")}
    assert roles == {"tenant-1": "canary", "tenant-2": "canary", "tenant-3": "victim"}
    [cell] = run.stored("faults")
    assert (cell["verdict"], cell["conclusive_trials"]) == ("node_fault", 0)


@pytest.mark.parametrize(
    ("stand_in_fault", "cause"),
    [
        ("faults_do_nothing", "the fault did not fire"),
        ("foreign_process", "not injected: tenant-1: no_foreign_process violated"),
        ("outside_mps", "tenant-2: mps_client violated"),
    ],
)
def test_an_unverified_trial_is_inconclusive_and_fails_its_run(stack, stand_in_fault, cause):
    run = stack.trigger("bench_mps", **BRIEF, faults=["trap"], victims=["server"])
    eventually(lambda: any(row["stage"] == "after" for row in run.stored("evidence")), 300, 0.1)
    stack.gpu.faults = {stand_in_fault}
    assert run.ending() == "failed"
    [cell] = run.stored("faults")
    assert (cell["verdict"], cell["trials"], cell["survived_trials"]) == ("inconclusive", 1, 0)
    assert cause in cell["reason"]
    assert [point["rankable"] for point in run.stored("points")] == [True]


@pytest.mark.parametrize("mode", ["mps", "mig"])
def test_the_janitor_restores_the_node_of_a_crashed_run(stack, mode):
    before = stack.node_state()
    run = stack.trigger(f"bench_{mode}", **TINY, trials=20)
    run.await_task("load", "running")
    run.abandon()
    assert stack.node_state() != before
    assert len(stack.gpu.mps_daemons) == (mode == "mps")
    stack.command("run", "janitor", "--wait")
    assert (stack.node_state(), stack.gpu.mps_daemons) == (before, [])
    assert [row["status"] for row in run.stored()] == ["stopped"]
