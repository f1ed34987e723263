"""The supervisor, as a real process, over small programs that die, hang and leave forks behind."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from cotenant.common.errors import CotenantError
from cotenant.stack.processes import Daemon, Restarts
from cotenant.stack.supervisor.main import pause_after, recover_dead_supervisors
from cotenant.stack.supervisor.service import Service, is_busy, is_frozen
from tests.node.harness import eventually
from tests.support.traces import survivors

# A supervisor with short limits. Its service has a problem for as long as the file `stuck` exists.
FAST_SUPERVISOR = """
import sys
from cotenant.stack.supervisor import main
from cotenant.stack.supervisor.service import Service, Problem

def problem(self):
    stuck = self.daemon.folder / "stuck"
    return Problem("it is stuck", eval(stuck.read_text() or "None")) if stuck.exists() else None

main._CHECK_EVERY_S = main._FROZEN_LIMIT_S = main._TICK_S = 0.02
Service.problem = problem
main.main(*sys.argv[1:])
"""
FORKS = """
import os, time
if os.fork() == 0:
    {}
    os.write(1, b"fork %d\\n" % os.getpid())
time.sleep(600)
"""


@pytest.fixture
def daemon(tmp_path):
    yield (daemon := Daemon("service", tmp_path))
    daemon.stop(grace_s=0)


def supervise_fast(daemon, *command):
    daemon.start([sys.executable, "-c", FAST_SUPERVISOR, daemon.name, daemon.folder, *command])
    return service_of(daemon)


def service_of(daemon, deaths=0):
    def find():
        restarts = daemon.restarts()
        return restarts.deaths >= deaths and restarts.service_pid

    return psutil.Process(eventually(find, "the service runs", 0.02))


def first_fork(daemon):
    eventually(lambda: "fork" in daemon.log.read_text(), "it has forked", 0.02)
    return psutil.Process(int(daemon.log.read_text().split()[1]))


@pytest.mark.parametrize(
    "statement", ["pass", "os.setsid()", "os.setpgid(0, 0); os.closerange(2, 100)"]
)
def test_a_killed_service_is_started_again_once_its_forks_have_ended(daemon, statement):
    service = supervise_fast(daemon, sys.executable, "-I", "-S", "-c", FORKS.format(statement))
    fork = first_fork(daemon)
    service.kill()
    assert service_of(daemon, deaths=1) != service
    assert survivors([fork]) == []
    assert daemon.restarts().last_cause == "was killed by signal 9"


def test_a_service_that_ends_by_itself_just_after_its_start_is_started_again(daemon, tmp_path):
    script = '[ -e "$0" ] && exec sleep 600; touch "$0"; exit 1'
    daemon.supervise(["sh", "-c", script, tmp_path / "second"])
    service_of(daemon, deaths=1)
    assert daemon.restarts().last_cause == "ended with status 1"


@pytest.mark.parametrize("command", [["sh", "-c", "echo no such port; exit 2"], ["no such port"]])
def test_starting_a_service_that_cannot_run_raises_with_its_log(daemon, command):
    daemon.supervise(command)
    with pytest.raises(CotenantError, match=r"(?s)stopped while starting.*no such port"):
        daemon.wait_until(lambda: False, timeout_s=600)
    assert (daemon.pid(), daemon.has_died()) == (None, False)


def test_the_pause_doubles_up_to_a_limit_and_a_long_life_resets_it():
    assert [pause_after(n) for n in (1, 2, 3, 7, 10**6)] == [0.5, 1, 2, 30, 30]
    twice = Restarts().after_death("", False).after_death("", False)
    assert (twice.in_a_row, twice.after_death("", True).in_a_row) == (2, 1)


def test_a_stuck_service_is_restarted_only_if_that_can_help(daemon):
    service = supervise_fast(daemon, "sleep", "600")
    (daemon.folder / "stuck").write_text("None")
    service.suspend()  # Continuing it takes the supervisor several checks.
    eventually(lambda: "is continued" in daemon.log.read_text(), "it is continued", 0.02)
    eventually(lambda: not is_frozen(service), "it runs", 0.02)
    assert service_of(daemon) == service

    (daemon.folder / "stuck").write_text("0.1")
    assert service_of(daemon, deaths=1) != service
    assert daemon.restarts().last_cause == "was ended, because it is stuck"


def test_a_service_whose_child_computes_in_a_thread_is_not_taken_for_stuck(daemon):
    spin = "import threading; threading.Thread(target=exec, args=['while 1: 0']).start()"
    service = supervise_fast(daemon, sys.executable, "-I", "-S", "-c", FORKS.format(spin))
    fork = first_fork(daemon)
    eventually(lambda: not is_busy(service), "its main process sleeps", 0.02)
    assert Service.processes(service) == [service, fork]
    eventually(lambda: is_busy(fork), "its fork is seen to compute", 0.02)


def test_the_keeper_passes_its_signal_on_even_to_a_stopped_service(daemon):
    script = "trap 'echo got INT; exit' INT; echo ready; while :; do sleep 0.02; done"
    daemon.supervise(["sh", "-c", script])
    eventually(lambda: "ready" in daemon.log.read_text(), "it is ready", 0.02)
    service_of(daemon).suspend()
    daemon.stop(first_signal=signal.SIGINT, grace_s=60)
    assert daemon.log.read_text().split("\n")[1:] == ["got INT", ""]


@pytest.mark.parametrize("event", ["killed", "stopped", "rebooted"])
def test_only_a_keeper_that_was_killed_in_this_boot_is_started_by_another(tmp_path, event):
    (tmp_path / "stack.json").write_text("{}")
    caller, other = (
        Daemon("postgres", tmp_path / "logs"),
        Daemon("gpu-processes", tmp_path / "node"),
    )
    try:
        caller.start(["sleep", "600"])
        other.supervise(["sleep", "600"])
        old = service_of(other)
        os.kill(other.pid(), signal.SIGKILL)
        eventually(other.has_died, "the supervisor has died", 0.02)
        if event == "stopped":
            other.stop()
        elif event == "rebooted":
            record = other.folder / "gpu-processes.pid"
            record.write_text(json.dumps(json.loads(record.read_text()) | {"boot": "the last"}))

        recover_dead_supervisors(caller)

        assert bool(other.pid()) == (event == "killed")
        if event == "killed":
            assert (survivors([old]), service_of(other).cmdline()) == ([], ["sleep", "600"])
            assert psutil.Process(other.pid()) not in psutil.Process().children()
    finally:
        for each in (caller, other):
            each.stop(grace_s=0)


def test_airflows_forks_end_with_their_parent_even_without_a_keeper():
    prepare = "from cotenant.stack.airflow import main; main.end_forks_with_their_parent()"
    command = [sys.executable, "-c", prepare + FORKS.format("os.setsid()")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        fork = psutil.Process(int(parent.stdout.readline().split()[1]))
        parent.kill()
    eventually(lambda: not survivors([fork]), "the fork has ended", 0.02)
