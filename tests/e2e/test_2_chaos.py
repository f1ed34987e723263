"""Our own failures, in the middle of a run on the real stack. docs/reliability.md has the table."""

import hashlib
import os
import signal
import time
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.outages import ApiDetour, small_disk, stop_postgres_for_a_while
from tests.support.real_stack import NIMBLE, DagRun, eventually

long = pytest.mark.long
ONE = NIMBLE | {"suite": "impatient", "concurrency": [1]}
LOAD_POD = "manifests/load.json"
SEVERAL = ONE | {"trials": 3}


@pytest.fixture(scope="module", autouse=True)
def _impatient_suite(stack):
    stack.copy_template("suites/quick", "impatient", request_timeout_s=10)


def in_mid_run(run):
    """Returns the points that are finished by now, of which there is one at least."""
    run.await_task("load", "running")
    return eventually(lambda: run.stored("points"), 120)


def start_study(stack, **conf):
    study = stack.trigger("compare_modes", **{"modes": ["cpu_exclusive"]} | SEVERAL | conf)
    [first, *_] = eventually(lambda: runs_of(study), 120)
    return study, first


def runs_of(study):
    query = """SELECT r.dag_id, r.dag_run_id FROM results.runs r JOIN results.studies s
        USING (study_id) WHERE s.dag_run_id = %s ORDER BY r.started_at"""
    return [DagRun(study.stack, *row.values()) for row in study.stack.rows(query, study.run_id)]


def status_of(study):
    ending = study.ending()
    [row] = study.stack.rows("SELECT * FROM results.studies WHERE dag_run_id = %s", study.run_id)
    assert (ending == "success") == (row["status"] == "succeeded")
    return row["status"]


def aftermath(run, finished=()):
    """Checks what must hold after any failure, and returns the run's row."""
    ending = run.ending()
    [row], points = run.stored(), run.stored("points")
    assert run.stack.leftovers() == []
    assert {each["point_id"] for each in finished} <= {each["point_id"] for each in points}
    assert len({each["trial"] for each in points}) == len(points)
    requests = [(each["point_id"], each["attempt"]) for each in run.stored("requests")]
    for each in points:
        own = requests.count((each["point_id"], each["attempt"]))
        assert own == each["requests"] + each["failed_requests"]
    for file in run.stored("artifacts"):
        assert hashlib.sha256(Path(file["uri"]).read_bytes()).hexdigest() == file["sha256"]
    is_whole = sum(each["rankable"] for each in points) == row["planned_points"]
    assert (row["status"], ending) == (
        ("succeeded", "success") if is_whole else ("failed", "failed")
    )
    assert bool(row["failure"]) != is_whole
    return row


def the_next_run_succeeds(stack):
    assert aftermath(stack.trigger("bench_cpu_exclusive", **ONE))["status"] == "succeeded"


def clearing_it_measures_only_what_is_missing(run):
    sound = [each for each in run.stored("points") if each["rankable"]]
    assert sound
    run.clear("load")
    assert aftermath(run, sound)["status"] == "succeeded"
    attempts = sorted(each["attempt"] for each in run.stored("points"))
    assert attempts == [1] * len(sound) + [2] * (len(attempts) - len(sound))
    recorded = {each["attempt"]: bool(each["failure"]) for each in run.stored("attempts")}
    assert recorded == {1: True, 2: False}
    manifests = {each["sha256"] for each in run.stored("artifacts") if each["name"] == LOAD_POD}
    assert len(manifests) == 2


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (signal.SIGKILL, "points were measured"),
        pytest.param(signal.SIGTERM, "told to stop", marks=long),
    ],
    ids=["killed", "terminated"],
)
def test_the_task_process_is_ended(stack, number, cause):
    run = stack.trigger("bench_cpu_exclusive", **SEVERAL)
    finished = in_mid_run(run)
    os.kill(run.get("/taskInstances/load")["pid"], number)
    assert cause in aftermath(run, finished)["failure"]
    clearing_it_measures_only_what_is_missing(run)


@long
@pytest.mark.parametrize("service", ["scheduler", "triggerer"])
def test_a_service_of_airflow_is_killed(stack, service):
    study, run = start_study(stack)
    finished = in_mid_run(run)
    stack.service(service).kill()
    row = aftermath(run, finished)
    assert (row["status"], row["attempt"], status_of(study)) == ("succeeded", 1, "succeeded")
    the_next_run_succeeds(stack)


@long
def test_a_load_that_airflow_gives_up_with_its_scheduler_is_resumed(stack):
    study, run = start_study(stack, trials=14, retries=1)
    finished = in_mid_run(run)
    scheduler = stack.service("scheduler")
    keeper = scheduler.parent()
    keeper.suspend()
    scheduler.kill()
    # Until its last heartbeat is so old that its successor takes its tasks for orphans.
    time.sleep(32)
    keeper.resume()
    assert status_of(study) == "succeeded"
    assert aftermath(run, finished)["attempt"] == 2


@long
def test_postgres_stops_for_20_s(stack):
    study, run = start_study(stack)
    finished = in_mid_run(run)
    stop_postgres_for_a_while(stack.home)
    row = aftermath(run, finished)
    assert (row["status"], row["attempt"], status_of(study)) == ("succeeded", 1, "succeeded")
    the_next_run_succeeds(stack)


