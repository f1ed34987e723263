"""Injects real faults in real pods on the embedded node, next to the real model server."""

import os
import signal

import pytest

from tests.support.real_stack import NIMBLE, PLANTED_ENV, SHORT, eventually

CPU_FAULTS = ["oom", "illegal_address", "kill_busy", "compute_hog", "memory_hog"]


@pytest.fixture(scope="module", autouse=True)
def _brief_suite(stack):
    stack.copy_template("suites/quick", "brief", fault_baseline_s=1, fault_watch_s=2)


def start(stack, mode, **conf):
    return stack.trigger(f"bench_{mode}", **NIMBLE | {"suite": "brief", "fault_trials": 1} | conf)


@pytest.mark.parametrize(
    ("mode", "faults"),
    [
        ("cpu_partition", ["oom", "compute_hog"]),
        pytest.param("cpu_shared", CPU_FAULTS, marks=pytest.mark.long),
    ],
)
def test_each_fault_fires_after_the_load_and_each_neighbour_is_measured(stack, mode, faults):
    run = start(stack, mode, faults=[*faults, "trap"])
    [server, *_] = eventually(lambda: stack.processes("llama-server"))
    assert PLANTED_ENV.items() <= server.environ().items()
    assert run.ending() == "success", run.stored()
    matrix = {
        (row["fault"], row["victim"]): (row["trials"], row["survived_trials"])
        for row in run.stored("faults")
    }
    assert matrix == {
        (fault, victim): (0, 0) if fault == "trap" else (1, 1)
        for fault in (*faults, "trap")
        for victim in ("server", "loop")
    }
    [point] = run.stored("points")
    trials = [row for row in run.stored("fault_trials") if row["fired"]]
    assert point["rankable"]
    assert all(point["window_end"] < row["injected_at"] for row in trials)
    neighbours = run.stored("fault_neighbours")
    assert len(neighbours) == len(trials) == 2 * len(faults)
    for row in neighbours:
        assert (row["neighbour"], row["failed_requests"], row["wrong_outputs"]) == (
            "tenant-1",
            0,
            0,
        )
        assert min(row["requests"], row["slowdown"], row["longest_stall_ms"]) > 0
    artifacts = {row["name"] for row in run.stored("artifacts")}
    assert {
        f"faults/oom-server-1/{name}.json" for name in ("watcher", "tenant-2", "evidence")
    } < artifacts
    assert stack.leftovers() == []


@pytest.mark.long
@pytest.mark.parametrize("victim", ["server", "loop"])
def test_a_neighbour_that_dies_is_a_result_and_the_next_trial_has_a_fresh_one(stack, victim):
    stack.copy_template("suites/quick", "slow", fault_baseline_s=1, fault_watch_s=10)
    conf = {"suite": "slow", "faults": ["compute_hog"], "victims": [victim], "fault_trials": 2}
    run = start(stack, "cpu_shared", **conf)
    run.await_task("faults", "running")
    # The hog's threads show that the fault has fired.
    eventually(lambda: any(each.num_threads() > 1 for each in stack.processes("offender_process")))
    [neighbour] = stack.processes("llama-server" if victim == "server" else '"role": "loop"')
    neighbour.kill()
    assert run.ending() == "success", run.stored()
    trials = {row["trial_id"]: row["trial"] for row in run.stored("fault_trials")}
    found = {trials[row["trial_id"]]: row for row in run.stored("fault_neighbours")}
    assert (found[1]["effect"], found[1]["exit_code"], found[2]["survived"]) == ("died", 137, True)
    assert found[1]["recovery_s"] > 0
    [cell] = run.stored("faults")
    assert (cell["verdict"], cell["survived_trials"], cell["trials"]) == ("fatal", 1, 2)


@pytest.mark.long
def test_a_fault_stage_that_is_killed_resumes_with_only_the_missing_trials(stack):
    conf = {"faults": ["kill_busy"], "victims": ["loop"], "fault_trials": 3}
    run = start(stack, "cpu_partition", **conf)
    eventually(lambda: run.stored("fault_trials"), 300, 0.2)
    os.kill(run.get("/taskInstances/faults")["pid"], signal.SIGKILL)
    assert run.ending() == "success", run.stored()
    assert sorted(row["attempt"] for row in run.stored("fault_trials")) == [1, 2, 2]
    assert [(row["attempt"], row["rankable"]) for row in run.stored("points")] == [(1, True)]


@pytest.mark.long
def test_a_hog_slows_a_shared_neighbour_more_than_a_partitioned_one(stack):
    modes = ["cpu_shared", "cpu_partition"]
    conf = {"suite": "isolation", "faults": ["compute_hog"], "victims": ["server"]}
    study = stack.trigger("compare_modes", modes=modes, **SHORT, **conf)
    assert study.ending() == "success"
    rows = stack.rows(
        """SELECT t.mode, slowdown FROM results.fault_neighbours JOIN results.fault_trials t
        USING (trial_id) JOIN results.studies s USING (study_id) WHERE s.dag_run_id = %s""",
        study.run_id,
    )
    shared, partitioned = (
        [row["slowdown"] for row in rows if row["mode"] == mode] for mode in modes
    )
    assert len(shared) == len(partitioned) == 3
    assert min(shared) > max(partitioned)
