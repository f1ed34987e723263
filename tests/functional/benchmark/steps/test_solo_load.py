"""The load that saturates a tenant for the test of its core limit."""

import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.steps import evidence
from cotenant.benchmark.steps.evidence import _saturate
from tests.support.builders import ATTEMPT, gpu_plan
from tests.support.five_models import five_services, use_five_models
from tests.support.stub_server import serving, stub_server

REPLIES, PER_CONNECTION = 200, 20


def test_clients_keep_their_port_forwards_and_replace_those_that_the_server_drops():
    """Opening a port-forward takes longer than a request, so the GPU would otherwise idle."""
    prompts, forwards = [], []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize, served = "HTTP/1.1", -1, 0

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompts.append(request["messages"][0]["content"])
            body = b'{"usage": {"completion_tokens": 1}}'
            # The failure ends the load, so that the test needs no clock.
            self.send_response(200 if len(prompts) <= REPLIES else 500)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            self.served += 1
            self.close_connection = self.served == PER_CONNECTION

        def log_message(self, *_):
            pass

    def connect(*_):
        forwards.append(socket.create_connection(server.server_address))
        return forwards[-1]

    plan = gpu_plan("hami", core_limit=True, execution="eager", concurrency=[4])
    pods = AttemptPods(SimpleNamespace(connect=connect), plan, ATTEMPT)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        reason = _saturate(SimpleNamespace(plan=plan, pods=pods), plan.tenants[0])
    assert "HTTP 500" in reason
    assert len(set(prompts)) >= REPLIES
    assert len(forwards) < 2 * REPLIES / PER_CONNECTION
    assert {each.fileno() for each in forwards} == {-1}


def test_an_embedder_gets_texts_that_fit_its_context_and_a_job_gets_nothing(tmp_path, monkeypatch):
    use_five_models(tmp_path, monkeypatch)
    services = [five_services()[2] | {"input_tokens": 40}, "tiny-training"]
    plan = gpu_plan("hami", core_limit=True, execution="eager", services=services)
    cluster = SimpleNamespace(connect=lambda *_: socket.create_connection(server.server_address))
    attempt = SimpleNamespace(plan=plan, pods=AttemptPods(cluster, plan, ATTEMPT))
    with stub_server(fails=lambda count: count > 8, reply_s=0) as server:
        assert "HTTP 500" in _saturate(attempt, plan.tenants[0])
        assert set(server.paths) == {"/v1/embeddings"}
        assert {len(text.split()) for body in server.bodies for text in body["input"]} == {30}
        monkeypatch.setattr(evidence, "SOLO_LOAD_S", 0)
        assert _saturate(SimpleNamespace(plan=plan, pods=None), plan.tenants[1]) is None
