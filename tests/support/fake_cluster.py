"""An in-memory `Cluster` with leases, pods and config maps.

Like the API server, it rejects a write to a lease whose resourceVersion is out of date.
"""

import copy
import itertools

from cotenant.kube.client import ConflictError


class FakeCluster:
    def __init__(self):
        self.leases, self.pod_objects, self.config_map_objects = {}, [], []
        self._versions = itertools.count(1)

    def lease(self, namespace, name):
        return copy.deepcopy(self.leases.get((namespace, name)))

    def write_lease(self, lease):
        key = self._check_version(lease)
        version = {"resourceVersion": str(next(self._versions))}
        self.leases[key] = lease | {"metadata": lease["metadata"] | version}

    def delete_lease(self, lease):
        del self.leases[self._check_version(lease)]

    def pods(self, labels):
        return _labelled(self.pod_objects, labels)

    def config_maps(self, labels, namespace=None):
        return _labelled(self.config_map_objects, labels)

    def delete_pod(self, namespace, name):
        self.pod_objects = _without(self.pod_objects, name)

    def delete_config_map(self, namespace, name):
        self.config_map_objects = _without(self.config_map_objects, name)

    def _check_version(self, lease):
        key = lease["metadata"]["namespace"], lease["metadata"]["name"]
        stored = self.leases.get(key, {"metadata": {}})
        if stored["metadata"].get("resourceVersion") != lease["metadata"].get("resourceVersion"):
            raise ConflictError("changed")
        return key


def _labelled(objects, labels):
    return [each for each in objects if labels.items() <= each["metadata"]["labels"].items()]


def _without(objects, name):
    return [each for each in objects if each["metadata"]["name"] != name]
