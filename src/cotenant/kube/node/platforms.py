"""Recognises a node's platform and GPU stack from the labels and pods that vendors put on it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cotenant.config.site import Platform
from cotenant.kube.node.plugins import DEPLOY_PREFIX
from cotenant.kube.pods import Manifest

_TITLES: dict[Platform, str] = {
    "kubernetes": "Kubernetes",
    "eks": "EKS",
    "bottlerocket": "EKS on Bottlerocket",
    "gke": "GKE",
    "aks": "AKS",
    "k3s": "k3s",
    "openshift": "OpenShift",
}

# The software that hands out a node's GPUs. A plain `operator` has CDI off, or uses the host's own
# toolkit.
Stack = Literal[
    "operator", "operator_cdi", "operator_nri", "operator_dra", "plugin", "gke", "host", "unknown"
]
_STACKS: dict[Stack, str] = {
    "operator": "the GPU Operator",
    "operator_cdi": "the GPU Operator (CDI)",
    "operator_nri": "the GPU Operator (NRI)",
    "operator_dra": "the GPU Operator (DRA)",
    "plugin": "NVIDIA's device plugin",
    "gke": "Google's device plugin",
    "host": "the host's own device plugin",
    "unknown": "neither the GPU Operator nor NVIDIA's device plugin",
}


class NodePlatform(NamedTuple):
    """A node's platform and GPU stack. As text, it reads like "EKS with the GPU Operator"."""

    platform: Platform
    stack: Stack

    def __str__(self) -> str:
        return f"{_TITLES[self.platform]} with {_STACKS[self.stack]}"


def recognise(node: Manifest, pods: Sequence[Manifest]) -> NodePlatform:
    """Return a node's platform and stack, given the pods that run on it."""
    labels = node["metadata"].get("labels", {})
    platform = _platform(labels, node.get("status", {}).get("nodeInfo", {}))
    containers = [each for pod in pods for each in pod["spec"]["containers"]]
    names = {each["name"] for each in containers}
    toolkit = {
        variable["name"]: variable.get("value")
        for each in containers
        if each["name"] == "nvidia-container-toolkit-ctr"
        for variable in each.get("env", [])
    }
    matches: dict[Stack, bool] = {
        "operator_dra": f"{DEPLOY_PREFIX}dra-driver" in labels,
        "operator_nri": toolkit.get("ENABLE_NRI_PLUGIN") == "true",
        "operator_cdi": toolkit.get("CDI_ENABLED") == "true",
        "operator": any(key.startswith(DEPLOY_PREFIX) for key in labels),
        "gke": "nvidia-gpu-device-plugin" in names,
        "plugin": any(name.startswith("nvidia-device-plugin") for name in names),
        "host": platform == "bottlerocket",
    }
    return NodePlatform(platform, next((stack for stack in matches if matches[stack]), "unknown"))


def _platform(labels: dict[str, str], info: dict[str, str]) -> Platform:
    def has_label(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in labels)

    kubelet = info.get("kubeletVersion", "")
    # OpenShift and Bottlerocket come first, since they run on the clouds too.
    matches: dict[Platform, bool] = {
        "openshift": has_label("node.openshift.io/"),
        "bottlerocket": "Bottlerocket" in info.get("osImage", "") or has_label("bottlerocket.aws/"),
        "eks": has_label("eks.amazonaws.com/") or "-eks-" in kubelet,
        "gke": has_label("cloud.google.com/gke-"),
        "aks": has_label("kubernetes.azure.com/"),
        "k3s": labels.get("node.kubernetes.io/instance-type") == "k3s" or "+k3s" in kubelet,
    }
    return next((platform for platform in matches if matches[platform]), "kubernetes")
