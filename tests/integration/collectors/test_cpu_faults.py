"""Real faults of a real process, and the watcher against servers that misbehave."""

import pytest

from cotenant.benchmark.faults.verdicts import prove
from tests.node.harness import eventually
from tests.support.fault_agents import Agents, begin, commit, harms
from tests.support.stub_server import stub_server


@pytest.fixture
def agents(tmp_path):
    with Agents(tmp_path, "cpu") as agents:
        yield agents


@pytest.mark.parametrize(
    ("fault", "observed"),
    [
        ("illegal_address", "signal 11"),
        ("kill_busy", "signal 9 (Killed) with work in flight"),
        ("compute_hog", "busy for"),
        ("memory_hog", "over 96 MiB"),
    ],
)
def test_each_fault_leaves_its_proof(agents, fault, observed):
    proof = prove(fault, commit(agents.offender(fault), fault), 128)
    assert proof.fired
    assert observed in proof.observed


def test_with_no_container_limit_the_offender_is_still_capped(agents):
    facts = commit(agents.offender("oom"), "oom")
    assert prove("oom", facts, 128).fired
    assert facts.held_mib < 256


def test_a_repeated_call_injects_once(agents):
    offender = agents.offender("compute_hog")
    assert offender.call("inject")["injected_ns"] == offender.call("inject")["injected_ns"]


def watch(agents, **servers):
    watcher = agents.start("watcher")
    request = {"model": "m", "tokens": 4, "limit_s": 30}
    urls = {name: f"http://127.0.0.1:{each.server_port}" for name, each in servers.items()}
    return watcher, begin(watcher, **{name: request | {"url": url} for name, url in urls.items()})


def test_a_server_that_hangs_is_reported_as_dead(agents):
    with stub_server(reply_s=0.02) as healthy, stub_server(reply_s=0.02) as stuck:
        watcher, injected_ns = watch(agents, healthy=healthy, stuck=stuck)
        stuck.hangs, sent = True, len(stuck.bodies)
        eventually(lambda: stuck.hung, "a request hangs")
        found = harms(watcher, injected_ns, limit_s=2)
        watcher.process.kill()
    assert (found["healthy"].survived, found["healthy"].wrong_outputs) == (True, 0)
    assert (found["stuck"].effect, found["stuck"].error) == ("died", "no answer in time")
    assert len(stuck.bodies) <= sent + 1


def test_failed_requests_and_changed_text_are_told_apart(agents):
    bad = set()
    with stub_server(lambda count: count in bad, reply_s=0.02) as server:
        watcher, injected_ns = watch(agents, server=server)
        bad |= {len(server.bodies) + 2, len(server.bodies) + 3}
        eventually(lambda: len(server.bodies) > max(bad), "two have failed")
        server.word, sent = "garbage ", len(server.bodies)
        eventually(lambda: len(server.bodies) > sent + 1, "one was wrong")
        server.word = "word "
        harm = harms(watcher, injected_ns)["server"]
    assert (harm.effect, harm.failed_requests, harm.error_code) == ("disturbed", 2, 500)
    assert harm.wrong_outputs >= 1
    assert {body["temperature"] for body in server.bodies} == {0}


def test_a_server_that_has_gone_is_reported_as_dead_with_its_failures(agents):
    with stub_server(reply_s=0.02) as server:
        watcher, injected_ns = watch(agents, server=server)
    harm = harms(watcher, injected_ns)["server"]
    assert (harm.survived, harm.slowdown, harm.longest_stall_ms) == (False, None, None)
    assert harm.failed_requests >= 1


def test_a_server_that_refuses_for_a_while_after_the_watch_has_survived(agents):
    bad = set()
    with stub_server(lambda count: count in bad, reply_s=0.02) as server:
        watcher, injected_ns = watch(agents, server=server)
        bad |= set(range(len(server.bodies) + 2, len(server.bodies) + 27))
        eventually(lambda: len(server.bodies) >= min(bad), "it refuses")
        harm = harms(watcher, injected_ns, may_recover=["server"])["server"]
    assert (harm.effect, harm.failed_requests) == ("disturbed", 25)
    assert harm.recovery_s > 2.5
