"""After a crash or a reboot, `stop` ends all that is left of a daemon, and nothing else."""

import json
import sys

import psutil
import pytest

from cotenant.stack.processes import Daemon
from tests.node.harness import eventually
from tests.support.traces import survivors

ORPHAN = """
import os, time
if child := os.fork():
    raise SystemExit
pid = os.getpid()
{}
os.write(1, b"%d" % pid)
time.sleep(60)
"""


@pytest.fixture
def daemons(tmp_path):
    both = Daemon("ours", tmp_path), Daemon("bystander", tmp_path)
    yield both
    for each in both:
        each.stop()


def orphan_of(daemon, statement="pass"):
    daemon.start([sys.executable, "-I", "-S", "-c", ORPHAN.format(statement)])
    leader = json.loads((daemon.folder / f"{daemon.name}.pid").read_text())["pid"]
    orphan = psutil.Process(int(eventually(daemon.log.read_text, "it has forked", 0.01)))
    psutil.Process(leader).wait(30)
    return orphan


@pytest.mark.parametrize(
    "statement",
    ["os.setsid()", "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)"],
    ids=["in its own session, as in Postgres", "with its own log, as a task"],
)
def test_an_orphan_is_ended(daemons, statement):
    orphan = orphan_of(daemons[0], statement)
    daemons[0].stop()
    assert survivors([orphan]) == []


@pytest.mark.parametrize("record", ["", "{", "null", '{"pid": 1}'])
def test_a_daemon_whose_pid_file_is_damaged_is_ended(daemons, tmp_path, record):
    daemons[0].start(["sleep", "60"])
    process = psutil.Process(daemons[0].pid())
    (tmp_path / "ours.pid").write_text(record)
    daemons[0].stop()
    assert survivors([process]) == []


def test_a_session_that_only_has_the_number_of_ours_is_left_alone(daemons, tmp_path):
    ours, bystander = daemons
    orphan = orphan_of(bystander)
    (tmp_path / "ours.pid").write_text((tmp_path / "bystander.pid").read_text())
    ours.stop()
    assert survivors([orphan]) == [orphan]


def test_the_same_pid_and_start_time_in_another_boot_is_left_alone(daemons, tmp_path):
    ours, bystander = daemons
    bystander.start(["sleep", "60"])
    record = json.loads((tmp_path / "bystander.pid").read_text())
    (tmp_path / "ours.pid").write_text(json.dumps(record | {"boot": "the last one"}))
    assert ours.pid() is None
    ours.stop()
    assert bystander.pid() == record["pid"]
