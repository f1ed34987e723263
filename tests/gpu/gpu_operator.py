"""Follows the node's labels, as the GPU Operator and the other plugins' DaemonSets would."""

import json
import re
import time
from typing import NamedTuple

from tests.gpu.hardware import DRIVER_VERSION, MEMORY_MIB, MIG_PROFILES, PRODUCT

DEPLOY = "nvidia.com/gpu.deploy.device-plugin"
MIG_CONFIG = "nvidia.com/mig.config"
HAMI_SPLITS = VOLCANO_SPLITS = 10

_SWITCHES = {
    "hami": ("gpu", "on"),
    "gpushare": ("gpushare", "true"),
    "volcano": ("volcano-vgpu", "on"),
    "dra": ("nvidia.com/dra-kubelet-plugin", "true"),
}
PLUGINS = {"nvidia": {DEPLOY: "true"}} | {
    name: {DEPLOY: "false", label: value} for name, (label, value) in _SWITCHES.items()
}

_SHARING_CONFIG = "nvidia.com/device-plugin.config"
_MIG_STATE = "nvidia.com/mig.config.state"
_CONDITION = "gpu-fractioning.nvidia.com/Ready"
_TOLERATED = {"node.kubernetes.io/unschedulable", "nvidia.com/gpu"}
_CHANGE_S = 1.0
_RESOURCES_PER_GPU = {
    "hami": {
        "nvidia.com/gpu": HAMI_SPLITS,
        "nvidia.com/gpumem": MEMORY_MIB,
        "nvidia.com/gpumem-percentage": 100,
        "nvidia.com/gpucores": 100,
    },
    "gpushare": {"aliyun.com/gpu-mem": MEMORY_MIB // 1024},
    "volcano": {
        "volcano.sh/vgpu-number": VOLCANO_SPLITS,
        "volcano.sh/vgpu-memory": MEMORY_MIB,
        "volcano.sh/vgpu-cores": 100,
    },
}


class Sharing(NamedTuple):
    strategy: str = "none"
    replicas: int = 1
    mig_profile: str | None = None


class GpuOperator:
    def __init__(self, cluster, driver, dra, profile):
        self._cluster, self._driver, self._dra = cluster, driver, dra
        self._profile = profile
        self.history = []
        # The plugins that are up. Only the stock plugin's Sharing says anything.
        self.running = {"nvidia": Sharing()}
        self._due = {}
        self._mig_config, self._mig_state, self._mig_due = "all-disabled", "success", None
        self._published, self._advertised = {}, set()

    def install(self):
        node = self._cluster.get(self._cluster.node_path)
        self._original_labels = node["metadata"]["labels"]
        fixed = {
            "nvidia.com/gpu.count": str(len(self._driver.uuids)),
            "nvidia.com/gpu.memory": str(MEMORY_MIB),
            "nvidia.com/cuda.driver-version.full": DRIVER_VERSION,
            "nvidia.com/cuda.driver-version.major": DRIVER_VERSION.partition(".")[0],
            "nvidia.com/mig.capable": "true",
            "nvidia.com/mps.capable": "true",
            "nvidia.com/mig.strategy": "mixed",
            MIG_CONFIG: "all-disabled",
            DEPLOY: "true",
        }
        self._seen = self._original_labels | fixed
        self._fixed = list(fixed)
        self._cluster.patch(self._cluster.node_path, {"metadata": {"labels": fixed}})
        self._patch_status(conditions=[{"type": _CONDITION, "status": "True"}])
        self._publish(node)

    def uninstall(self):
        self._dra.stop()
        switches = [label for label, _ in _SWITCHES.values()]
        labels = [*self._fixed, *self._published["labels"], *switches, _SHARING_CONFIG]
        metadata = {
            "labels": {name: self._original_labels.get(name) for name in labels},
            "annotations": dict.fromkeys(self._published["annotations"]),
        }
        self._cluster.patch(self._cluster.node_path, {"metadata": metadata})
        gone = dict.fromkeys(self._advertised)
        conditions = [{"type": _CONDITION, "$patch": "delete"}]
        self._patch_status(capacity=gone, allocatable=gone, conditions=conditions)

    def step(self, node):
        labels = node["metadata"]["labels"]
        self._record(labels)
        self._follow_mig(labels.get(MIG_CONFIG, "all-disabled"))
        self._follow_plugins(self._wanted(labels), node["spec"].get("taints", []))
        if "dra" in self.running:
            self._dra.keep_running()
        else:
            self._dra.stop()
        self._publish(node)

    def _record(self, labels):
        names = sorted({*labels, *self._seen} - set(self._published["labels"]))
        if changes := {n: labels.get(n) for n in names if labels.get(n) != self._seen.get(n)}:
            self.history.append(changes)
        self._seen = labels

    def _follow_mig(self, config):
        if config != self._mig_config:
            was_stuck = self._mig_state == "pending" and self._mig_due is None
            sticks = "mig_stuck" in self._driver.faults and not was_stuck
            self._mig_config, self._mig_state = config, "pending"
            self._mig_due = None if sticks else time.monotonic() + _CHANGE_S
        elif self._mig_due and time.monotonic() > self._mig_due:
            layouts = {"all-disabled": None} | {f"all-{name}": name for name in MIG_PROFILES}
            self._mig_state, self._mig_due = "success" if config in layouts else "failed", None
            self._driver.mig_profile = layouts.get(config, self._driver.mig_profile)

    def _wanted(self, labels):
        wanted = {
            name: Sharing()
            for name, (label, value) in _SWITCHES.items()
            if labels.get(label) == value
        }
        config = labels.get(_SHARING_CONFIG)
        shared = re.fullmatch(r"(time-slicing|mps)-([2-9]|[1-9]\d)", config or "")
        # The stock plugin fails on a configuration that does not exist.
        if (
            labels.get(DEPLOY) != "false"
            and self._mig_state != "pending"
            and (shared or not config)
        ):
            sharing = Sharing(shared[1], int(shared[2])) if shared else Sharing()
            wanted["nvidia"] = sharing._replace(mig_profile=self._driver.mig_profile)
        return wanted

    def _follow_plugins(self, wanted, taints):
        running = {name: each for name, each in self.running.items() if wanted.get(name) == each}
        is_blocked = any(t["effect"] == "NoSchedule" and t["key"] not in _TOLERATED for t in taints)
        now = time.monotonic()
        starting = set() if is_blocked else set(wanted) - set(running)
        self._due = {name: self._due.get(name, now + _CHANGE_S) for name in starting}
        self.running = running | {name: wanted[name] for name in starting if now > self._due[name]}

    def _publish(self, node):
        metadata = self._metadata()
        if metadata != self._published:
            self._cluster.patch(self._cluster.node_path, {"metadata": metadata})
            self._published = metadata
        # The kubelet keeps a resource, at zero, after its plugin has gone.
        counts = dict.fromkeys(self._advertised, 0) | self._resources()
        self._advertised = set(counts)
        resources = {name: str(count) for name, count in counts.items()}
        if not resources.items() <= node["status"]["allocatable"].items():
            self._patch_status(capacity=resources, allocatable=resources)

    def _resources(self):
        per_gpu = {}
        for name in self.running:
            per_gpu |= _RESOURCES_PER_GPU.get(name, {})
        # Beside HAMi's plugin the stock one wins, so that forgetting to stop it is noticed.
        if stock := self.running.get("nvidia"):
            per_gpu["nvidia.com/gpu"] = 0 if stock.mig_profile else stock.replicas
            if profile := stock.mig_profile:
                per_gpu[f"nvidia.com/mig-{profile}"] = MIG_PROFILES[profile].per_gpu
        return {name: count * len(self._driver.uuids) for name, count in per_gpu.items()}

    def _metadata(self):
        stock = self.running.get("nvidia", Sharing())
        suffix = "-SHARED" if stock.replicas > 1 else ""
        card = {"count": HAMI_SPLITS, "devmem": MEMORY_MIB, "devcore": 100, "type": PRODUCT}
        cards = [{"id": uuid, **card, "numa": 0, "health": True} for uuid in self._driver.uuids]
        return {
            "labels": {
                "nvidia.com/gpu.product": PRODUCT.replace(" ", "-") + suffix,
                "nvidia.com/gpu.sharing-strategy": stock.strategy,
                "nvidia.com/gpu.replicas": str(stock.replicas),
                _MIG_STATE: self._mig_state,
            },
            "annotations": {
                "hami.io/node-nvidia-register": json.dumps(cards)
                if "hami" in self.running
                else None
            },
        }

    def _patch_status(self, **status):
        self._cluster.patch(f"{self._cluster.node_path}/status", {"status": status})
