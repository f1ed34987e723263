"""Read a live cluster's nodes, pods and DRA objects, with list calls only."""

from cotenant.common.tables.table import InputFile
from cotenant.kube.client import Cluster, RefusedError
from cotenant.planning.stranded.files import objects_in, snapshot_file
from cotenant.planning.stranded.objects import Object

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1")


def take_snapshot(cluster: Cluster, name: str) -> InputFile:
    """List a cluster's objects, and return them as an input file called `name`.

    The objects are reduced to the fields that the analysis reads, so the file is safe to store.
    """
    objects = [
        *_list_required(cluster, name, "nodes"),
        *_list_required(cluster, name, "pods", _UNFINISHED),
    ]
    for plural in ("resourceslices", "resourceclaims", "deviceclasses"):
        objects += _list_dra(cluster, name, plural)
    return snapshot_file(name, objects)


def _list_required(cluster: Cluster, name: str, plural: str, fields: str = "") -> list[Object]:
    """List objects that the analysis needs, naming the missing permission if that is refused."""
    try:
        return _list_all(cluster, name, plural, fields=fields)
    except RefusedError as error:
        raise RefusedError(
            f"Reading {name} needs the right to list {plural} in the whole cluster: {error}"
        ) from None


def _list_dra(cluster: Cluster, name: str, plural: str) -> list[Object]:
    """List DRA objects in the newest API version that has any, or none if that is refused.

    Most clusters have none. Where they turn out to be needed, a note names the missing permission.
    """
    for version in _DRA_VERSIONS:
        try:
            if found := _list_all(cluster, name, plural, api_version=f"resource.k8s.io/{version}"):
                return found
        except RefusedError:
            break
    return []


def _list_all(cluster: Cluster, name: str, plural: str, **options: str) -> list[Object]:
    return [
        item
        for page in cluster.pages(plural, **options)
        for item in objects_in(page | {"metadata": None}, name)
    ]
