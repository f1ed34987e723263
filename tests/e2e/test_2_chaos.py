"""Our own failures, in the middle of a run on the real stack. docs/reliability.md has the table."""

import hashlib
import os
import signal
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from cotenant.stack.services import AIRFLOW_SERVICES, POSTGRES
from cotenant.stack.supervisor.service import is_frozen
from tests.support.outages import (
    ApiDetour,
    airflow_database,
    freeze_while_it_locks_a_dag_run,
    small_disk,
    stop_postgres_for_a_while,
)
from tests.support.real_stack import NIMBLE, DagRun, eventually
from tests.support.traces import kill_at_once, survivors

long = pytest.mark.long
ONE = NIMBLE | {"suite": "impatient", "concurrency": [1]}
LOAD_POD = "manifests/load.json"
SEVERAL = ONE | {"trials": 3}
BUSY_MACHINE_FLAGS = {"busy_host", "load_not_reached", "saturated_generator"}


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


def aftermath(run, finished=(), keeps_proof=True):
    """Check what must hold after any failure, and return the run's row.

    A finished point is replaced only if it was excluded, or if its pods ended before its proof.
    """
    ending = run.ending()
    [row], points = run.stored(), run.stored("points")
    assert run.stack.leftovers() == []
    assert {each["trial"] for each in finished} <= {each["trial"] for each in points}
    sound = {each["point_id"] for each in finished if keeps_proof and not each["flags"]}
    assert sound <= {each["point_id"] for each in points}
    # A point that a busy machine has spoilt is measured again, but only one may count.
    ranked = [each["trial"] for each in points if each["rankable"]]
    assert len(set(ranked)) == len(ranked)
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


@contextmanager
def study_outlasts(stack, keeps_proof=True):
    """Yield a study's run in mid-load, for the block to do harm, and check the study's end.

    It prints how long the run took to begin its next attempt, which `-s` shows.
    """
    study, run = start_study(stack, trials=2)
    finished = in_mid_run(run)
    harmed = datetime.now(UTC)
    yield run
    status, row = status_of(study), aftermath(run, finished, keeps_proof)
    # Other work on the machine may exclude a point. Nothing else may keep the study from success.
    points = run.stored("points")
    unranked = [set(each["flags"]) for each in points if not each["rankable"]]
    assert all(flags and flags <= BUSY_MACHINE_FLAGS for flags in unranked), row["failure"]
    assert sorted(each["trial"] for each in points) == list(range(1, row["planned_points"] + 1))
    assert status == ("failed" if unranked else "succeeded")
    stack.status(expect=0)
    for each in run.stored("attempts"):
        if (seconds := (each["started_at"] - harmed).total_seconds()) > 0:
            print(f"Attempt {each['attempt']} began {seconds:.0f} s after the fault")


def has_ended(*processes):
    return eventually(lambda: not survivors(processes), 120, 0.2)


def test_the_scheduler_is_killed_inside_a_transaction(stack):
    with study_outlasts(stack), airflow_database(stack.home, autocommit=True) as database:
        scheduler = stack.service("scheduler")
        session = freeze_while_it_locks_a_dag_run(scheduler, database)
        workers = scheduler.children(recursive=True)
        scheduler.kill()
        has_ended(*workers, psutil.Process(session))


@long
@pytest.mark.parametrize("service", ["api-server", "dag-processor", "triggerer"])
def test_another_service_of_airflow_is_killed(stack, service):
    with study_outlasts(stack) as run:
        process = stack.service(service)
        children = process.children(recursive=True)
        process.kill()
        has_ended(*children)
    assert run.get("/taskInstances/load/tries/1")["state"] == "success"


@long
def test_postgres_is_killed_and_leaves_a_busy_backend(stack):
    with study_outlasts(stack), closing(airflow_database(stack.home)) as database:
        # A connection that is busy does not notice that its server has died.
        database.pgconn.send_query(
            b"SELECT count(*) FROM (SELECT generate_series(1, 1e11)) endless"
        )
        postmaster = stack.service("postgres")
        backends = postmaster.children()
        postmaster.kill()
        has_ended(*backends)
        eventually(lambda: stack.status(expect=None)["postgres"]["state"] == "running")


@long
@pytest.mark.parametrize("part", ["init", "kubelet"])
def test_the_node_is_killed(stack, part):
    with study_outlasts(stack, keeps_proof=False) as run:
        [init] = stack.service("node").children()
        {"init": init, **{each.name(): each for each in init.children()}}[part].kill()
    assert run.stored()[0]["attempt"] > 1


@long
def test_the_keepers_of_airflow_and_postgres_are_killed(stack):
    with study_outlasts(stack):
        services = [stack.service(name) for name in (POSTGRES, *AIRFLOW_SERVICES)]
        kill_at_once([each.parent() for each in services])
        has_ended(*services)
        eventually(lambda: not any(row["problem"] for row in stack.status(None).values()))


@long
@pytest.mark.parametrize("which", ["busy", "idle"])
def test_workers_are_killed(stack, which):
    """One idle worker holds the lock of the executor's queue, and its death blocks the others."""
    with study_outlasts(stack) as run:
        busy = psutil.Process(run.get("/taskInstances/load")["pid"]).parent()
        idle = [each for each in stack.service("scheduler").children() if each != busy]
        kill_at_once([busy] if which == "busy" else idle)


@long
@pytest.mark.parametrize("service", ["scheduler", "postgres", "task"])
def test_a_process_is_stopped_by_a_signal(stack, service):
    with study_outlasts(stack) as run:
        if service == "task":
            process = psutil.Process(run.get("/taskInstances/load")["pid"])
        else:
            process = stack.service(service)
        process.suspend()
        eventually(lambda: not is_frozen(process), 120)


@long
def test_a_session_idles_in_a_transaction_that_has_locked_the_dag_runs(stack):
    with study_outlasts(stack), closing(airflow_database(stack.home)) as database:
        database.execute("SELECT FROM dag_run FOR UPDATE")
        session = database.info.backend_pid
        cause = f"session {session} (airflow, idle in transaction) has held a lock"
        eventually(lambda: cause in stack.command("status", expect=None).stderr, 60)
        has_ended(psutil.Process(session))


@long
def test_postgres_stops_for_20_s(stack):
    with study_outlasts(stack):
        stop_postgres_for_a_while(stack.home)


@long
def test_down_and_up_in_mid_study(stack):
    with study_outlasts(stack, keeps_proof=False):
        [study] = stack.rows("SELECT study_id FROM results.studies WHERE status = 'running'")
        named = f"The study {study['study_id'].hex[:8]} (compare_modes "
        told = stack.command("down").stderr
        assert (told.count(named), told.count("has not finished")) == (1, 1)
        assert "It resumes at the next `cotenant up`" in told
        told = stack.command("up").stderr
        assert (told.count(named), told.count("resumes now")) == (1, 1)
        stack.log_in()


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
    second.await_task("lease", "deferred")
    assert f"held by bench_cpu_exclusive {first.run_id}" in second.log("lease")
    assert {row["state"] for row in stack.status(expect=0).values()} == {"running"}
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
    assert (row["status"], stack.leftovers()) == ("stopped", [])
    assert row["stored_points"] >= len(finished)
    the_next_run_succeeds(stack)
