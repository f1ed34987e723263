"""The few requests to the node's API server that starting and checking the node needs."""

import ssl
from collections.abc import Mapping

import httpx

from cotenant.stack.node.layout import NODE_NAME, StateFolder

_NODE = f"/api/v1/nodes/{NODE_NAME}"


def admin_client(state: StateFolder, port: int) -> httpx.Client:
    """Return an HTTP client that logs in to the API server with the admin's certificate."""
    tls = ssl.create_default_context(cafile=state.authority)
    tls.load_cert_chain(state.admin.certificate, state.admin.key)
    url = f"https://127.0.0.1:{port}"
    return httpx.Client(base_url=url, verify=tls, trust_env=False, timeout=10)


def is_serving(client: httpx.Client) -> bool:
    return _get(client, "/readyz") is not None


def node_is_ready(client: httpx.Client) -> bool:
    node = _get(client, _NODE)
    conditions = node.json()["status"].get("conditions", []) if node else []
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def accepts_pods(client: httpx.Client) -> bool:
    """Tell whether the node is Ready, has no start-up taint, and has a default service account."""
    node = _get(client, _NODE) if node_is_ready(client) else None
    # Taints that a user has set are not waited for. Kubernetes lifts its own in a moment.
    return (
        node is not None
        and not any(
            taint["key"] in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
            for taint in node.json()["spec"].get("taints", [])
        )
        and _get(client, "/api/v1/namespaces/default/serviceaccounts/default") is not None
    )


def forget_last_boot(client: httpx.Client) -> None:
    """Delete the pods and the Ready condition that etcd remembers from the last boot.

    Left there, old pods would start again and hold their cores, and the node would seem ready
    before its kubelet runs.
    """
    pods = client.get("/api/v1/pods").raise_for_status().json()["items"]
    for namespace in {pod["metadata"]["namespace"] for pod in pods}:
        path = f"/api/v1/namespaces/{namespace}/pods"
        client.request("DELETE", path, json={"gracePeriodSeconds": 0}).raise_for_status()
    cleared = client.patch(
        f"{_NODE}/status",
        json={"status": {"conditions": None}},
        headers={"Content-Type": "application/merge-patch+json"},
    )
    if cleared.status_code != httpx.codes.NOT_FOUND:
        cleared.raise_for_status()


def add_runtime_class(client: httpx.Client, name: str) -> None:
    """Create the RuntimeClass for containerd's handler of that name, unless it exists."""
    body = {"metadata": {"name": name}, "handler": name}
    created = client.post("/apis/node.k8s.io/v1/runtimeclasses", json=body)
    if created.status_code != httpx.codes.CONFLICT:
        created.raise_for_status()


def label_node(client: httpx.Client, labels: Mapping[str, str]) -> None:
    merge = {"Content-Type": "application/merge-patch+json"}
    client.patch(_NODE, json={"metadata": {"labels": labels}}, headers=merge).raise_for_status()


def _get(client: httpx.Client, path: str) -> httpx.Response | None:
    """Return the response to a GET, or None on any error."""
    try:
        return client.get(path).raise_for_status()
    except httpx.HTTPError:
        return None
