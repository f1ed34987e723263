"""The few Kubernetes calls that a run makes, with objects as plain data."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any

from kubernetes import client

from cotenant.cluster.api_calls import (
    CALL_LIMIT_S,
    REFUSALS,
    ConflictError,
    RefusedError,
    UnreachableError,
    message_of,
)
from cotenant.cluster.api_streams import PodStreams
from cotenant.cluster.pod_base import Manifest
from cotenant.errors import CotenantError

__all__ = ["Cluster", "ConflictError", "RefusedError", "UnreachableError"]

_PAGE_SIZE = 500


class Cluster(PodStreams):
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

    @cached_property
    def _custom(self) -> Any:
        return client.CustomObjectsApi(self._client)

    @cached_property
    def _coordination(self) -> Any:
        return client.CoordinationV1Api(self._client)

    def _list(self, method: Callable[..., Any], labels: Mapping[str, str]) -> list[Manifest]:
        return list(self._call(method, label_selector=_selector(labels))["items"])


def _read_whole(method: Callable[..., Any], **options: Any) -> Manifest:
    """Without the client's models, which take many times longer to build than JSON to read."""
    response = method(**options, _preload_content=False, _request_timeout=CALL_LIMIT_S)
    return dict(json.loads(response.data))


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _address(api_version: str, kind: str, namespace: str) -> tuple[str, str, str, str]:
    group, _, version = api_version.rpartition("/")
    return group, version, namespace, f"{kind.lower()}s"
