"""A user's own prompts through the load agent and the real AIPerf."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from cotenant.benchmark.load.batch import LoadBatch
from cotenant.benchmark.metrics.pod_output import parse_loads
from cotenant.benchmark.metrics.request_metrics import point_metrics
from cotenant.benchmark.metrics.validity import flag_point
from cotenant.common.errors import CotenantError
from cotenant.config.catalogue import Catalogue
from cotenant.config.prompt_files import dataset_files
from tests.support.builders import plan
from tests.support.load_agent import load_agent, urls_of
from tests.support.stub_server import most_at_once, serving, stub_server

CANARY = "zebra7731quartz"
MODEL = {"model": "smollm2-135m"}


def echoing_server():
    """Return a server that fails each request in one of several ways, each time quoting it."""
    turns = count()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            status, kind, text = [
                (400, "application/json", body),
                (200, "text/event-stream", f"event: error\ndata: {body}\n\n"),
                (200, "text/event-stream", f"data: no JSON {body}\n\n"),
                (200, "application/json", json.dumps({"object": body})),
            ][next(turns) % 4]
            self.send_response(status, body)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    return serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler))


def measure(folder, made, *servers):
    """Run the plan's first level, and return its loads and every file that a run would store."""
    with load_agent(folder, made) as agent:
        batch = LoadBatch(agent, made, 1, dataset_files(Catalogue(), made.params).__getitem__)
        batch.start(urls_of(*servers), made.levels)
        files = dict(batch.warm_up())
        level = dict(batch.run_level(made.levels[0]))
        batch.finish()
        files |= level | dict(batch.export())
    files["the pod's log"] = (folder / "agent.log").read_bytes()
    return parse_loads(level, made), files


@pytest.fixture
def chats(own_templates):
    talks = [
        {"turns": [{"text": f"{CANARY} {name}{n}", "output_length": 4 + 6 * n} for n in range(3)]}
        for name in "abc"
    ]
    own_templates("datasets/chats.jsonl", "\n".join(map(json.dumps, talks)))
    return MODEL | {"dataset": "chats"}


def leaks(files):
    return [name for name, content in files.items() if CANARY.encode() in content]


def test_conversations_keep_their_history_lengths_and_load_and_stay_private(tmp_path, chats):
    services = [chats | {"name": "closed", "concurrency": 2}, chats | {"name": "loud", "rate": 4}]
    made = plan(services=services, duration_s=3, concurrency=2)
    with stub_server(reply_s=0.2) as server, echoing_server() as echoing:
        (closed, loud), files = measure(tmp_path, made, server, echoing)

    assert {len(body["messages"]) for body in server.bodies} == {1, 3, 5}
    for body in server.bodies:
        assert body["max_tokens"] == body["min_tokens"] == 1 + 3 * len(body["messages"])
        assert CANARY in body["messages"][-1]["content"]
    assert len({json.dumps(body) for body in server.bodies}) == len(server.bodies) > 9
    assert most_at_once(server.spans_ns) == 2
    asked = closed.phase.asked_tokens
    assert [each.output_tokens for each in closed.measured] == [
        asked[each.number] for each in closed.measured
    ]
    assert (
        not {"short_outputs", "long_outputs"} & flag_point([closed], point_metrics([closed])).keys()
    )

    assert (len(loud.measured), len(loud.successes)) == (12, 0)
    assert "Bad Request" in {each.error_type for each in loud.measured}
    assert any(name.endswith("console.log") for name in files)
    assert leaks(files) == []


@pytest.mark.long
def test_drawn_lengths_share_a_prefix_and_texts_are_embedded(tmp_path, own_templates):
    own_templates("datasets/docs.json", json.dumps([f"{CANARY} {n}" for n in range(5)]))
    spread = {"input_stddev": 20, "output_stddev": 4, "prefix_tokens": 30}
    embedding = MODEL | {"kind": "embedding", "rate": 3}
    services = [
        MODEL | {"name": "drawn", "rate": 5, "input_tokens": 90, "dataset": spread},
        embedding | {"name": "docs", "inputs": 2, "dataset": "docs"},
        embedding | {"name": "spread", "dataset": {"input_stddev": 9}},
    ]
    made = plan(services=services, duration_s=3, concurrency=3)
    with (
        stub_server(reply_s=0.1, tokens=4) as chat,
        stub_server(reply_s=0.1) as docs,
        stub_server(reply_s=0.1) as other,
    ):
        loads, files = measure(tmp_path, made, chat, docs, other)

    assert [len(each.successes) for each in loads] == [15, 9, 9]
    prompts = [body["messages"][0]["content"] for body in chat.bodies]
    assert 15 < len(os.path.commonprefix(prompts).split()) < 35  # noqa: RUF071 - these are no paths.
    assert len(set(prompts)) == len(prompts)
    assert len({body["max_tokens"] for body in chat.bodies}) > 3
    assert "short_outputs" in flag_point(loads[:1], point_metrics(loads[:1]))
    assert {len(body["input"]) for body in docs.bodies} == {2}
    assert {text[-1] for body in docs.bodies for text in body["input"]} == set("01234")
    assert len({len(body["input"][0].split()) for body in other.bodies}) > 3
    assert leaks(files) == []


@pytest.mark.long
def test_a_request_with_more_tokens_than_planned_stops_the_load_before_it_is_sent(
    tmp_path, own_templates
):
    own_templates("datasets/dense.jsonl", f'"short"\n"{CANARY} {"7" * 9000}"')
    made = plan(dataset="dense", tenants=1, concurrency=1)
    with stub_server() as server, pytest.raises(CotenantError) as refused:
        measure(tmp_path, made, server)
    assert "dense.jsonl, line 2: a request has 90" in str(refused.value)
    assert (server.bodies, CANARY in str(refused.value)) == ([], False)
