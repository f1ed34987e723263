"""A live cluster's nodes, pods and DRA objects, by list calls alone."""

from cotenant.common.tables.table import InputFile
from cotenant.kube.client import Cluster, RefusedError
from cotenant.planning.stranded.files import objects_in, snapshot_file
from cotenant.planning.stranded.objects import Object

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1")


def take_snapshot(cluster: Cluster, name: str) -> InputFile:
    """Reduced to the fields that are read, so that it may be stored. `name` is what to call it."""
    objects = [*_required(cluster, name, "nodes"), *_required(cluster, name, "pods", _UNFINISHED)]
    for plural in ("resourceslices", "resourceclaims", "deviceclasses"):
        objects += _of_dra(cluster, name, plural)
    return snapshot_file(name, objects)


def _required(cluster: Cluster, name: str, plural: str, fields: str = "") -> list[Object]:
    try:
        return _listed(cluster, name, plural, fields=fields)
    except RefusedError as error:
        raise RefusedError(
            f"Reading {name} needs the right to list {plural} in the whole cluster: {error}"
        ) from None


def _of_dra(cluster: Cluster, name: str, plural: str) -> list[Object]:
    """Most clusters have none. Where they are missed, the answer names the right that it lacks."""
    for version in _DRA_VERSIONS:
        try:
            if found := _listed(cluster, name, plural, api_version=f"resource.k8s.io/{version}"):
                return found
        except RefusedError:
            break
    return []


def _listed(cluster: Cluster, name: str, plural: str, **options: str) -> list[Object]:
    return [
        each
        for page in cluster.pages(plural, **options)
        for each in objects_in(page | {"metadata": None}, name)
    ]
