"""Finds the pods of others that use a node's GPUs, under any sharing stack."""

from kubernetes.utils import parse_quantity

from cotenant.cluster.api import Cluster, RefusedError
from cotenant.cluster.naming import RUN_LABEL
from cotenant.cluster.node_facts import GPU_RESOURCES
from cotenant.cluster.pod_base import Manifest

# KAI's stand-in for fraction pods, which count themselves, and the GPU Operator's own self-test.
_HELPER_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_HELPER_APPS = ("nvidia-device-plugin-validator", "nvidia-cuda-validator")
_DRA_DRIVER = "gpu.nvidia.com"


def foreign_gpu_pods(cluster: Cluster, node: str) -> list[str]:
    return [
        f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
        for pod in cluster.pods_on(node)
        if _is_someones_work(pod) and (_uses_gpu(pod) or _claims_gpu(cluster, pod))
    ]


def _is_someones_work(pod: Manifest) -> bool:
    labels = pod["metadata"].get("labels", {})
    return (
        pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        and RUN_LABEL not in labels
        and pod["metadata"]["namespace"] not in _HELPER_NAMESPACES
        and labels.get("app") not in _HELPER_APPS
    )


def _uses_gpu(pod: Manifest) -> bool:
    spec, metadata = pod["spec"], pod["metadata"]
    containers = [*spec["containers"], *spec.get("initContainers", [])]
    asks = any(
        name.startswith(GPU_RESOURCES) and parse_quantity(amount) > 0
        for container in containers
        for name, amount in container.get("resources", {}).get("limits", {}).items()
    )
    fraction = any(
        key in ("gpu-fraction", "gpu-memory") or key.startswith("nvidia.com/container.")
        for key in metadata.get("annotations", {})
    )
    # Plugins and exporters see every GPU in this way too, but run nothing on them.
    by_nri = any(key.startswith("nvidia.cdi.k8s.io/") for key in metadata.get("annotations", {}))
    by_variable = any(
        each["name"] == "NVIDIA_VISIBLE_DEVICES"
        and ("valueFrom" in each or each.get("value", "") not in ("", "void", "none"))
        for container in containers
        for each in container.get("env", [])
    )
    return asks or fraction or ((by_nri or by_variable) and not _is_daemon(pod))


def _claims_gpu(cluster: Cluster, pod: Manifest) -> bool:
    """Return whether one of the pod's claims reserves a GPU. A monitor's admin access does not."""
    claims = [
        *pod["spec"].get("resourceClaims", []),
        *pod["status"].get("resourceClaimStatuses", []),
    ]
    for name in {each["resourceClaimName"] for each in claims if each.get("resourceClaimName")}:
        try:
            claim = cluster.resource_claim(pod["metadata"]["namespace"], name) or {}
        except RefusedError:
            return not _is_daemon(pod)
        devices = claim.get("status", {}).get("allocation", {}).get("devices", {})
        results = devices.get("results", [])
        if any(each["driver"] == _DRA_DRIVER and not each.get("adminAccess") for each in results):
            return True
    return False


def _is_daemon(pod: Manifest) -> bool:
    return any(each["kind"] == "DaemonSet" for each in pod["metadata"].get("ownerReferences", []))
