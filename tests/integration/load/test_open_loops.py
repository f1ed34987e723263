"""Open loops with the real AIPerf, against servers whose capacity is known."""

import json
import socket

import pytest

from cotenant.benchmark.deploy.readiness import why_no_answer
from cotenant.benchmark.load.batch import LoadBatch
from cotenant.benchmark.load.levels import await_no_backlog
from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.benchmark.metrics.validity import GENERATOR_FLAGS
from cotenant.benchmark.plan.rate_search import next_level, usable_rates
from cotenant.benchmark.plan.schedules import due_times_s
from cotenant.config.levels import Level
from cotenant.kube.agents import PodConnection
from tests.support.builders import plan
from tests.support.load_agent import load_agent, urls_of
from tests.support.stub_server import stub_server

SHOWN = ("slo_met", "slo_attainment_pct", "generator_busy_pct", "send_lag_p99_ms")


def started(batch, servers, levels):
    batch.start(urls_of(*servers), levels)
    batch.warm_up()
    return batch


def run(batch, run_plan, level):
    assert batch.can_run(level)
    files = dict(batch.run_level(level))
    assert all(f"/{level.phase}/" in name for name in files)
    loads = [
        parse_phase(files, each.name, run_plan.params.output_tokens) for each in run_plan.tenants
    ]
    return loads, point_values(loads, level, run_plan)


def prompts_of(server):
    return [body["messages"][0]["content"] for body in server.bodies]


def test_an_overload_is_sent_in_full_and_leaves_no_backlog(tmp_path, own_templates):
    own_templates(
        "suites/impatient.yaml",
        "{description: x, concurrency: [2], trials: 1, duration_s: 3, request_timeout_s: 2}",
    )
    run_plan = plan(suite="impatient", rates=[16, 2], load_split=[3, 1], slo_ttft_ms=1500)
    with (
        load_agent(tmp_path, run_plan) as agent,
        stub_server(reply_s=0.01, queue_s=0.25) as busy,
        stub_server(reply_s=0.01) as quiet,
    ):
        batch = started(LoadBatch(agent, run_plan, 1), [busy, quiet], run_plan.levels)
        loads, (over, tenants) = run(batch, run_plan, run_plan.levels[0])

        def probe(_):
            dial = lambda: socket.create_connection(busy.server_address)  # noqa: E731
            return why_no_answer(PodConnection(dial, 30), plan())

        assert not busy.queue.is_empty
        assert await_no_backlog(loads, probe)
        assert busy.queue.is_empty
        _, (calm, _) = run(batch, run_plan, run_plan.levels[1])
        batch.finish()

    assert [len(load.measured) for load in loads] == [36, 12]
    assert [own["request_rate_per_s"] for own in tenants.values()] == [12, 4]
    assert tenants["tenant-1"]["failed_requests"] > 10
    assert tenants["tenant-2"]["slo_attainment_pct"] == 100
    assert "errors" in over["flags"]
    assert "incomplete" not in over["flags"]
    assert over["fairness"] < 0.9
    assert over["window_end_ns"] - over["window_start_ns"] == pytest.approx(3e9, rel=0.1)
    assert (over["slo_attainment_pct"] < 50, calm["slo_attainment_pct"]) == (True, 100)
    for load in loads:
        assert sorted(each.number for each in load.measured) == list(range(load.offered))
        assert all(each.start_ns > load.due_ns(each) - 5e6 for each in load.measured)
    assert 0 < over["generator_busy_pct"] < 90
    sent = [text for text in prompts_of(busy) + prompts_of(quiet) if text != "Count to ten."]
    assert len(set(sent)) == len(sent) == 2 + 48 + 6


