"""The few Kubernetes calls that a run makes, with objects as plain data."""

import socket
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any

from kubernetes import client
from kubernetes.stream import portforward, stream

from cotenant.cluster.manifests import Manifest
from cotenant.cluster.naming import CONTAINER
from cotenant.errors import CotenantError

_CALL_LIMIT_S = 30


class ConflictError(CotenantError):
    """Someone else created or changed the object first."""


class Cluster:
    def __init__(self, connect: Callable[[], Any]) -> None:
        """`connect` makes a new `ApiClient` each time that it is called."""
        self._connect = connect

    def versions(self) -> dict[str, str]:
        return {"kubernetes": client.VersionApi(self._client).get_code().git_version}

    def node(self, name: str) -> Manifest | None:
        return self._find(self._core.read_node, name)

    def has_namespace(self, name: str) -> bool:
        return self._find(self._core.read_namespace, name) is not None

    def has_service_account(self, namespace: str) -> bool:
        return (
            self._find(self._core.read_namespaced_service_account, "default", namespace) is not None
        )

    def create_namespace(self, name: str) -> None:
        self._call(self._core.create_namespace, {"metadata": {"name": name}})

    def create_config_map(self, manifest: Manifest) -> None:
        self._call(
            self._core.create_namespaced_config_map, manifest["metadata"]["namespace"], manifest
        )

    def pod(self, namespace: str, name: str) -> Manifest | None:
        return self._find(self._core.read_namespaced_pod, name, namespace)

    def pods(self, labels: Mapping[str, str]) -> list[Manifest]:
        """In every namespace, since two sites may share a node."""
        return self._list(self._core.list_pod_for_all_namespaces, labels)

    def events(self, pod: Manifest) -> list[Manifest]:
        metadata = pod["metadata"]
        about = f"involvedObject.uid={metadata['uid']}"
        found = self._call(
            self._core.list_namespaced_event, metadata["namespace"], field_selector=about
        )
        return list(found["items"])

    def config_maps(self, labels: Mapping[str, str]) -> list[Manifest]:
        return self._list(self._core.list_config_map_for_all_namespaces, labels)

    def delete_pod(self, namespace: str, name: str) -> None:
        self._find(self._core.delete_namespaced_pod, name, namespace)

    def delete_config_map(self, namespace: str, name: str) -> None:
        self._find(self._core.delete_namespaced_config_map, name, namespace)

    def log(self, namespace: str, name: str) -> bytes:
        """Empty for a container that has not started."""
        try:
            return bytes(
                self._core.read_namespaced_pod_log(
                    name, namespace, _preload_content=False, _request_timeout=_CALL_LIMIT_S
                ).data
            )
        except client.ApiException as error:
            if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                return b""
            raise

    def lease(self, namespace: str, name: str) -> Manifest | None:
        return self._find(self._coordination.read_namespaced_lease, name, namespace)

    def write_lease(self, lease: Manifest) -> None:
        """Creates it, or replaces exactly the version that was read."""
        metadata = lease["metadata"]
        if "resourceVersion" in metadata:
            replace = self._coordination.replace_namespaced_lease
            self._call(replace, metadata["name"], metadata["namespace"], lease)
        else:
            self._call(self._coordination.create_namespaced_lease, metadata["namespace"], lease)

    def delete_lease(self, lease: Manifest) -> None:
        metadata = lease["metadata"]
        unchanged = {"preconditions": {"resourceVersion": metadata["resourceVersion"]}}
        delete = self._coordination.delete_namespaced_lease
        self._find(delete, metadata["name"], metadata["namespace"], body=unchanged)

    def execute(self, namespace: str, name: str, command: Sequence[str]) -> str:
        """What a command prints in a pod, its errors included."""
        session = stream(
            self._streaming.connect_get_namespaced_pod_exec,
            name,
            namespace,
            container=CONTAINER,
            command=list(command),
            stdout=True,
            stderr=True,
            _preload_content=False,
        )
        try:
            session.run_forever(timeout=_CALL_LIMIT_S)
            return str(session.read_all())
        finally:
            session.close()

    def connect(self, namespace: str, name: str, port: int) -> socket.socket:
        """A connection to a port on a pod's own loopback, through the API server."""
        forward = self._streaming.connect_get_namespaced_pod_portforward
        try:
            connection: socket.socket = portforward(
                forward, name, namespace, ports=str(port)
            ).socket(port)
        except client.ApiException as error:
            raise ConnectionError(f"cannot reach {name}: {str(error.reason)[:300]}") from error
        return connection

    @cached_property
    def _client(self) -> Any:
        return self._connect()

    @cached_property
    def _core(self) -> Any:
        return client.CoreV1Api(self._client)

    @cached_property
    def _coordination(self) -> Any:
        return client.CoordinationV1Api(self._client)

    @cached_property
    def _streaming(self) -> Any:
        # A client of its own: streaming swaps out its transport, under the feet of other threads.
        return client.CoreV1Api(self._connect())

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Manifest:
        try:
            found: Manifest = self._client.sanitize_for_serialization(
                method(*args, **kwargs, _request_timeout=_CALL_LIMIT_S)
            )
        except client.ApiException as error:
            if error.status == HTTPStatus.CONFLICT:
                raise ConflictError(str(error.body)) from error
            raise
        return found

    def _find(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Manifest | None:
        try:
            return self._call(method, *args, **kwargs)
        except client.ApiException as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def _list(self, method: Callable[..., Any], labels: Mapping[str, str]) -> list[Manifest]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return list(self._call(method, label_selector=selector)["items"])
