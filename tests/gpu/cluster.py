"""The stand-in's access to the local node: its API, and its PID namespace."""

import json
import os

import psutil

from cotenant.stack.node.api import admin_client
from cotenant.stack.node.layout import BootPlan, StateFolder


class Cluster:
    def __init__(self, node):
        self.node_name = node.name
        self.node_path = f"/api/v1/nodes/{node.name}"
        self._state = StateFolder(node.kubeconfig.parent)
        self._plan = BootPlan.load(self._state.plan)
        self.kubelet_folder = self._state.scratch / "kubelet"
        self._client = admin_client(self._state, self._plan.port)

    def enter_node(self):
        """Return the command prefix that runs a host program in the node's PID namespace."""
        keeper = psutil.Process(json.loads((self._state.root / "node.pid").read_text())["pid"])
        launcher = keeper.children()[0]
        user = ["--user", "--preserve-credentials"] if self._plan.rootless and os.geteuid() else []
        return ["nsenter", f"--target={launcher.children()[0].pid}", *user, "--pid"]

    def get(self, path):
        """Return the API object at `path`, or None if there is none."""
        response = self._client.get(path)
        return None if response.status_code == 404 else _checked(response).json()

    def pods(self):
        """Return the pods that have not ended, oldest first."""
        selector = "status.phase!=Succeeded,status.phase!=Failed"
        pods = self.get(f"/api/v1/pods?fieldSelector={selector}")["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def create(self, path, body):
        _checked(self._client.post(path, json=body))

    def apply(self, collection, body):
        path = f"{collection}/{body['metadata']['name']}?fieldManager=gpu-stand-in&force=true"
        self._patch(path, body, "apply-patch+yaml")

    def patch(self, path, body):
        self._patch(path, body, "strategic-merge-patch+json")

    def delete(self, path):
        if (response := self._client.delete(path)).status_code != 404:
            _checked(response)

    def close(self):
        self._client.close()

    def _patch(self, path, body, kind):
        headers = {"Content-Type": f"application/{kind}"}
        _checked(self._client.patch(path, content=json.dumps(body), headers=headers))


class ApiError(Exception):
    def __init__(self, response):
        super().__init__(f"{response.request.method} {response.url}: {response.text}")
        self.status = response.status_code


def _checked(response):
    if response.is_error:
        raise ApiError(response)
    return response
