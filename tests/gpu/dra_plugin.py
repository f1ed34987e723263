"""Plays NVIDIA's DRA driver 0.4.1: a ResourceSlice, and a plugin that sets the compute mode."""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.gpu.hardware import DEFAULT_COMPUTE_MODE, EXCLUSIVE_PROCESS
from tests.gpu.installed import DRA_DRIVER

_SLICES = "/apis/resource.k8s.io/v1/resourceslices"


class DraPlugin:
    def __init__(self, cluster, uuids):
        self._cluster, self._uuids = cluster, uuids
        self._slice = f"{cluster.node_name}-{DRA_DRIVER}"
        self._server, self._prepared = None, {}
        self._is_registered = self._is_published = False

    def keep_running(self, driver, feature_gates):
        self._driver, self._feature_gates = driver, feature_gates
        if self._server is None:
            self._serve()
        # Publish only after registration, or a pod could be scheduled that the kubelet cannot yet
        # prepare.
        if self._is_registered and not self._is_published:
            self._cluster.apply(_SLICES, self._resource_slice())
            self._is_published = True

    def stop(self):
        if self._server is not None:
            self._server.stop(grace=None).wait()
            os.close(self._registry)
            self._server, self._is_registered, self._is_published = None, False, False
            self._cluster.delete(f"{_SLICES}/{self._slice}")

    def _serve(self):
        services = {
            "pluginregistration.Registration": {
                "GetInfo": _plugin_info,
                "NotifyRegistrationStatus": self._note_registration,
            },
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
                "NodePrepareResources": self._prepare,
                "NodeUnprepareResources": self._unprepare,
            },
        }
        handlers = [
            grpc.method_handlers_generic_handler(
                service, {name: grpc.unary_unary_rpc_method_handler(f) for name, f in calls.items()}
            )
            for service, calls in services.items()
        ]
        self._server = grpc.server(ThreadPoolExecutor(2), handlers)
        # Bind through a descriptor, since the folder's path may be too long for a socket.
        self._registry = os.open(self._cluster.kubelet_folder / "plugins_registry", os.O_PATH)
        self._server.add_insecure_port(f"unix:/proc/self/fd/{self._registry}/{DRA_DRIVER}.sock")
        self._server.start()

    def _prepare(self, request, _):
        for namespace, uid, name in _claims(request):
            claims = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"
            devices = self._cluster.get(f"{claims}/{name}")["status"]["allocation"]["devices"]
            settings = [each["opaque"]["parameters"] for each in devices.get("config", [])]
            if any(each.get("sharing", {}).get("strategy") == "MPS" for each in settings):
                gpus = [self._uuids[int(each["device"][4:])] for each in devices["results"]]
                self._prepared[uid] = gpus
                self._driver.compute_modes.update(dict.fromkeys(gpus, EXCLUSIVE_PROCESS))
        return _accept_claims(request)

    def _unprepare(self, request, _):
        for _, uid, _ in _claims(request):
            gpus = self._prepared.pop(uid, [])
            # Only its reset of time-slicing puts the compute mode back.
            if "TimeSlicingSettings" in self._feature_gates:
                self._driver.compute_modes.update(dict.fromkeys(gpus, DEFAULT_COMPUTE_MODE))
        return _accept_claims(request)

    def _note_registration(self, request, _):
        self._is_registered = request.startswith(b"\x08\x01")  # Field 1 is true.
        return b""

    def _resource_slice(self):
        card = self._driver.card
        devices = [
            {
                "name": f"gpu-{index}",
                "attributes": {
                    name: {"string": text}
                    for name, text in {
                        "type": "gpu",
                        "uuid": uuid,
                        "productName": card.product,
                    }.items()
                },
                "capacity": {"memory": {"value": f"{card.memory_mib}Mi"}},
            }
            for index, uuid in enumerate(self._uuids)
        ]
        node = self._cluster.node_name
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": self._slice},
            "spec": {"driver": DRA_DRIVER, "nodeName": node, "pool": pool, "devices": devices},
        }


def _plugin_info(*_):
    """Return the plugin's type, name and version.

    No endpoint is given, so the kubelet uses this same socket.
    """
    return _field(1, b"DRAPlugin") + _field(2, DRA_DRIVER.encode()) + _field(4, b"v1.DRAPlugin")


def _claims(request):
    """Return each claim's namespace, UID and name."""
    return [[text.decode() for _, text in sorted(_fields(claim))] for _, claim in _fields(request)]


def _accept_claims(request):
    """Return a reply with an empty result, which means success, under each claim's UID."""
    uids = [dict(_fields(claim))[2] for _, claim in _fields(request)]
    return b"".join(_field(1, _field(1, uid) + _field(2, b"")) for uid in uids)


def _field(number, content):
    """Encode a length-delimited protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


def _fields(message):
    """Yield the number and content of each field of a protobuf message.

    All fields must be length-delimited, and under 16 KiB.
    """
    while message:
        tag, size, message = message[0], message[1], message[2:]
        if size > 127:
            size, message = size - 128 + (message[0] << 7), message[1:]
        yield tag >> 3, message[:size]
        message = message[size:]
