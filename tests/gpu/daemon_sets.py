"""The DaemonSets that the vendors' charts install, cut down to what tells them apart.

Their names, labels, selectors, tolerations and variables are the vendors'. The pods only sleep:
gpu_operator.py acts for each of them while it runs.
"""

DEPLOY = "nvidia.com/gpu.deploy.device-plugin"
DEPLOY_DISCOVERY = "nvidia.com/gpu.deploy.gpu-feature-discovery"
DEPLOY_DRA = "nvidia.com/gpu.deploy.dra-driver"
DEPLOY_MIG_MANAGER = "nvidia.com/gpu.deploy.mig-manager"
DEPLOY_TOOLKIT = "nvidia.com/gpu.deploy.container-toolkit"
SHARING_CONFIG = "nvidia.com/device-plugin.config"
HAS_NVIDIA_CARD = "feature.node.kubernetes.io/pci-10de.present"
GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
# Volcano's plugin and the DRA driver select no label by default. These are a lab's own choice.
STACK_LABELS = {
    "hami": ("gpu", "on"),
    "gpushare": ("gpushare", "true"),
    "volcano": ("volcano-vgpu", "on"),
    "dra": ("nvidia.com/dra-kubelet-plugin", "true"),
}

_TOLERATES_GPU = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
_VALIDATOR_CLAIM = "nvidia-dra-validator-gpu"
_NVIDIA_IMAGE = "nvcr.io/nvidia/k8s-device-plugin:v0.20.0"


def daemon_sets(profile, image=None):
    """Return the profile's DaemonSets by role. `image` replaces the vendors' images."""
    found = {name: _stack(name, profile) for name in profile.stacks}
    if profile.plugin not in (None, "host"):
        found["nvidia"] = _nvidia_plugin(profile)
    if profile.has_operator and profile.has_feature_discovery:
        name = "gpu-feature-discovery"
        found["discovery"] = _operand(name, DEPLOY_DISCOVERY, _container(name, _NVIDIA_IMAGE))
    if profile.has_mig_manager:
        name = "nvidia-mig-manager"
        manager = _container(
            name,
            "nvcr.io/nvidia/cloud-native/k8s-mig-manager:v0.15.0",
            WITH_REBOOT=str(profile.mig_manager_reboots).lower(),
        )
        found["mig-manager"] = _operand(name, DEPLOY_MIG_MANAGER, manager)
    if DEPLOY_TOOLKIT in profile.labels:
        found["toolkit"] = _toolkit(profile)
    if DEPLOY_DRA in profile.labels:
        found["dra-validator"] = _dra_validator()
    if "hami" in found:
        found["hami-scheduler"] = _hami_scheduler()
    if "hami" in found and profile.hami_runtime_class:
        found["hami"]["spec"]["template"]["spec"]["runtimeClassName"] = profile.hami_runtime_class
    for each in found.values():
        pod = each["spec"]["template"]["spec"]
        # Whoever installs a chart on tainted nodes gives it their tolerations.
        own = [{"key": key, "operator": "Exists"} for key in profile.taints]
        pod["tolerations"] = [*pod.get("tolerations", []), *own]
        for container in pod["containers"]:
            container["image"] = image or container["image"]
    return found


def other_objects(profile):
    """Return the ConfigMaps and claim templates that the profile's DaemonSets come with."""
    found = []
    if "volcano" in profile.stacks:
        config = f"nvidia:\n  gpuMemoryFactor: {profile.volcano_memory_factor}\n"
        metadata = {"namespace": "kube-system", "name": "volcano-vgpu-device-config"}
        data = {"device-config.yaml": config}
        found.append({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    if DEPLOY_DRA in profile.labels:
        request = {"deviceClassName": "gpu.nvidia.com", "adminAccess": True}
        found.append(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceClaimTemplate",
                "metadata": {"namespace": "gpu-operator", "name": _VALIDATOR_CLAIM},
                "spec": {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}},
            }
        )
    return found


def _hami_scheduler():
    """Return HAMi's scheduler. Its chart makes it a Deployment, and only its pod matters here."""
    labels = {"app.kubernetes.io/component": "hami-scheduler", "hami.io/webhook": "ignore"}
    container = _container("vgpu-scheduler-extender", "docker.io/projecthami/hami:v2.10.0")
    return _daemon_set("kube-system/hami-scheduler", labels, [container])


def _toolkit(profile):
    """Return the Operator's installer of the container toolkit. Its NRI plugin needs CDI too."""
    nri = {"ENABLE_NRI_PLUGIN": "true"} if profile.toolkit == "nri" else {}
    image = "nvcr.io/nvidia/k8s/container-toolkit:v1.20.0"
    container = _container("nvidia-container-toolkit-ctr", image, CDI_ENABLED="true", **nri)
    return _operand("nvidia-container-toolkit-daemonset", DEPLOY_TOOLKIT, container)


