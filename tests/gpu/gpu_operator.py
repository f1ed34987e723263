"""Acts for the GPU Operator, and for each device plugin while that plugin's pod runs.

Kubernetes itself starts and stops the pods, from the DaemonSets of daemon_sets.py.
"""

import json
import re
import time
from typing import NamedTuple

from cotenant.stack.node.layout import IMAGE
from tests.gpu.daemon_sets import (
    DEPLOY,
    DEPLOY_DISCOVERY,
    DEPLOY_DRA,
    DEPLOY_MIG_MANAGER,
    GKE_ACCELERATOR,
    HAS_NVIDIA_CARD,
    SHARING_CONFIG,
    STACK_LABELS,
    daemon_sets,
    other_objects,
)
from tests.gpu.hardware import DEFAULT_COMPUTE_MODE, EXCLUSIVE_PROCESS
from tests.gpu.mig_manager import MIG_CONFIG, MIG_OFF, MigManager

HAMI_SPLITS = VOLCANO_SPLITS = 10
PLUGINS = {"nvidia": {DEPLOY: "true"}} | {
    name: {DEPLOY: "false", label: value} for name, (label, value) in STACK_LABELS.items()
}

_GPU = "nvidia.com/gpu"
_CONDITION = "gpu-fractioning.nvidia.com/Ready"
_HAMI_REGISTER = "hami.io/node-nvidia-register"
# These two listen on one socket file, which each deletes when it starts and when it stops.
_SHARE_A_SOCKET = {"nvidia", "hami"}
_VOLCANO_MOST_UNITS = 60_000
_INSTALL_LIMIT_S = 180


class Sharing(NamedTuple):
    strategy: str = "none"
    replicas: int = 1
    mig_profile: str | None = None


