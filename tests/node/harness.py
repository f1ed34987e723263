"""Drives a real node as one user, and runs pods on it."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
from kubernetes import client, config

from cotenant.stack.node import LocalNode

PYTHON = str(Path(sys.executable).resolve())

_PROGRAM = """
import json, pathlib, sys
from cotenant.stack.node import LocalNode, inspect_host
node = LocalNode(pathlib.Path(sys.argv[1]))
print(json.dumps(eval(sys.argv[2])))
"""


def eventually(find: Callable[[], Any], what: str, pause_s: float = 0.1) -> Any:
    deadline = time.monotonic() + 120
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting until {what}")
        time.sleep(pause_s)
    return found


class Harness:
    def __init__(self, folder: Path, as_user: Sequence[str]) -> None:
        self.folder = folder
        self.node = LocalNode(folder)
        self._as_user = as_user

    def call(self, expression: str) -> Any:
        """Evaluates `expression` in a new process of the node's owner, as a command would."""
        command = [*self._as_user, sys.executable, "-c", _PROGRAM, self.folder, expression]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def api(self) -> client.CoreV1Api:
        return client.CoreV1Api(config.new_client_from_config(str(self.node.kubeconfig)))

    def supervisor(self) -> psutil.Process:
        return psutil.Process(json.loads((self.folder / "node.pid").read_text())["pid"])

    def launcher(self) -> psutil.Process:
        return psutil.Process(self.node.daemon.restarts().service_pid)

    def processes(self) -> list[psutil.Process]:
        return [self.supervisor(), *self.supervisor().children(recursive=True)]

    def create_pod(
        self,
        name: str,
        command: list[str],
        limits: dict[str, str] | None = None,
        volumes: dict[str, dict[str, Any]] | None = None,
        **spec: Any,
    ) -> None:
        host_paths = [*self.node.host_paths(), str(Path(sys.base_prefix).resolve())]
        sources = {path: {"hostPath": {"path": path}} for path in host_paths} | (volumes or {})
        container = {
            "name": "main",
            "image": self.node.image,
            "command": command,
            "resources": {"limits": limits or {}},
            "volumeMounts": [
                {"name": f"v{index}", "mountPath": path, "readOnly": "hostPath" in source}
                for index, (path, source) in enumerate(sources.items())
            ],
        }
        spec |= {
            "containers": [container],
            "volumes": [{"name": f"v{i}", **each} for i, each in enumerate(sources.values())],
            "nodeSelector": {"kubernetes.io/hostname": self.node.name},
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        }
        self.api().create_namespaced_pod("default", {"metadata": {"name": name}, "spec": spec})

    def wait_for(self, name: str, *phases: str) -> Any:
        api = self.api()

        def find() -> Any:
            status = api.read_namespaced_pod(name, "default").status
            return status if status.phase in (*phases, "Failed") else None

        status = eventually(find, f"the pod {name} is {' or '.join(phases)}")
        assert status.phase in phases, self.log(name)
        return status

    def log(self, name: str) -> str:
        response = self.api().read_namespaced_pod_log(name, "default", _preload_content=False)
        return response.data.decode()

    def output_of(self, name: str, command: list[str], **settings: Any) -> str:
        self.create_pod(name, command, **settings)
        self.wait_for(name, "Succeeded")
        return self.log(name)

    def pod_names(self) -> list[str]:
        return [pod.metadata.name for pod in self.api().list_namespaced_pod("default").items]