def _dra_validator():
    """Return the Operator's validator, which holds a claim with admin access on every GPU node."""
    container = _container("validator", "nvcr.io/nvidia/gpu-operator:v26.7.0")
    container["resources"] = {"claims": [{"name": "gpu"}]}
    daemon_set = _operand("nvidia-dra-validator", "nvidia.com/gpu.deploy.dra-validator", container)
    claims = [{"name": "gpu", "resourceClaimTemplateName": _VALIDATOR_CLAIM}]
    daemon_set["spec"]["template"]["spec"]["resourceClaims"] = claims
    return daemon_set


def _nvidia_plugin(profile):
    def with_sidecar(name, sidecar):
        plugin = _container(name, _NVIDIA_IMAGE, MIG_STRATEGY=profile.mig_strategy)
        follower = _container(sidecar, _NVIDIA_IMAGE, NODE_LABEL=SHARING_CONFIG)
        return [plugin, follower] if profile.has_plugin_configs else [plugin]

    if profile.plugin == "operator":
        containers = with_sidecar("nvidia-device-plugin", "config-manager")
        return _operand("nvidia-device-plugin-daemonset", DEPLOY, *containers)
    if profile.plugin == "helm":
        return _daemon_set(
            "nvidia-device-plugin/nvdp-nvidia-device-plugin",
            {"app.kubernetes.io/name": "nvidia-device-plugin"},
            with_sidecar("nvidia-device-plugin-ctr", "nvidia-device-plugin-sidecar"),
            affinity=_any_of(
                {"key": HAS_NVIDIA_CARD, "operator": "In", "values": ["true"]},
                {"key": "nvidia.com/gpu.present", "operator": "In", "values": ["true"]},
            ),
            tolerations=[_TOLERATES_GPU],
        )
    name = "nvidia-gpu-device-plugin"
    return _daemon_set(
        f"kube-system/{name}",
        {"k8s-app": name},
        [_container(name, f"gke.gcr.io/{name}")],
        affinity=_any_of({"key": GKE_ACCELERATOR, "operator": "Exists"}),
        tolerations=[{"operator": "Exists"}],
    )


def _stack(name, profile):
    gates = "".join(f"{gate}=true," for gate in profile.dra_feature_gates)
    dra_image = "registry.k8s.io/dra-driver-nvidia/dra-driver-nvidia-gpu:v0.4.1"
    path, labels, container = {
        "hami": (
            "kube-system/hami-device-plugin",
            {"app.kubernetes.io/component": "hami-device-plugin", "hami.io/webhook": "ignore"},
            _container(
                "device-plugin",
                "docker.io/projecthami/hami:v2.10.0",
                DEVICE_LIST_STRATEGY=profile.hami_device_list,
            ),
        ),
        "gpushare": (
            "kube-system/gpushare-device-plugin-ds",
            {"app": "gpushare", "component": "gpushare-device-plugin"},
            _container("gpushare", "registry.cn-hangzhou.aliyuncs.com/acs/k8s-gpushare-plugin"),
        ),
        "volcano": (
            "kube-system/volcano-device-plugin",
            {"name": "volcano-device-plugin"},
            _container("volcano-device-plugin", "docker.io/projecthami/volcano-vgpu-device-plugin"),
        ),
        "dra": (
            "dra-driver-nvidia-gpu/dra-driver-nvidia-gpu-kubelet-plugin",
            {"dra-driver-nvidia-gpu-component": "kubelet-plugin"},
            _container("gpus", dra_image, FEATURE_GATES=gates),
        ),
    }[name]
    return _daemon_set(path, labels, [container], nodeSelector=dict([STACK_LABELS[name]]))


def _operand(name, deploy_label, *containers):
    return _daemon_set(
        f"gpu-operator/{name}",
        {"app": name},
        list(containers),
        nodeSelector={deploy_label: "true"},
        tolerations=[_TOLERATES_GPU],
    )


def _container(name, image, **env):
    variables = [{"name": key, "value": value} for key, value in env.items()]
    return {"name": name, "image": image, "imagePullPolicy": "IfNotPresent", "env": variables}


def _any_of(*expressions):
    terms = {"nodeSelectorTerms": [{"matchExpressions": [each]} for each in expressions]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}


def _daemon_set(path, labels, containers, **placement):
    namespace, name = path.split("/")
    # These make a pod cheap to start and quick to stop.
    cheap = {
        "hostNetwork": True,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": containers, **placement, **cheap},
            },
        },
    }
