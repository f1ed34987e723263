"""Checks that `status` on the real stack fails, with the cause, only when work cannot go on."""

from contextlib import closing

import pytest

from cotenant.stack.supervisor.airflow import AirflowChecks
from tests.support.outages import airflow_database, frozen, in_home
from tests.support.real_stack import eventually

DAG, RUN = "made_up", "run_1"
LONG_AGO = "now() - interval '1 hour'"


def unhealthy_row(stack, service):
    return stack.status(expect=1)[service]


def is_healthy(stack):
    return not any(row["problem"] for row in stack.status(expect=None).values())


@pytest.fixture(scope="module")
def table_copies(stack):
    """Yield health checks that read copies of Airflow's tables, and a connection to edit them.

    The copies are temporary tables, which hide the real ones from that connection alone.
    """
    with in_home(stack.home) as state:
        checks = AirflowChecks(state.database_url("airflow"), state.airflow_url)
    with closing(checks):
        assert checks.has_database()
        for table in ("dag", "dag_run", "task_instance", "job"):
            checks._connection.execute(f"CREATE TEMP TABLE {table} AS TABLE {table} WITH NO DATA")
        yield checks, checks._connection


def insert_task(state, name="load", **columns):
    """Return the SQL that inserts a task instance. The values of `columns` are SQL expressions."""
    values = {"dag_id": f"'{DAG}'", "run_id": f"'{RUN}'", "task_id": f"'{name}'"}
    values |= {"state": f"'{state}'", "scheduled_dttm": LONG_AGO, "queued_dttm": LONG_AGO} | columns
    return f"INSERT INTO task_instance ({', '.join(values)}) VALUES ({', '.join(values.values())})"


QUEUED_RUN = f"""INSERT INTO dag_run (id, dag_id, run_id, state, run_after, queued_at)
    VALUES (2, '{DAG}', 'run_2', 'queued', {LONG_AGO}, {LONG_AGO})"""
NO_SUCH_PID = str(2**22 + 1)
# Each case starts from one running DAG run and a live scheduler. It gives the SQL that changes this
# state, the cause that must be reported, and whether the supervisor restarts the scheduler.
CASES = {
    "nothing to do": (["DELETE FROM dag_run"], None, False),
    "a run waits for the lease": ([insert_task("deferred", "lease")], None, False),
    "a study's next run awaits its turn": (
        [insert_task("deferred", "run_mode"), insert_task("scheduled", "run_mode")],
        None, False),
    "a study is between two runs": (
        [insert_task("success", "run_mode", end_date="now() - interval '8 s'"),
         insert_task("scheduled", "run_mode")], None, False),
    "the workers are taken": (
        [insert_task("running", "other"), insert_task("scheduled")], None, False),
    "a task has just been queued": ([insert_task("queued", queued_dttm="now()")], None, False),
    "a live task's heartbeat is late": (
        [insert_task("running", pid="1", last_heartbeat_at=LONG_AGO)], None, False),
    "a run waits for its DAG's other run": ([QUEUED_RUN], None, False),
    "a run is due tomorrow": (
        ["DELETE FROM dag_run", QUEUED_RUN, "UPDATE dag_run SET run_after = now() + '1 day'"],
        None, False),
    "a new scheduler has yet to take over a dead one's task": (
        [insert_task("queued"), "UPDATE job SET start_date = now()"], None, False),
    "a run is passed over": (
        [f"UPDATE dag_run SET last_scheduling_decision = {LONG_AGO}"],
        "has not looked at the run run_1 of made_up for 3600 s", False),
    "a run stays queued": (["DELETE FROM dag_run", QUEUED_RUN], "at the run run_2", False),
    "its DAG is paused": (["UPDATE dag SET is_paused = true"], "made_up is paused", False),
    "its DAG is gone": (["UPDATE dag SET is_stale = true"], "no longer in a DAG file", False),
    "a task stays scheduled while a study waits for it": (
        [insert_task("deferred", "run_mode"), insert_task("scheduled")],
        "load of made_up was scheduled", False),
    "a task stays queued": ([insert_task("queued")], "no worker has started it", True),
    "a task's worker is dead": (
        [insert_task("running", pid=NO_SUCH_PID, last_heartbeat_at=LONG_AGO)],
        "the worker of the task load of made_up has died", True),
    "the heartbeat has stopped": (
        ["UPDATE job SET latest_heartbeat = now() - interval '40 s'"], "was 40 s ago", True),
}  # fmt: skip


@pytest.mark.parametrize(("changes", "cause", "is_restarted"), CASES.values(), ids=CASES)
def test_the_schedulers_health_is_judged_by_the_progress_of_its_runs(
    table_copies, changes, cause, is_restarted
):
    checks, database = table_copies
    with database.transaction(force_rollback=True):
        for statement in (
            f"INSERT INTO dag (dag_id, is_paused, is_stale) VALUES ('{DAG}', false, false)",
            f"""INSERT INTO dag_run (id, dag_id, run_id, state, run_after, last_scheduling_decision)
                VALUES (1, '{DAG}', '{RUN}', 'running', {LONG_AGO}, now())""",
            f"""INSERT INTO job (id, job_type, state, start_date, latest_heartbeat)
                VALUES (1, 'SchedulerJob', 'running', {LONG_AGO}, now())""",
            *changes,
        ):
            database.execute(statement)
        problem = checks.problem("scheduler")
    if cause is None:
        assert problem is None
    else:
        assert cause in problem.cause
        assert (problem.restart_after_s is not None) == is_restarted


def test_an_idle_stack_is_healthy_and_a_suspended_triggerer_is_not(stack):
    assert {(row["state"], row["problem"]) for row in stack.status().values()} == {
        ("running", None)
    }
    triggerer = stack.service("triggerer")
    with frozen(triggerer.parent(), triggerer):
        messages = stack.command("status", expect=1).stderr
    assert f"airflow-triggerer: its process {triggerer.pid}" in messages
    assert "stopped by a signal" in messages


@pytest.mark.long
def test_a_dead_triggerer_is_unhealthy_although_its_last_heartbeat_is_fresh(stack):
    triggerer = stack.service("triggerer")
    with frozen(triggerer.parent()):
        triggerer.kill()
        assert "its process has died" in unhealthy_row(stack, "airflow-triggerer")["problem"]
    eventually(lambda: stack.service("triggerer") != triggerer and is_healthy(stack))


@pytest.mark.long
def test_a_lock_on_the_dag_runs_is_reported_until_postgres_ends_its_session(stack):
    with closing(airflow_database(stack.home)) as database:
        database.execute("LOCK TABLE dag_run IN EXCLUSIVE MODE")
        database.pgconn.send_query(b"SELECT pg_sleep(3600)")
        cause = "active) has held a lock on Airflow's table dag_run"
        eventually(lambda: cause in stack.command("status", expect=None).stderr, 60)
        eventually(lambda: is_healthy(stack), 300)
    assert stack.trigger("janitor").ending() == "success"
