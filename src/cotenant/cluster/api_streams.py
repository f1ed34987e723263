"""The calls that reach into a running pod: its log, a command, a port."""

import socket
from collections.abc import Iterator, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any

from kubernetes import client
from kubernetes.stream import portforward, stream

from cotenant.cluster.api_calls import CALL_LIMIT_S, ApiCalls, send_once
from cotenant.cluster.naming import CONTAINER

_SILENCE_LIMIT_S = 600


class PodStreams(ApiCalls):
    def log(self, namespace: str, name: str) -> bytes:
        """Empty for a container that has not started."""
        try:
            return self.private.conceal(
                self._send(
                    self._core.read_namespaced_pod_log,
                    name,
                    namespace,
                    container=CONTAINER,
                    _preload_content=False,
                    _request_timeout=CALL_LIMIT_S,
                ).data
            )
        except client.ApiException as error:
            if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                return b""
            raise

    def follow_log(self, namespace: str, name: str) -> Iterator[bytes]:
        """With a time on each line, until the container ends. Empty if it has not started."""
        try:
            response = send_once(
                self._core.read_namespaced_pod_log,
                name,
                namespace,
                container=CONTAINER,
                follow=True,
                timestamps=True,
                _preload_content=False,
                _request_timeout=(CALL_LIMIT_S, _SILENCE_LIMIT_S),
            )
        except client.ApiException as error:
            if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                return
            raise
        try:
            yield from self.private.conceal_stream(response.stream(2**16))
        finally:
            response.close()

    def execute(self, namespace: str, name: str, command: Sequence[str]) -> str:
        """What a command prints in a pod, its errors included."""
        session = self._send(
            stream,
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
            session.run_forever(timeout=CALL_LIMIT_S)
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
    def _streaming(self) -> Any:
        # A client of its own: streaming swaps out its transport, under the feet of other threads.
        return client.CoreV1Api(self._connect())
