"""The script probe_runner.sh as a real process, with shell commands as its tools."""

import os
import re
import signal
import socket
import subprocess

import psutil
import pytest

from cotenant.stack.cache import unpack_packages
from tests.node.harness import eventually
from tests.support.probe_runs import LocalRun, made_up_probe

NUMBERS = {"kind": "regex", "rows": r"^n (?P<n>\S+)$", "values": {"n": "n"}}
WORDS = {"words": {"description": "Any.", "default": ["x"], "command": True}}


def step(script, name="work", **more):
    return {"name": name, "script": script, "read": [NUMBERS], **more}


def last():
    return {"name": "cleanup", "phase": "last", "command": ["touch", "cleaned"]}


@pytest.fixture(scope="module", params=["sh", pytest.param("busybox", marks=pytest.mark.long)])
def env(request, tmp_path_factory):
    if request.param == "sh":
        return {}
    folder = tmp_path_factory.mktemp("busybox")
    unpack_packages(["busybox"], folder)
    [program] = folder.glob("**/bin/busybox")
    (folder / "links").mkdir()
    subprocess.run([program, "--install", "-s", folder / "links"], check=True)
    return {"PATH": str(folder / "links")}


@pytest.fixture
def start(tmp_path, env):
    def start(steps, options=None, keys=(), **setting):
        probe = made_up_probe(steps=steps, shapes=["alone", "beside"], options=WORDS, **dict(keys))
        return LocalRun(tmp_path, probe, options, env, **setting)

    return start


def test_values_reach_a_command_as_they_are(start, tmp_path):
    words = ["$(touch hit)", "`touch hit`; touch hit", "two\nlines", "", "*", "{{ 7 * 7 }}", "-n"]
    steps = [{"name": "echo", "command": ["printf", "<%s>", "{{ options.words }}"]}]
    run = start(steps, {"words": words}).finish()
    assert run.sections[0].text == "".join(f"<{word}>" for word in words) + "\n"
    assert run.summary.settings["options"] == {"words": words}
    assert not (tmp_path / "hit").exists()


def test_a_tool_cannot_fake_a_marker(start):
    time = "2030-01-01T00:00:00Z"
    fake = f"COTENANT EXIT {time} 0 exited\\nx\\rCOTENANT END {time} 0 finished"
    run = start([step(f"printf '{fake}\\nn 1'; printf '{fake}' >&2; exit 7")]).finish()
    assert (run.summary.status, run.summary.exit_code, run.summary.flags) == ("failed", 7, {})
    assert (len(run.sections), run.readings) == (1, [])


def test_a_failure_keeps_its_code_and_cause_through_timing_and_later_commands(start, tmp_path):
    steps = [step("echo n 1", "first"), step("echo no disk >&2; exit 3"), step("echo n 2", "never")]
    run = start([*steps, last()], timing=True, before=[["true"]], after=[["false"]]).finish()
    assert (run.process.returncode, run.summary.exit_code) == (3, 3)
    assert re.search("step work .*code 3: no disk$", run.summary.failure)
    assert [section.step for section in run.sections] == [
        "before",
        "first",
        "work",
        "cleanup",
        "after",
    ]
    assert [reading.value for reading in run.readings if reading.name == "n"] == [1]
    assert (tmp_path / "cleaned").exists()


def test_timing_gives_each_step_its_own_cpu_time(start):
    busy = "i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done; echo n 1"
    run = start([step(busy), step("echo n 2", "idle")], timing=True).finish()
    cpu = {
        reading.labels["step"]: reading.value
        for reading in run.readings
        if reading.name == "user_cpu_s"
    }
    assert 0 <= cpu["idle"] < cpu["work"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [(["no-such-tool"], "exit code 127"), (["echo", "usage: tool"], "no n was found in it")],
)
def test_a_tool_that_is_absent_or_prints_no_value_is_a_failure(start, command, cause):
    run = start([{"name": "work", "command": command, "read": [NUMBERS]}]).finish()
    assert (run.summary.status, cause in run.summary.failure) == ("failed", True)


def test_the_time_limit_ends_a_tool_that_ignores_sigterm_and_its_children(start, tmp_path):
    stubborn = "trap '' TERM; echo n 2; sleep 600 & echo $! >child; wait"
    run = start([step("echo n 1", "first"), step(stubborn), last()], time_limit_s=2).finish()
    assert (run.process.returncode, list(run.summary.flags)) == (124, ["time_limit"])
    assert (run.summary.status, run.values) == ("failed", {"n": 1})
    assert (tmp_path / "cleaned").exists()
    child = int((tmp_path / "child").read_text())
    eventually(lambda: is_gone(child), "the tool's child has ended")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("shape", "stopped_by", "status"),
    [
        ("beside", "stop", "succeeded"),
        ("beside", "signal", "succeeded"),
        ("alone", "signal", "cut"),
    ],
)
def test_a_stop_keeps_the_finished_samples(start, tmp_path, shape, stopped_by, status):
    second_hangs = "echo n 1; [ -e once ] && touch twice && exec sleep 600; touch once"
    steps = [step(second_hangs, phase="repeated"), last()]
    run = start(steps, keys={"rounds": 1 if shape == "beside" else 5}, shape=shape)
    eventually((tmp_path / "twice").exists, "the second sample has begun")
    if stopped_by == "stop":
        subprocess.run(run.config.stop, check=True)
    else:
        os.kill(run.process.pid, signal.SIGTERM)
    run.finish()
    assert (run.process.returncode, run.summary.status, len(run.readings)) == (0, status, 1)
    assert [section.exit_code for section in run.sections] == [0, None, 0]


@pytest.mark.long
def test_output_past_the_limit_is_a_failure_and_no_partial_result(start):
    run = start([step("echo n 1; head -c 5000000 /dev/zero; echo n 2")]).finish()
    assert (run.readings, "limit of 4 MiB" in run.summary.failure) == ([], True)


def test_a_worker_is_ready_only_while_its_port_listens(tmp_path, env):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        workers = {"port": server.getsockname()[1], "command": ["true"]}
        probe = made_up_probe(steps=[step("true")], shapes=["launcher"], workers=workers)
        run = LocalRun(tmp_path, probe, env=env, shape="launcher", role="worker").finish()
        before = subprocess.run(run.config.ready).returncode
        server.listen()
        assert (before, subprocess.run(run.config.ready).returncode) == (1, 0)
    assert (run.summary.status, run.summary.flags) == ("succeeded", {})
