"""Listing a cluster, against a server that pages and refuses as the API does."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support import kube_objects as k
from tests.support.stub_server import serving

DRA = "/apis/resource.k8s.io/v1beta2"
VERSION = dict.fromkeys(
    ["buildDate", "compiler", "gitCommit", "gitTreeState", "gitVersion", "goVersion"], ""
) | dict.fromkeys(["major", "minor", "platform"], "1")


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query, found = dict(parse_qsl(url.query)), self.server.lists.get(url.path, 404)
        self.server.asked.append(url.path)
        if url.path.startswith("/version"):
            self._send(200, VERSION)
        elif isinstance(found, int):
            self._send(found, {"kind": "Status", "message": f"status {found}"})
        else:
            start = int(query.get("continue", 0))
            end = start + int(query["limit"])
            items = [{n: v for n, v in each.items() if n != "kind"} for each in found[start:end]]
            more = {"continue": str(end)} if end < len(found) else {}
            self._send(200, {"kind": f"{found[0]['kind']}List", "metadata": more, "items": items})

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Api)) as server:
        server.asked = []
        server.lists = {
            "/api/v1/nodes": [k.node(), k.node("b", offers={})],
            "/api/v1/pods": [
                *(k.daemon(f"d{n}", "elsewhere") for n in range(1000)),
                k.pod("p"),
                k.claiming_pod("q", "c", "b"),
            ],
            f"{DRA}/resourceslices": [k.dra_slice("b")],
            f"{DRA}/deviceclasses": [{"kind": "DeviceClass", "metadata": {"name": k.DRIVER}}],
            f"{DRA}/resourceclaims": [k.claim("c", k.allocation("gpu-0", on="b"))],
        }
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
            ],
        }
        server.kubeconfig = tmp_path / "kubeconfig"
        server.kubeconfig.write_text(json.dumps(config))
        yield server


def run_stranded(cotenant, api, *more):
    return cotenant("plan", "stranded", "--kubeconfig", api.kubeconfig, "--format", "json", *more)


@pytest.mark.parametrize("more", [[], ["--site", "example-gpu"]])
def test_every_page_is_read_and_an_older_dra_version_is_found(cotenant, api, more):
    found = json.loads(run_stranded(cotenant, api, *more)[1])
    assert (found["gpus"], found["allocated_gpus"], found["notes"]) == (4, 2, [])
    assert api.asked.count("/api/v1/pods") == 3


def test_a_missing_permission_is_named(cotenant, api):
    api.lists[f"{DRA}/resourceclaims"] = 403
    _, output, errors = run_stranded(cotenant, api)
    assert json.loads(output)["unknown_gpus"] == 2
    assert "grant the right to list" in " ".join(errors.split())
    api.lists["/api/v1/pods"] = 403
    code, output, errors = run_stranded(cotenant, api)
    assert (code, output) == (1, "")
    assert "right to list pods" in errors


@pytest.mark.parametrize("status", [410, 500])
def test_a_list_that_fails_gives_no_answer(cotenant, api, status):
    api.lists["/api/v1/pods"] = status
    code, output, errors = run_stranded(cotenant, api)
    assert (code, output) == (1, "")
    assert f"status {status}" in errors
