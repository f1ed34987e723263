"""Real faults of a real process, and the watcher against servers that misbehave."""

import json

import pytest

from cotenant.benchmark.faults.steps import victim_request
from cotenant.benchmark.faults.verdicts import SLOWED_FROM, prove
from tests.node.harness import eventually
from tests.support.fault_agents import Agents, begin, commit, harms
from tests.support.mixes import mix_plan
from tests.support.stub_server import stub_job, stub_server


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


def watch_service(agents, own_templates, model, server):
    own = mix_plan(own_templates, {"model": model}).for_tenant_at(0)
    watcher = agents.start("watcher")
    return watcher, begin(watcher, it=victim_request(own, f"http://127.0.0.1:{server.server_port}"))


def embeddings(*vector):
    return {"data": [{"embedding": vector}]}


def ranking(*scores):
    return {"results": [{"index": at, "relevance_score": score} for at, score in scores]}


@pytest.mark.parametrize(
    ("model", "usual", "later", "is_wrong", "has_failed"),
    [
        ("embed", embeddings(0.6, 0.8), embeddings(0.8, 0.6), True, False),
        ("embed", embeddings(0.6, 0.8), embeddings(0.602, 0.799), False, False),
        ("embed", embeddings(0.6, 0.8), embeddings(None, None), False, True),
        ("embed", embeddings(0.6, 0.8), {"data": []}, False, True),
        ("rank", ranking((0, 0.5), (1, 0.5)), ranking((1, 0.501), (0, 0.5)), False, False),
        ("rank", ranking((0, 0.5), (1, 0.5)), ranking((1, 0.9), (0, 0.5)), True, False),
        ("hear", {"text": ""}, {"text": "!!!"}, True, False),
    ],
)
def test_a_changed_result_is_wrong_unless_it_is_only_rounded_otherwise(
    agents, own_templates, model, usual, later, is_wrong, has_failed
):
    with stub_server(reply_s=0.01) as server:
        server.whole_reply = json.dumps(usual)
        watcher, injected_ns = watch_service(agents, own_templates, model, server)
        server.whole_reply, sent = json.dumps(later), len(server.bodies)
        eventually(lambda: len(server.bodies) > sent + 1, "one has changed")
        harm = harms(watcher, injected_ns)["it"]
    assert (harm.wrong_outputs > 0, harm.failed_requests > 0) == (is_wrong, has_failed)


def test_a_batch_job_at_half_speed_is_slowed_and_its_output_is_not_judged(agents, own_templates):
    with stub_job(steps_per_s=200) as job:
        watcher, injected_ns = watch_service(agents, own_templates, "tiny-training", job)
        job.halves_at = job.steps_done()
        eventually(lambda: job.steps_done() > job.halves_at + 400, "it has gone on for a while")
        harm = harms(watcher, injected_ns)["it"]
    assert (harm.effect, harm.wrong_outputs) == ("slowed", None)
    assert harm.slowdown >= SLOWED_FROM
