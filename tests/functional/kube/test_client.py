"""Exec and port-forward through the real Kubernetes client, against an API server that stalls."""

import base64
import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kubernetes import client

from cotenant.kube.client import Cluster, CommandTimeoutError, UnreachableError
from tests.support.stub_server import serving

# Websocket frames: "hi" on the channel of standard output, and the end of the connection.
OUTPUT, CLOSE = b"\x82\x03\x01hi", b"\x88\x00"
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


@contextmanager
def api_server(*answers, retry_timeout_s=0):
    """Yield a cluster whose API server sends each connection the next answer, then stalls.

    An answer of None stalls before the handshake.
    """
    left, done = list(answers), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            if (frames := left.pop(0)) is not None:
                key = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}{WEBSOCKET_GUID}".encode())
                self.send_response(101)
                self.send_header("Upgrade", "websocket")
                self.send_header("Connection", "Upgrade")
                self.send_header("Sec-WebSocket-Accept", base64.b64encode(key.digest()).decode())
                self.end_headers()
                self.wfile.write(frames)
            done.wait(120)
            self.close_connection = True

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        settings = client.Configuration(host=f"http://127.0.0.1:{server.server_port}")
        settings.proxy = None
        try:
            yield Cluster(lambda: client.ApiClient(settings), retry_timeout_s)
        finally:
            done.set()


def test_a_stalled_handshake_is_an_outage(monkeypatch):
    monkeypatch.setattr("cotenant.kube.client._HANDSHAKE_LIMIT_S", 0.5)
    with api_server(None, None) as cluster:
        with pytest.raises(UnreachableError, match="no handshake within"):
            cluster.execute("n", "p", ["true"])
        with pytest.raises(ConnectionError, match="cannot reach p: no handshake within"):
            cluster.connect("n", "p", 80)


def test_a_command_is_sent_again_after_a_stalled_handshake(monkeypatch):
    monkeypatch.setattr("cotenant.kube.client._HANDSHAKE_LIMIT_S", 1)
    with api_server(None, *[OUTPUT + CLOSE] * 9, retry_timeout_s=60) as cluster:
        assert cluster.execute("n", "p", ["true"]) == "hi"


@pytest.mark.parametrize("frames", [OUTPUT, OUTPUT[:-1]], ids=["silence", "half a frame"])
def test_a_command_that_has_not_ended_is_an_error(monkeypatch, frames):
    monkeypatch.setattr("cotenant.kube.client._COMMAND_LIMIT_S", 0.3)
    with (
        api_server(frames) as cluster,
        pytest.raises(CommandTimeoutError, match="vllm did not end"),
    ):
        cluster.execute("n", "p", ["vllm", "--version"])