@long
def test_the_kubernetes_api_is_unreachable_for_20_s(stack):
    with ApiDetour(stack.home / "node/runs.kubeconfig") as api:
        run = stack.trigger("bench_cpu_exclusive", **ONE, trials=2)
        finished = in_mid_run(run)
        api.close_for_a_while()
        assert aftermath(run, finished)["status"] == "succeeded"
    assert "Cannot reach the Kubernetes API" in run.log("load")
    the_next_run_succeeds(stack)


@long
def test_a_server_pod_is_deleted(stack):
    run = stack.trigger("bench_cpu_partition", **SEVERAL | {"concurrency": [2], "duration_s": 10})
    finished = in_mid_run(run)
    stack.delete_pod("tenant-2")
    assert "tenant-2 failed: it was deleted" in aftermath(run, finished)["failure"]
    cut = max(run.stored("points"), key=lambda each: each["trial"])
    own = {e["tenant"]: e for e in run.stored("tenant_points") if e["point_id"] == cut["point_id"]}
    assert "errors" in cut["flags"]
    assert own["tenant-2"]["failed_requests"] > own["tenant-1"]["failed_requests"] == 0
    assert own["tenant-1"]["requests"] > 0
    the_next_run_succeeds(stack)


@long
def test_the_collector_pod_is_deleted(stack):
    run = stack.trigger("bench_cpu_exclusive", **SEVERAL)
    finished = in_mid_run(run)
    stack.delete_pod("collector")
    row = aftermath(run, finished)
    assert "collector failed: it was deleted" in row["failure"]
    assert row["stored_points"] > len(finished)
    the_next_run_succeeds(stack)


@long
def test_the_run_is_marked_as_failed(stack):
    run = stack.trigger("bench_cpu_exclusive", **ONE, trials=10)
    finished = in_mid_run(run)
    stack.http.patch(run.path, json={"state": "failed"}).raise_for_status()
    assert aftermath(run, finished)["status"] == "failed"
    assert all(each["rankable"] for each in run.stored("points") if each["trial"] == 1)
    the_next_run_succeeds(stack)


@long
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_the_artifact_store_fills_up(stack):
    with small_disk(stack.home / "artifacts") as fill:
        run = stack.trigger("bench_cpu_exclusive", **ONE, trials=4)
        finished = in_mid_run(run)
        fill()
        run.ending()
    row = aftermath(run, finished)
    assert "No space left on device" in row["failure"]
    assert row["stored_points"] > len(finished)
    clearing_it_measures_only_what_is_missing(run)


@long
def test_two_runs_want_one_node(stack):
    first = stack.trigger("bench_cpu_exclusive", **ONE)
    first.await_task("lease", "success")
    second = stack.trigger("bench_cpu_exclusive", **ONE)
    second.await_task("lease", "up_for_reschedule")
    assert f"held by bench_cpu_exclusive {first.run_id}" in second.log("lease")
    assert stack.trigger("janitor").ending() == "success"
    assert second.ending() == "success"
    earlier, later = aftermath(first), aftermath(second)
    assert (earlier["status"], later["status"]) == ("succeeded", "succeeded")
    assert earlier["ended_at"] < later["started_at"]


@long
def test_a_study_resumes_a_failed_run_and_a_hopeless_mode_stops_no_other(stack):
    stack.copy_template("workloads/smollm2-135m", "absent", model="/no/such.gguf", tokenizer="/no")
    hopeless = {"mode": "cpu_exclusive", "name": "hopeless", "model": "absent"}
    study = stack.trigger(
        "compare_modes", modes=["cpu_exclusive"], arms=[hopeless], retries=1, **SEVERAL
    )
    [run] = eventually(lambda: [r for r in runs_of(study) if "hopeless" not in r.run_id])
    finished = in_mid_run(run)
    os.kill(run.get("/taskInstances/load")["pid"], signal.SIGKILL)
    assert status_of(study) == "failed"
    rows = [aftermath(each, finished * (each.run_id == run.run_id)) for each in runs_of(study)]
    assert {row["arm"]: (row["status"], row["attempt"]) for row in rows} == {
        "cpu_exclusive": ("succeeded", 2),
        "hopeless": ("failed", 2),
    }
    attempts = sorted(
        (each["started_at"], each["ended_at"])
        for r in runs_of(study)
        for each in r.stored("attempts")
    )
    assert all(end < start for (_, end), (start, _) in pairwise(attempts))


@long
def test_the_janitor_ends_a_run_whose_tasks_were_all_marked_as_successful(stack):
    run = stack.trigger("bench_cpu_exclusive", **ONE, trials=10)
    finished = in_mid_run(run)
    run.abandon()
    assert (run.get()["state"], run.stored()[0]["status"]) == ("success", "running")
    stack.command("run", "janitor", "--wait")
    [row] = run.stored()
    assert (row["status"], stack.leftovers()) == ("failed", [])
    assert row["stored_points"] >= len(finished)
    the_next_run_succeeds(stack)
