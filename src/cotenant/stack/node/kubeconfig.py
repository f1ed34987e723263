"""The administrator's kubeconfig."""

import base64
from pathlib import Path

import yaml

from cotenant.stack.node.layout import NODE_NAME, StateFolder


def kubeconfig_text(state: StateFolder, port: int) -> str:
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority-data": _embedded(state.authority),
    }
    user = {
        "client-certificate-data": _embedded(state.admin.certificate),
        "client-key-data": _embedded(state.admin.key),
    }
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": NODE_NAME, "cluster": cluster}],
            "users": [{"name": "admin", "user": user}],
            "contexts": [{"name": NODE_NAME, "context": {"cluster": NODE_NAME, "user": "admin"}}],
            "current-context": NODE_NAME,
        }
    )


def _embedded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()
