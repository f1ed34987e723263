"""The few Kubernetes calls that a run makes, with objects as plain data.

How a call to the Kubernetes API is sent, repeated, and turned into one of our errors.

The calls that reach into a running pod: its log, a command, a port.
"""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any

from kubernetes import client
from kubernetes.stream import portforward, stream
from pydantic import ValidationError
from urllib3.exceptions import HTTPError
from websocket import WebSocketTimeoutException

from cotenant.common.errors import CotenantError, CutOffError
from cotenant.common.retry import with_retry
from cotenant.kube.naming import CONTAINER
from cotenant.kube.pods import Manifest
from cotenant.kube.private_values import PrivateValues

CALL_LIMIT_S = 30
REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
_OUTAGES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_SILENCE_LIMIT_S = 600
_HANDSHAKE_LIMIT_S = CALL_LIMIT_S
# Longer than the two steps of `gpu_probe.py look`, each of which gives up after 20 s.
_COMMAND_LIMIT_S = 60
# A handshake swaps out its client's transport, so threads take turns.
_ONE_HANDSHAKE = threading.Lock()
_PAGE_SIZE = 500


class ConflictError(CotenantError):
    """Someone else created or changed the object first."""


class UnreachableError(CutOffError):
    """The API server does not answer."""


class RefusedError(CotenantError):
    """RBAC, an admission policy or the object's schema stands in the way."""


class CommandTimeoutError(CotenantError):
    """A command in a pod did not end, so what it has printed may be incomplete."""


