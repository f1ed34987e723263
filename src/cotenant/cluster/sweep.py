"""Removes a run's objects from the cluster, and waits until its pods are really gone."""

import time
from collections.abc import Callable, Mapping

from cotenant.cluster.api import Cluster
from cotenant.cluster.manifests import Manifest
from cotenant.cluster.naming import NODE_LABEL, RUN_LABEL, Attempt
from cotenant.errors import CotenantError

_GONE_LIMIT_S = 120


def belongs_to(found: Manifest, attempt: Attempt) -> bool:
    return bool(attempt.labels.items() <= found["metadata"].get("labels", {}).items())


def remove_run(cluster: Cluster, run_id: str) -> list[str]:
    return _remove(cluster, {RUN_LABEL: run_id}, lambda _: True)


def remove_leftovers(cluster: Cluster, node: str, attempt: Attempt) -> list[str]:
    """Only for the holder of the node's lease, to whom any other attempt there is a dead one."""
    return _remove(cluster, {NODE_LABEL: node}, lambda found: not belongs_to(found, attempt))


def _remove(
    cluster: Cluster, labels: Mapping[str, str], is_doomed: Callable[[Manifest], bool]
) -> list[str]:
    def doomed(objects: list[Manifest]) -> list[tuple[str, str]]:
        metadata = (found["metadata"] for found in objects if is_doomed(found))
        return [(each["namespace"], each["name"]) for each in metadata]

    pods = doomed(cluster.pods(labels))
    for namespace, name in pods:
        cluster.delete_pod(namespace, name)
    for namespace, name in doomed(cluster.config_maps(labels)):
        cluster.delete_config_map(namespace, name)

    deadline = time.monotonic() + _GONE_LIMIT_S
    while pods and (left := doomed(cluster.pods(labels))):
        if time.monotonic() > deadline:
            names = ", ".join(name for _, name in left)
            raise CotenantError(
                f"These pods are still there {_GONE_LIMIT_S} s after deletion: {names}"
            )
        time.sleep(0.25)
    return [name for _, name in pods]
