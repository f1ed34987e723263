"""The real API server and kubectl take the folders that deploy plans, and the node runs them."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from kubernetes.config import new_client_from_config

from cotenant.kube.cleanup import remove_leftovers
from cotenant.kube.client import Cluster
from cotenant.planning.deploy.folder import write_folder
from cotenant.planning.deploy.pods import NO_ATTEMPT
from tests.node.harness import PYTHON
from tests.support.applied_folder import OURS, applied, kubectl, kubectl_command
from tests.support.planned_mixes import MODES, demand, files_of, mix, objects_of, usual_plan

OPTIONS = [
    ("dra", {"sharing": "mps"}),
    ("mps_v3", {"partition": "static"}),
    ("hami", {"core_limit": True, "execution": "eager"}),
]
# It answers with its arguments.
SERVER = """
import http.server, json, sys
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(sys.argv[1:]).encode())
http.server.socketserver.TCPServer(("", 8000), Echo).serve_forever()
"""


@pytest.mark.parametrize("cards", [1, pytest.param(5, marks=pytest.mark.long)])
def test_the_api_server_accepts_the_folder_of_every_mode(harness, tmp_path, cards):
    # One overlay holds them all, since kubectl takes a second to start.
    overlays, expected = [], 0
    for number, (mode, options) in enumerate([*((mode, {}) for mode in MODES), *OPTIONS]):
        found = files_of(*usual_plan(mode, cards, **options))
        write_folder(tmp_path / str(number) / "plan", found.files)
        operator = [name for name in found.files if name.startswith("gpu-operator/model-fleet")]
        expected += len(objects_of(found)) + len(operator)
        resources = ["plan", *["plan/gpu-operator"] * bool(operator)]
        overlay = {"namePrefix": f"m{number}-", "namespace": "default", "resources": resources}
        (tmp_path / str(number) / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
        overlays.append(str(number))
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump({"resources": overlays}))
    options = ["--dry-run=server", "--server-side", "--warnings-as-errors", "-o", "name"]
    printed = kubectl(harness.node.kubeconfig, "apply", "-k", tmp_path, *options)
    assert len(printed.split()) == expected


@pytest.mark.long
def test_the_readmes_commands_spare_a_users_service_and_other_nodes_layouts(harness, tmp_path):
    kubeconfig, node = harness.node.kubeconfig, harness.node.name
    found = files_of(*usual_plan("mig"))
    write_folder(tmp_path, found.files)
    kustomization = tmp_path / "kustomization.yaml"
    kustomization.write_text(kustomization.read_text().replace(": cotenant", ": default"))
    blocks = re.findall(r"(?:^    .*\n)+", found.files["README.md"], re.MULTILINE)

    def run(word):
        [block] = (each for each in blocks if word in each)
        script = f'kubectl() {{ {shlex.join(kubectl_command(kubeconfig))} "$@"; }}\n{block}'
        ended = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
        return ended.stdout + ended.stderr

    kubectl(kubeconfig, "create", "service", "clusterip", "chat", "--tcp=80")
    kubectl(kubeconfig, "label", "node", node, "nvidia.com/mig.config=all-1g.5gb")
    try:
        assert "AlreadyExists" in run("apply -k .")
        assert kubectl(kubeconfig, "get", "deployments,services", "-l", OURS) == ""
        assert f"node/{node}" in run("clusterpolicy")
    finally:
        kubectl(kubeconfig, "delete", "service", "chat")
        kubectl(kubeconfig, "label", "node", node, "nvidia.com/mig.config-")


@pytest.mark.long
def test_the_servers_start_with_their_secrets_and_outlive_a_runs_teardown(
    harness, own_templates, tmp_path
):
    site = {
        "namespace": "default",
        "node": harness.node.name,
        "devices": [{"name": "cpu", "kind": "cpu", "cores": [0], "memory_mib": 2000}],
        "host_paths": [*harness.node.host_paths(), str(Path(sys.base_prefix).resolve())],
    }
    words = ["1e3", "y", "$(HOME)", "--api-key", "planted-value"]
    workload = {"model": "/none", "kind": "chat", "weights_mib": 1, "kv_bytes_per_token": 1}
    workload |= {"engine": "custom", "image": harness.node.image, "port": 8000}
    workload |= {"context_tokens": 4096, "command": [PYTHON, "-c", SERVER], "args": words}
    own_templates("sites/here.yaml", json.dumps(site))
    own_templates("workloads/echo.yaml", json.dumps(workload))
    demands, kubeconfig = [demand("N", "echo"), demand("7 b", "echo")], harness.node.kubeconfig
    found = files_of(demands, [mix("cpu_quota", demands, [0.5, 0.5], site="here")])
    write_folder(tmp_path / "fleet", found.files)

    value = "--from-literal=workload.echo.args-1=from the Secret"
    kubectl(kubeconfig, "create", "secret", "generic", "model-fleet-private", value)
    with applied(kubeconfig, tmp_path / "fleet") as urls:
        cluster = Cluster(lambda: new_client_from_config(str(kubeconfig)))
        assert remove_leftovers(cluster, harness.node.name, NO_ATTEMPT) == []
        replies = {name: httpx.get(url, trust_env=False).json() for name, url in urls.items()}
    assert replies == {name: [*words[:-1], "from the Secret"] for name in ("n", "model-7-b")}
    assert kubectl(kubeconfig, "get", "deployments,pods", "-l", "app.kubernetes.io/name") == ""