class Cluster:
    def __init__(
        self,
        connect: Callable[[], Any],
        retry_timeout_s: float = 0,
        private: PrivateValues | None = None,
    ) -> None:
        """`connect` makes a new `ApiClient`. Calls outlast an outage of up to `retry_timeout_s`."""
        self._connect, self.private = connect, private or PrivateValues()
        self._send = with_retry(send_once, UnreachableError, retry_timeout_s)

    def versions(self) -> dict[str, str]:
        return {"kubernetes": self._call(client.VersionApi(self._client).get_code)["gitVersion"]}

    def node(self, name: str) -> Manifest | None:
        return self._find(self._core.read_node, name)

    def nodes(self) -> list[Manifest]:
        return list(self._call(self._core.list_node)["items"])

    def pages(self, plural: str, api_version: str = "", fields: str = "") -> Iterator[Manifest]:
        """Of all namespaces, as the server writes them. There are none if it lacks the kind."""
        core = {"nodes": self._core.list_node, "pods": self._core.list_pod_for_all_namespaces}
        custom = partial(self._custom.list_cluster_custom_object, *api_version.split("/"), plural)
        options: dict[str, Any] = {"limit": _PAGE_SIZE, "field_selector": fields}
        while True:
            try:
                response = self._send(
                    _read_whole, custom if api_version else core[plural], **options
                )
            except client.ApiException as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return
                refused = error.status in REFUSALS
                raise (RefusedError if refused else CotenantError)(message_of(error)) from error
            yield response
            if not (token := response["metadata"].get("continue")):
                return
            options["_continue"] = token

    def patch_node(self, name: str, patch: Manifest) -> None:
        """As a JSON merge patch: None removes a key, and a list replaces a list."""
        self._call(self._core.patch_node, name, patch, _content_type="application/merge-patch+json")

    def dra_drivers(self, node: str) -> frozenset[str]:
        slices = self._find(
            self._custom.list_cluster_custom_object,
            *("resource.k8s.io", "v1", "resourceslices"),
            field_selector=f"spec.nodeName={node}",
        )
        return frozenset(each["spec"]["driver"] for each in (slices or {}).get("items", []))

    def exists(self, path: str) -> bool:
        """A cluster-wide object as group/version/plural/name, or a kind without the name."""
        group, version, plural, *name = path.split("/")
        if name:
            get = self._custom.get_cluster_custom_object
            return self._find(get, group, version, plural, *name) is not None
        kinds = self._find(self._custom.get_api_resources, group, version) or {}
        return any(kind["name"] == plural for kind in kinds.get("resources", []))

    def allows(self, attributes: Mapping[str, str]) -> bool:
        """Whether we have a right, by the API server's own word."""
        review = {"spec": {"resourceAttributes": dict(attributes)}}
        ask = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        return bool(self._call(ask, review)["status"]["allowed"])

    def volume_claim(self, namespace: str, name: str) -> Manifest | None:
        return self._find(self._core.read_namespaced_persistent_volume_claim, name, namespace)

    def resource_claim(self, namespace: str, name: str) -> Manifest | None:
        where = _address("resource.k8s.io/v1", "ResourceClaim", namespace)
        return self._find(self._custom.get_namespaced_custom_object, *where, name)

    def config_map(self, namespace: str, name: str) -> Manifest | None:
        return self._find(self._core.read_namespaced_config_map, name, namespace)

    def create(self, manifest: Manifest, **options: str) -> None:
        """A pod, a ConfigMap, or an object of any API group."""
        namespace, kind = manifest["metadata"]["namespace"], manifest["kind"]
        manifest = self.private.reveal(manifest)
        options |= {"field_validation": "Strict"}
        if kind == "Pod":
            self._call(self._core.create_namespaced_pod, namespace, manifest, **options)
        elif kind == "ConfigMap":
            self._call(self._core.create_namespaced_config_map, namespace, manifest, **options)
        else:
            where = _address(manifest["apiVersion"], kind, namespace)
            self._call(self._custom.create_namespaced_custom_object, *where, manifest, **options)

    def refusal(self, manifest: Manifest) -> str | None:
        """Why the API server would not take it, by a dry run that goes through admission."""
        try:
            self.create(manifest, dry_run="All")
        except ConflictError:  # It has passed admission, and only its name is taken.
            return None
        except RefusedError as error:
            return str(error)
        return None

    def objects(
        self, api_version: str, kind: str, namespace: str, labels: Mapping[str, str]
    ) -> list[Manifest]:
        """Of an API group. Empty if the cluster lacks that kind."""
        found = self._find(
            self._custom.list_namespaced_custom_object,
            *_address(api_version, kind, namespace),
            label_selector=_selector(labels),
        )
        return list(found["items"]) if found else []

    def delete_object(self, api_version: str, kind: str, namespace: str, name: str) -> None:
        delete = self._custom.delete_namespaced_custom_object
        self._find(delete, *_address(api_version, kind, namespace), name)

    def has_namespace(self, name: str) -> bool:
        return self._find(self._core.read_namespace, name) is not None

    def has_service_account(self, namespace: str) -> bool:
        return (
            self._find(self._core.read_namespaced_service_account, "default", namespace) is not None
        )

    def create_namespace(self, name: str) -> None:
        self._call(self._core.create_namespace, {"metadata": {"name": name}})

    def create_config_map(self, manifest: Manifest) -> None:
        self.create(manifest)

    def pod(self, namespace: str, name: str) -> Manifest | None:
        return self._find(self._core.read_namespaced_pod, name, namespace)

    def pods(self, labels: Mapping[str, str]) -> list[Manifest]:
        """In every namespace, since two sites may share a node."""
        return self._list(self._core.list_pod_for_all_namespaces, labels)

    def pods_on(self, node: str) -> list[Manifest]:
        here = f"spec.nodeName={node}"
        return list(
            self._call(self._core.list_pod_for_all_namespaces, field_selector=here)["items"]
        )

    def events(self, pod: Manifest) -> list[Manifest]:
        metadata = pod["metadata"]
        about = f"involvedObject.uid={metadata['uid']}"
        found = self._call(
            self._core.list_namespaced_event, metadata["namespace"], field_selector=about
        )
        return list(found["items"])

    def config_maps(
        self, labels: Mapping[str, str], namespace: str | None = None
    ) -> list[Manifest]:
        if namespace is None:
            return self._list(self._core.list_config_map_for_all_namespaces, labels)
        return self._list(partial(self._core.list_namespaced_config_map, namespace), labels)

    def delete_pod(self, namespace: str, name: str) -> None:
        self._find(self._core.delete_namespaced_pod, name, namespace)

    def delete_config_map(self, namespace: str, name: str) -> None:
        self._find(self._core.delete_namespaced_config_map, name, namespace)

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

    @cached_property
    def _client(self) -> Any:
        return self._connect()

    @cached_property
    def _core(self) -> Any:
        return client.CoreV1Api(self._client)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Manifest:
        try:
            found: Manifest = self._client.sanitize_for_serialization(
                self._send(method, *args, **kwargs, _request_timeout=CALL_LIMIT_S)
            )
        except client.ApiException as error:
            if error.status == HTTPStatus.CONFLICT:
                raise ConflictError(str(error.body)) from error
            if error.status in REFUSALS:
                raise RefusedError(self.private.conceal_text(message_of(error))) from None
            raise
        except ValidationError as error:  # The client checks types before it sends.
            problem = error.errors()[0]
            raise RefusedError(
                f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}"
            ) from None
        return found

    def _find(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Manifest | None:
        try:
            return self._call(method, *args, **kwargs)
        except client.ApiException as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    @cached_property
    def _custom(self) -> Any:
        return client.CustomObjectsApi(self._client)

    @cached_property
    def _coordination(self) -> Any:
        return client.CoordinationV1Api(self._client)

    def _list(self, method: Callable[..., Any], labels: Mapping[str, str]) -> list[Manifest]:
        return list(self._call(method, label_selector=_selector(labels))["items"])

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


def send_once(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except HTTPError as error:
        cause = getattr(error, "reason", error)
        raise UnreachableError(f"Cannot reach the Kubernetes API: {cause}") from error
    except client.ApiException as error:
        # A websocket that could not be opened has the status 0, and so has one that was refused.
        unopened = error.status == 0 and "Handshake status" not in str(error.reason)
        if unopened or error.status in _OUTAGES:
            raise UnreachableError(f"The Kubernetes API fails: {message_of(error)}") from error
        raise


def message_of(error: Any) -> str:
    try:
        message = str(json.loads(error.body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{error.status} {error.reason}"
    lacks_right = " cannot " in message and error.status == HTTPStatus.FORBIDDEN
    return (
        f"{message} (`cotenant rbac` prints the rights that a run needs)"
        if lacks_right
        else message
    )


def _read_whole(method: Callable[..., Any], **options: Any) -> Manifest:
    """Without the client's models, which take many times longer to build than JSON to read."""
    response = method(**options, _preload_content=False, _request_timeout=CALL_LIMIT_S)
    return dict(json.loads(response.data))


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _address(api_version: str, kind: str, namespace: str) -> tuple[str, str, str, str]:
    group, _, version = api_version.rpartition("/")
    return group, version, namespace, f"{kind.lower()}s"