@pytest.mark.long
def test_the_search_finds_the_capacity_of_a_known_queue(tmp_path):
    service_s, limit_s = 0.2, 1.0
    run_plan = plan(
        search="rate", rates=2, duration_s=8, slo_ttft_ms=1000 * limit_s, output_tokens=4
    )

    def meets(rate, service_s):
        for index in range(2):
            free_s = 0
            for due_s in due_times_s(run_plan.params, Level(1, rate, "poisson"), 0, index):
                free_s = max(free_s, due_s) + service_s
                if free_s - due_s > limit_s:
                    return False
        return True

    def ideal(service_s):
        met = {}
        while level := next_level(run_plan.params, met):
            met[level] = meets(level.load, service_s)
        return max(level.load for level, is_met in met.items() if is_met)

    met = {}
    with (
        load_agent(tmp_path, run_plan) as agent,
        stub_server(reply_s=0.005, queue_s=service_s) as first,
        stub_server(reply_s=0.005, queue_s=service_s) as second,
    ):
        batch = LoadBatch(agent, run_plan, 1)
        started(batch, [first, second], [next_level(run_plan.params, met)])
        while level := next_level(run_plan.params, met):
            point = run(batch, run_plan, level)[1].point
            met[level] = point["slo_met"] is True
            print(level.load, *(point[key] for key in SHOWN))
        batch.finish()
        exported = dict(batch.export())

    found = max(level.load for level, is_met in met.items() if is_met)

    # A real server is a little slower than its ideal, and never faster.
    assert ideal(1.1 * service_s) <= found <= ideal(service_s) < 2 / service_s
    rates = usable_rates(run_plan.params)
    assert met[Level(1, rates[rates.index(found) + 1], "poisson")] is False
    assert len(met) <= 7
    assert json.loads(exported["load-1/export/tenant-1/profile_export_aiperf.json"])["is_complete"]


def test_a_trace_keeps_its_times_lengths_and_prefixes_but_shares_no_prompt(tmp_path, own_templates):
    lines = [
        {"timestamp": 5000 + 250 * at, "input_length": 600 + at, "output_length": 5 + at}
        | {"hash_ids": [7, 8]}
        for at in range(8)
    ]
    path = own_templates("traces/ours.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    run_plan, trace = plan(trace="ours", trials=2), path.read_bytes()
    replays = []
    with load_agent(tmp_path, run_plan) as agent:
        for number, level in enumerate(run_plan.levels, start=1):
            with stub_server(reply_s=0.02) as first, stub_server(reply_s=0.02) as second:
                batch = started(
                    LoadBatch(agent, run_plan, number, lambda _: trace), [first, second], [level]
                )
                warmups = len(first.bodies)
                loads, (point, _) = run(batch, run_plan, level)
                assert not batch.can_run(level)
                batch.finish()
            replays += [prompts_of(first)[warmups:], prompts_of(second)[warmups:]]

    assert (point["load"], point["requests"]) == (4, 8)
    assert point["flags"].keys() <= GENERATOR_FLAGS  # A busy machine may raise these.
    assert [each.output_tokens for each in loads[1].measured] == [6, 8, 10, 12]
    assert [body["min_tokens"] for body in second.bodies[warmups:]] == [6, 8, 10, 12]
    due_s = [(due_ns - loads[1].phase.start_ns) / 1e9 for due_ns in loads[1].phase.due_ns]
    assert due_s == [0.25, 0.75, 1.25, 1.75]
    beginnings = [{prompt[:500] for prompt in prompts} for prompts in replays]
    assert [len(own) for own in beginnings] == [1] * 4
    assert len(set.union(*beginnings)) == 4


@pytest.mark.long
def test_a_generator_that_cannot_keep_up_gives_no_slo_verdict(tmp_path):
    run_plan = plan(tenants=1, rates=[5, 1000], duration_s=5, slo_ttft_ms=60_000)
    with load_agent(tmp_path, run_plan) as agent, stub_server(reply_s=0, first_s=0.8) as server:
        batch = started(LoadBatch(agent, run_plan, 1), [server], run_plan.levels)
        easy, hard = (run(batch, run_plan, level)[1].point for level in run_plan.levels)
        batch.finish()
    print(*([point[key] for key in (*SHOWN, "ttft_p50_ms", "flags")] for point in (easy, hard)))
    assert (easy["slo_met"], hard["slo_met"]) == (True, None)
    assert "load_not_reached" in hard["flags"]