class GpuOperator:
    def __init__(self, cluster, driver, dra, profile, image=IMAGE, clock=time):
        self._cluster, self._driver, self._dra, self._clock = cluster, driver, dra, clock
        self.profile = profile
        self._daemon_sets = daemon_sets(profile, image)
        self._objects = [*other_objects(profile), *self._daemon_sets.values()]
        # The labels that others have changed, one dict for each change.
        self.history = []
        # The plugins that the kubelet has registered. Only NVIDIA's has settings.
        self.running = {}
        self.mig_manager = MigManager(driver, profile, self._set_labels, clock.monotonic)
        self._started, self._advertised, self._seen = {}, {}, {}
        self._is_settled = False

    @property
    def _card(self):
        return self._driver.card

    def install(self):
        """Install the profile's DaemonSets, and return once their pods on the node are ready."""
        self._original_labels = self._cluster.get(self._cluster.node_path)["metadata"]["labels"]
        self._seen, self._written = dict(self._original_labels), set()
        self._set_labels(self._first_labels())
        if self.profile.has_kai:
            self._patch_status(conditions=[{"type": _CONDITION, "status": "True"}])
        for each in self._daemon_sets.values():
            admin = {"resource.kubernetes.io/admin-access": "true"}
            name = each["metadata"]["namespace"]
            namespace = {"name": name, "labels": admin if name == "gpu-operator" else {}}
            self._cluster.apply(
                "/api/v1/namespaces",
                {"apiVersion": "v1", "kind": "Namespace", "metadata": namespace},
            )
        for each in self._objects:
            self._cluster.apply(_collection(each), each)
        deadline = self._clock.monotonic() + _INSTALL_LIMIT_S
        while not self._is_settled:
            assert self._clock.monotonic() < deadline, f"The pods did not start: {self._pods()}"
            self._clock.sleep(0.2)
            self.step(self._cluster.get(self._cluster.node_path))

    def uninstall(self):
        for each in self._objects:
            self._cluster.delete(f"{_collection(each)}/{each['metadata']['name']}")
        # The kubelet needs the DRA driver to take a claim's devices back.
        deadline = self._clock.monotonic() + _INSTALL_LIMIT_S
        while "dra-validator" in self._pods() and self._clock.monotonic() < deadline:
            self._clock.sleep(0.2)
        self._dra.stop()
        for pod in self._pods().values():
            path = "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])
            self._cluster.delete(f"{path}?gracePeriodSeconds=0")
        labels = [*self._written, *(label for label, _ in STACK_LABELS.values()), SHARING_CONFIG]
        metadata = {
            "labels": {name: self._original_labels.get(name) for name in labels},
            "annotations": {_HAMI_REGISTER: None},
        }
        self._cluster.patch(self._cluster.node_path, {"metadata": metadata})
        gone = dict.fromkeys(self._advertised)
        conditions = [{"type": _CONDITION, "$patch": "delete"}]
        self._patch_status(capacity=gone, allocatable=gone, conditions=conditions)

    def step(self, node):
        """Bring the node's labels, plugins and resources in line with the pods that run now."""
        labels = node["metadata"]["labels"]
        self._record(labels)
        self._set_labels({k: v for k, v in self._operator_labels().items() if not labels.get(k)})
        pods = self._pods()
        ready = {role for role, pod in pods.items() if _is_ready(pod)}
        if "mig-manager" in ready:
            self.mig_manager.step(labels, set(pods))
        sharing = self._sharing(labels)
        self._follow_plugins(pods, ready, sharing)
        if "dra" in self.running:
            self._dra.keep_running(self._driver, self.profile.dra_feature_gates)
        else:
            self._dra.stop()
        discovers = "discovery" in ready or "discovery" not in self._daemon_sets
        if self.profile.has_feature_discovery and discovers and sharing:
            self._set_labels(self._discovered_labels(sharing))
        self._register_with_hami(node)
        self._advertise(node)
        selected = {
            role
            for role, each in self._daemon_sets.items()
            if each["spec"]["template"]["spec"].get("nodeSelector", {}).items() <= labels.items()
        }
        self._is_settled = selected <= ready and self.mig_manager.is_idle

    def _first_labels(self):
        labels = self._operator_labels()
        if self.profile.has_operator or self.profile.plugin == "helm":
            labels[HAS_NVIDIA_CARD] = "true"
        if self.profile.plugin == "gke":
            labels[GKE_ACCELERATOR] = "nvidia-tesla-a100"
        return labels | self.profile.labels

    def _operator_labels(self):
        """Return what the Operator puts on a node that lacks it, whichever operands are enabled."""
        labels = {}
        if DEPLOY_DRA in self.profile.labels:
            operands = ("present", "deploy.driver", "deploy.dra-validator")
            return {f"{_GPU}.{name}": "true" for name in operands}
        if self.profile.has_operator:
            labels |= dict.fromkeys((f"{_GPU}.present", DEPLOY, DEPLOY_DISCOVERY), "true")
        if self.profile.has_operator or self.profile.has_mig_manager:
            labels[DEPLOY_MIG_MANAGER] = "true"
        return labels | ({MIG_CONFIG: MIG_OFF} if self.profile.has_mig_manager else {})

    def _record(self, labels):
        names = sorted({*labels, *self._seen})
        if changes := {n: labels.get(n) for n in names if labels.get(n) != self._seen.get(n)}:
            self.history.append(changes)
        self._seen = dict(labels)

    def _set_labels(self, labels):
        if changes := {key: value for key, value in labels.items() if self._seen.get(key) != value}:
            self._cluster.patch(self._cluster.node_path, {"metadata": {"labels": changes}})
            self._seen |= changes
            self._written |= set(changes)

    def _pods(self):
        """Return the node's pod of each DaemonSet, by role, including pods that are terminating."""
        roles = {each["metadata"]["name"]: role for role, each in self._daemon_sets.items()}
        here = f"/api/v1/pods?fieldSelector=spec.nodeName={self._cluster.node_name}"
        return {
            roles[owner["name"]]: pod
            for pod in self._cluster.get(here)["items"]
            for owner in pod["metadata"].get("ownerReferences", [])
            if owner["name"] in roles
        }

    def _sharing(self, labels):
        """Return the stock plugin's settings, or None if the node names a config that it lacks."""
        follows = self.profile.has_plugin_configs and self.profile.plugin in ("operator", "helm")
        config = labels.get(SHARING_CONFIG) if follows else None
        shared = re.fullmatch(r"(time-slicing|mps)-([2-9]|[1-9]\d)", config or "")
        if config and not shared:
            return None
        sharing = Sharing(shared[1], int(shared[2])) if shared else Sharing()
        return sharing._replace(mig_profile=self._driver.mig_profile)

    def _follow_plugins(self, pods, ready, sharing):
        up = {name: (pods[name]["metadata"]["uid"], Sharing()) for name in ready & set(PLUGINS)}
        if self.profile.plugin == "host":
            up["nvidia"] = ("host", Sharing())
        # Under the Operator's CDI, only NVIDIA's runtime gives HAMi's plugin the driver.
        if self.profile.toolkit == "cdi" and not self.profile.hami_runtime_class:
            up.pop("hami", None)
        if "nvidia" in up:
            # The plugin's MPS daemon runs only where feature discovery has set mps.capable.
            if not sharing or (
                sharing.strategy == "mps" and not self.profile.has_feature_discovery
            ):
                del up["nvidia"]
            else:
                up["nvidia"] = (up["nvidia"][0], sharing)
        stopped = {name for name in self._started if up.get(name) != self._started[name]}
        started = sorted(name for name in up if up[name] != self._started.get(name))
        # A plugin registers only when it starts, so one that has lost the socket stays
        # unregistered.
        lost = stopped | (_SHARE_A_SOCKET if _SHARE_A_SOCKET & {*stopped, *started} else set())
        running = {name: each for name, each in self.running.items() if name not in lost}
        if set(started) >= _SHARE_A_SOCKET:
            started.remove("hami")
        was_mps = self._runs_mps
        self.running, self._started = running | {name: up[name][1] for name in started}, up

        if self._runs_mps != was_mps:
            mode = EXCLUSIVE_PROCESS if self._runs_mps else DEFAULT_COMPUTE_MODE
            self._driver.compute_modes.update(dict.fromkeys(self._driver.uuids, mode))

    @property
    def _runs_mps(self):
        return self.running.get("nvidia", Sharing()).strategy == "mps"

    def _discovered_labels(self, sharing):
        is_single = sharing.mig_profile and self.profile.mig_strategy == "single"
        product = self._card.product.replace(" ", "-") + (
            f"-MIG-{sharing.mig_profile}" if is_single else ""
        )
        mig = self._card.mig_profiles[sharing.mig_profile] if is_single else None
        return {
            f"{_GPU}.product": product + ("-SHARED" if sharing.replicas > 1 else ""),
            f"{_GPU}.count": str(len(self._driver.uuids) * (mig.per_gpu if mig else 1)),
            f"{_GPU}.memory": str(mig.memory_mib if mig else self._card.memory_mib),
            f"{_GPU}.sharing-strategy": sharing.strategy,
            f"{_GPU}.replicas": str(sharing.replicas),
            "nvidia.com/cuda.driver-version.full": self._driver.version,
            "nvidia.com/cuda.driver-version.major": self._driver.version.partition(".")[0],
            "nvidia.com/mig.capable": "true",
            "nvidia.com/mig.strategy": self.profile.mig_strategy,
            "nvidia.com/mps.capable": str(sharing.strategy == "mps").lower(),
        }

    def _register_with_hami(self, node):
        """Write HAMi's annotation, which stays on the node after its plugin has gone."""
        if "hami" in self._started and _HAMI_REGISTER not in node["metadata"].get(
            "annotations", {}
        ):
            card = {
                "count": HAMI_SPLITS,
                "devmem": self._card.memory_mib,
                "devcore": 100,
                "type": self._card.product,
            }
            cards = [{"id": uuid, **card, "numa": 0, "health": True} for uuid in self._driver.uuids]
            metadata = {"annotations": {_HAMI_REGISTER: json.dumps(cards)}}
            self._cluster.patch(self._cluster.node_path, {"metadata": metadata})

    def _advertise(self, node):
        # The kubelet keeps a resource, at zero, after its plugin has gone.
        self._advertised = dict.fromkeys(self._advertised, 0) | self._resources()
        # gpushare's plugin writes this into the status itself, and nothing ever takes it out.
        if "aliyun.com/gpu-mem" in self._advertised:
            self._advertised["aliyun.com/gpu-count"] = len(self._driver.uuids)
        resources = {name: str(count) for name, count in self._advertised.items()}
        if not resources.items() <= node["status"]["allocatable"].items():
            self._patch_status(capacity=resources, allocatable=resources)

    def _resources(self):
        per_gpu = {}
        if "hami" in self.running:
            per_gpu |= {
                _GPU: HAMI_SPLITS,
                # HAMi's scheduler counts these itself. Here the default scheduler stands in for it.
                f"{_GPU}mem": self._card.memory_mib,
                f"{_GPU}mem-percentage": 100,
                f"{_GPU}cores": 100,
            }
        if "gpushare" in self.running:
            per_gpu["aliyun.com/gpu-mem"] = self._card.memory_mib // 1024
        if "volcano" in self.running:
            # Each unit is a device, and the kubelet drops a list that is too long.
            units = self._card.memory_mib // self.profile.volcano_memory_factor
            fits = units * len(self._driver.uuids) <= _VOLCANO_MOST_UNITS
            per_gpu |= {
                "volcano.sh/vgpu-number": VOLCANO_SPLITS,
                "volcano.sh/vgpu-memory": units if fits else 0,
                "volcano.sh/vgpu-cores": 100,
            }
        if stock := self.running.get("nvidia"):
            per_gpu[_GPU] = stock.replicas
            if (profile := stock.mig_profile) and self.profile.mig_strategy != "none":
                name = (
                    _GPU if self.profile.mig_strategy == "single" else f"nvidia.com/mig-{profile}"
                )
                per_gpu |= {_GPU: 0} | {name: self._card.mig_profiles[profile].per_gpu}
        return {name: count * len(self._driver.uuids) for name, count in per_gpu.items()}

    def _patch_status(self, **status):
        self._cluster.patch(f"{self._cluster.node_path}/status", {"status": status})


def _collection(manifest):
    root = "/api/v1" if manifest["apiVersion"] == "v1" else f"/apis/{manifest['apiVersion']}"
    return f"{root}/namespaces/{manifest['metadata']['namespace']}/{manifest['kind'].lower()}s"


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
