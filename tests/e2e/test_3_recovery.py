"""Checks `down` and `up` after every process was killed in mid-run, as by a reboot."""

import json
import subprocess

import psutil
import psycopg
import pytest

from tests.support.real_stack import NIMBLE, eventually
from tests.support.traces import kill_at_once, processes_using, survivors, traces

pytestmark = pytest.mark.long


def traces_of(stack):
    return traces(stack.home, stack.home / "node")


def start_run_and_await_point(stack):
    run = stack.trigger("bench_cpu_exclusive", **NIMBLE, trials=20)
    run.await_task("load", "running")
    return run, eventually(lambda: run.stored("points"))


def states(stack, expect=0):
    return {row["state"] for row in stack.status(expect).values()}


def point_ids(rows):
    return {row["point_id"] for row in rows}


def test_up_recovers_the_data_after_a_crash_even_if_its_pids_were_reused(stack):
    run, finished = start_run_and_await_point(stack)
    everything = processes_using(stack.home)
    kill_at_once(everything)
    eventually(lambda: not survivors(everything))

    with subprocess.Popen(["sleep", "3600"], start_new_session=True) as bystander:
        try:
            for file in stack.home.glob("*/*.pid"):
                file.write_text(json.dumps(json.loads(file.read_text()) | {"pid": bystander.pid}))
            lock = stack.home / "postgres/data/postmaster.pid"
            lock.write_text(f"{bystander.pid}\n" + lock.read_text().partition("\n")[2])
            assert states(stack, expect=1) == {"stopped"}
            stack.up()
            assert bystander.poll() is None
        finally:
            bystander.kill()

    assert states(stack) == {"running"}
    assert point_ids(finished) <= point_ids(run.stored("points"))
    eventually(lambda: run.stored()[0]["attempt"] >= 2)
    stack.command("stop")
    run.ending()
    assert stack.leftovers() == []
    # On a busy machine its one point may be flagged, which fails the run.
    following = stack.trigger("bench_cpu_exclusive", **NIMBLE)
    following.ending()
    assert len(following.stored("points")) == 1


def test_down_leaves_nothing_behind_after_the_daemons_parent_processes_were_killed(stack):
    run, finished = start_run_and_await_point(stack)
    analyst = psycopg.connect(stack.command("status", "--analyst-url").stdout.strip())
    # A connection that is busy does not notice that its server has died.
    analyst.pgconn.send_query(b"SELECT count(*) FROM (SELECT generate_series(1, 1e11)) endless")
    everything = processes_using(stack.home)
    assert {"processes"} <= traces_of(stack).keys()
    pids = [json.loads(file.read_text())["pid"] for file in stack.home.glob("*/*.pid")]
    kill_at_once([stack.service("scheduler"), *map(psutil.Process, pids)])

    stack.command("down")
    analyst.close()

    assert survivors(everything) == []
    assert traces_of(stack) == {}
    stack.up()
    assert point_ids(finished) <= point_ids(run.stored("points"))
    stack.command("stop")
    run.ending()
