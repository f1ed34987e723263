"""The calls that reach into a running pod: its log, a command, a port."""

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import Any

from kubernetes import client
from kubernetes.stream import portforward, stream
from websocket import WebSocketTimeoutException

from cotenant.cluster.api_calls import CALL_LIMIT_S, ApiCalls, send_once
from cotenant.cluster.naming import CONTAINER
from cotenant.errors import CotenantError

_SILENCE_LIMIT_S = 600
_HANDSHAKE_LIMIT_S = CALL_LIMIT_S
# Longer than the two steps of `gpu_probe.py look`, each of which gives up after 20 s.
_COMMAND_LIMIT_S = 60
# A handshake swaps out its client's transport, so threads take turns.
_ONE_HANDSHAKE = threading.Lock()


class CommandTimeoutError(CotenantError):
    """A command in a pod did not end, so what it has printed may be incomplete."""


class PodStreams(ApiCalls):
    def log(self, namespace: str, name: str, previous: bool = False) -> bytes:
        """Return the container's log, or its log before its last restart. Empty if it has none."""
        try:
            return self.private.conceal(
                self._send(
                    self._core.read_namespaced_pod_log,
                    name,
                    namespace,
                    container=CONTAINER,
                    previous=previous or None,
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
        """Return what a command prints in a pod, its errors included, once it has ended."""
        session = self._send(
            self._open_websocket,
            lambda api: stream(
                api.connect_get_namespaced_pod_exec,
                name,
                namespace,
                container=CONTAINER,
                command=list(command),
                stdout=True,
                stderr=True,
                _preload_content=False,
            ),
        )
        try:
            # The client waits without a limit for the rest of a frame that has begun.
            session.sock.settimeout(_COMMAND_LIMIT_S)
            with suppress(WebSocketTimeoutException):
                session.run_forever(timeout=_COMMAND_LIMIT_S)
            if session.is_open():
                raise CommandTimeoutError(
                    f"{command[0]} did not end within {_COMMAND_LIMIT_S} s in the pod {name}"
                )
            return str(session.read_all())
        finally:
            session.close()

    def connect(self, namespace: str, name: str, port: int) -> socket.socket:
        """A connection to a port on a pod's own loopback, through the API server."""
        try:
            connection: socket.socket = self._open_websocket(
                lambda api: portforward(
                    api.connect_get_namespaced_pod_portforward, name, namespace, ports=str(port)
                ).socket(port)
            )
        except client.ApiException as error:
            raise ConnectionError(f"cannot reach {name}: {str(error.reason)[:300]}") from error
        return connection

    def _open_websocket(self, open_with: Callable[[Any], Any]) -> Any:
        """Return what `open_with` opens, or fail as in an outage if the handshake stalls.

        The Kubernetes client takes no time limit for a handshake, so it runs in a thread that
        can be left behind. Whatever that thread opens too late is closed.
        """
        opened: Future[Any] = Future()

        def handshake(api: Any) -> None:
            try:
                opened.set_result(open_with(api))
            except Exception as error:  # noqa: BLE001 - The waiting thread raises it.
                opened.set_exception(error)

        with _ONE_HANDSHAKE:
            thread = threading.Thread(target=handshake, args=[self._streaming], daemon=True)
            thread.start()
            thread.join(_HANDSHAKE_LIMIT_S)
            if opened.done():
                return opened.result()
            # The stalled thread still has the client's transport swapped out.
            del self._streaming
        opened.add_done_callback(lambda late: late.exception() or late.result().close())
        raise client.ApiException(status=0, reason=f"no handshake within {_HANDSHAKE_LIMIT_S} s")

    @cached_property
    def _streaming(self) -> Any:
        # A client of its own: streaming swaps out its transport, under the feet of other threads.
        return client.CoreV1Api(self._connect())
