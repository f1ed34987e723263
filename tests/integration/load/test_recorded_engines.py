"""Our readers, on metrics pages and streams from the real vLLM 0.31.0 and Dynamo 1.6.1."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from victim_clients import completion

from cotenant.benchmark.load.batch import LoadBatch
from cotenant.benchmark.metrics.engine import cache_counters, kv_cache_tokens
from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.config.templates import Engine
from tests.support.builders import plan
from tests.support.load_agent import load_agent, urls_of
from tests.support.stub_server import serving

# The number of tokens in each recorded reply, as its last chunk says.
TOKENS = 32


@pytest.fixture
def recorded():
    folder = Path(__file__).resolve().parents[4] / "shared" / "data" / "engines"
    if not folder.is_dir():
        pytest.skip("the engines' recorded output is not in ../shared/data/engines")
    return folder


@contextmanager
def replaying(stream):
    """Yield a server that answers with a recorded stream, and keeps the requests in `bodies`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for line in stream.read_bytes().splitlines(keepends=True):
                self.wfile.write(line)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.bodies = []
    with serving(server):
        yield server


@pytest.mark.parametrize(
    ("engine", "name", "size"),
    [
        ("vllm", "vllm-metrics-at-ready.txt", 78336),
        ("vllm", "vllm-metrics.txt", 78336),
        ("dynamo", "dynamo-vllm-worker-metrics.txt", 39168),
    ],
)
def test_a_real_page_gives_the_caches_size_and_its_counters(
    recorded, catalogue, engine, name, size
):
    page, metrics = (recorded / name).read_text(), catalogue.get(Engine, engine).metrics
    # The prefix cache was off, so both are there and 0. A name that is missing would give None.
    assert cache_counters(page, metrics) == (0, 0)
    for term in metrics.kv_cache_tokens:
        assert kv_cache_tokens(page, metrics.model_copy(update={"kv_cache_tokens": [term]})) == size


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("vllm-stream.txt", "Hello! I", ""), ("dynamo-stream.txt", "", " research")],
)
def test_the_victim_sees_every_token_of_a_real_stream(recorded, name, start, end):
    ticks = []
    with replaying(recorded / name) as server:
        url = urls_of(server)["tenant-1"]
        text = completion(url, "m", TOKENS, 60, {"cache_prompt": False})(lambda: ticks.append(1))
    assert (len(ticks), text.startswith(start), text.endswith(end)) == (TOKENS, True, True)
    # The streams were recorded with `min_tokens`. Without it, some of vLLM's chunks have no text.
    assert (server.bodies[0]["min_tokens"], server.bodies[0]["cache_prompt"]) == (TOKENS, False)


@pytest.mark.long
def test_aiperf_counts_every_token_of_a_real_stream(recorded, tmp_path):
    run_plan = plan(duration_s=2, concurrency=[2], output_tokens=TOKENS)
    with (
        load_agent(tmp_path, run_plan) as agent,
        replaying(recorded / "vllm-stream.txt") as vllm,
        replaying(recorded / "dynamo-stream.txt") as dynamo,
    ):
        batch, urls = LoadBatch(agent, run_plan, 1), urls_of(vllm, dynamo)
        batch.start(urls, run_plan.levels[:1])
        batch.warm_up()
        files = dict(batch.run_level(run_plan.levels[0]))
        batch.finish()
    for tenant in urls:
        requests = parse_phase(files, tenant, TOKENS).requests
        seen = {(each.output_tokens, len(each.chunk_gaps_ms)) for each in requests}
        assert seen == {(TOKENS, TOKENS - 1)}
