"""All five kinds of tenant under the real load agent and AIPerf, against the servers' own logs."""

import io
import wave
from contextlib import ExitStack

import numpy as np
import pytest

from cotenant.benchmark.load.batch import LoadBatch
from cotenant.benchmark.metrics.pod_output import parse_loads
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.benchmark.metrics.validity import GENERATOR_FLAGS
from cotenant.common.errors import CotenantError
from cotenant.stack.pod_software import obtain_pod_software
from tests.support.load_agent import load_agent, urls_of
from tests.support.mixes import mix_plan
from tests.support.stub_server import most_at_once, stub_job, stub_server

EMBED = {"model": "embed", "concurrency": 2, "inputs": 3}
RANK = {"model": "rank", "rate": 5, "inputs": 4}
HEAR = {"model": "hear", "rate": 4, "audio_s": 12.5}
JOB = {"model": "tiny-training"}


def started(stack, tmp_path, run_plan, *servers):
    batch = LoadBatch(stack.enter_context(load_agent(tmp_path, run_plan)), run_plan, 1)
    batch.start(urls_of(*servers), run_plan.levels)
    batch.warm_up()
    return batch


def measured(batch, run_plan, level):
    loads = parse_loads(dict(batch.run_level(level)), run_plan)
    return loads, point_values(loads, level, run_plan)


def test_each_kind_gets_its_own_requests_and_load_until_the_last_reply(tmp_path, own_templates):
    talk = {"model": "talk", "concurrency": 1, "input_tokens": 16, "output_tokens": 4}
    tokenizer = obtain_pod_software().model_folder
    run_plan = mix_plan(
        own_templates, talk, EMBED, RANK, HEAR, JOB, tokenizer=tokenizer, duration_s=3
    )
    with ExitStack() as stack:
        servers = [stack.enter_context(stub_server(reply_s=s)) for s in (1.3, 0.1, 0.05, 0.05)]
        chat, embedder, reranker, listener = servers
        embedder.dimensions = 4096
        job = stack.enter_context(stub_job(steps_per_s=20, clock_ahead_s=500))
        batch = started(stack, tmp_path, run_plan, *servers, job)
        for server in servers:
            server.spans_ns.clear()
        loads, (point, tenants) = measured(batch, run_plan, run_plan.levels[0])
        batch.finish()

    rows = {row["service"]: row for row in tenants.values()}
    assert point["flags"].keys() <= GENERATOR_FLAGS  # A busy machine may raise these.
    assert (point["failed_requests"], point["tokens_per_s"]) == (0, None)
    assert (rows["rank"]["requests"], rows["hear"]["requests"]) == (15, 12)
    assert rows["tiny-training"]["steps_per_s"] == pytest.approx(20)
    assert rows["embed"]["input_tokens"] == 27 * rows["embed"]["requests"]
    assert most_at_once(embedder.spans_ns) == 2
    start_ns, end_ns = point["window_start_ns"], point["window_end_ns"]
    assert loads[4].phase.start_ns <= start_ns < end_ns <= loads[4].phase.end_ns
    for load, server in zip(loads[1:4], servers[1:], strict=True):
        row, spans = tenants[load.tenant], np.array(sorted(server.spans_ns))
        finished = ((start_ns <= spans[:, 1]) & (spans[:, 1] < end_ns)).sum()
        assert row["requests_per_s"] * (end_ns - start_ns) / 1e9 == pytest.approx(finished, abs=3)
        assert row["latency_p50_ms"] >= np.diff(spans).min() / 1e6
        assert None not in load.phase.generator.read_lag_ms
        # The chat server's last measured reply ends more than a second after the window.
        assert len(spans) > row["requests"]
        assert spans[:, 0].max() > load.measured.end_ns.max()

    assert [{*server.paths} for server in servers] == [
        {f"/v1/{path}"}
        for path in ("chat/completions", "embeddings", "rerank", "audio/transcriptions")
    ]
    assert chat.bodies[0]["min_tokens"] == 4
    assert {(*body, len(body["input"])) for body in embedder.bodies} == {("model", "input", 3)}
    assert {(*body, len(body["documents"])) for body in reranker.bodies} == {
        ("model", "query", "documents", 4)
    }
    assert {(*body, body["model"]) for body in listener.bodies} == {("model", "file", "hear")}
    for server in servers:
        assert len({repr(body) for body in server.bodies}) == len(server.bodies)
    for body in listener.bodies:
        with wave.open(io.BytesIO(body["file"])) as sound:
            assert (sound.getnframes(), sound.getframerate()) == (200_000, 16_000)
            samples = np.frombuffer(sound.readframes(200_000), np.int16)
        # Speech changes slowly from one sample to the next, and noise does not.
        assert np.corrcoef(samples[1:], samples[:-1])[0, 1] > 0.5


def test_a_job_alone_is_watched_for_the_duration(tmp_path, own_templates):
    run_plan = mix_plan(own_templates, JOB, duration_s=2)
    with ExitStack() as stack:
        job = stack.enter_context(stub_job(steps_per_s=5, clock_ahead_s=-500))
        batch = started(stack, tmp_path, run_plan, job)
        _, (point, _) = measured(batch, run_plan, run_plan.levels[0])
        batch.finish()
        assert (point["steps_per_s"], point["flags"]) == (pytest.approx(5), {})
        assert point["window_end_ns"] - point["window_start_ns"] >= 2e9
        assert list(batch.export()) == []


@pytest.mark.long
def test_a_job_that_has_ended_is_named(tmp_path, own_templates):
    run_plan = mix_plan(own_templates, JOB, duration_s=2)
    with ExitStack() as stack:
        with stub_job() as job:
            batch = started(stack, tmp_path, run_plan, job)
        with pytest.raises(CotenantError, match="job of tenant-1 does not report"):
            batch.run_level(run_plan.levels[0])


@pytest.mark.long
def test_load_factors_scale_each_loop_and_a_reply_without_a_result_fails(tmp_path, own_templates):
    tokenizer = obtain_pod_software().model_folder
    settings = {"tokenizer": tokenizer, "duration_s": 2, "load_factors": [0.5, 1, 2]}
    run_plan = mix_plan(own_templates, EMBED, RANK, HEAR, **settings)
    hollow = [
        ['{"data": [{"object": "embedding", "embedding": []}]}', '{"results": [{}]}', "<html>"],
        ['{"data": []}', '{"results": []}', '{"text": " "}'],
    ]
    with ExitStack() as stack:
        servers = [stack.enter_context(stub_server(reply_s=0.1)) for _ in range(3)]
        batch = started(stack, tmp_path, run_plan, *servers)
        for level, replies in zip(run_plan.levels, [[None] * 3, *hollow], strict=True):
            for server, reply in zip(servers, replies, strict=True):
                server.whole_reply = reply
                server.spans_ns.clear()
            loads, _ = measured(batch, run_plan, level)
            counts = [len(load.measured) for load in loads]
            assert most_at_once(servers[0].spans_ns) == 2 * level.load
            assert counts[1:] == [10 * level.load, 8 * level.load]
            assert [len(load.successes) for load in loads] == ([0] * 3 if replies[0] else counts)
        batch.finish()
