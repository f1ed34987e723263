"""Work out how many GPUs a node has, and as which devices it offers them to pods.

Where labels do not give the count, it comes from a table of the clouds' machine types. Types that
have only a part of one GPU are not in that table.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from cotenant.config.quantities import ONE, amounts
from cotenant.planning.stranded.devices import (
    DRA,
    GPU,
    GPUSHARE,
    KAI,
    MIG_PROFILE,
    Device,
    Notes,
    NotUnderstoodError,
    gpus_for_instances,
    instance_size,
    is_gpu_resource,
    model_name,
    whole_gpus,
)
from cotenant.planning.stranded.dra import IMPLICIT_RESOURCES, Dra
from cotenant.planning.stranded.objects import Node
from cotenant.planning.stranded.vgpu import (
    HAMI_SCHEDULER,
    VGPU_SCHEDULERS,
    VgpuScheduler,
    registered_devices,
    registered_gpus,
)

_INSTANCE_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")

_AWS_SMALL = {"xlarge": 1, "2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "16xlarge": 1}
_AWS_G5 = _AWS_SMALL | {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
_AWS_G7 = {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}
_GOOGLE_A = {"1": 1, "2": 2, "4": 4, "8": 8, "16": 16}
_GOOGLE_G2 = {"4": 1, "8": 1, "12": 1, "16": 1, "24": 2, "32": 1, "48": 4, "96": 8}
# Each family's pattern, whose group is the size, with its model and the GPUs of each size.
_FAMILIES: dict[str, tuple[str, Mapping[str, int]]] = {
    r"g4dn\.(\w+)": ("t4", _AWS_SMALL | {"12xlarge": 4, "metal": 8}),
    r"g5\.(\w+)": ("a10g", _AWS_G5),
    r"g5g\.(\w+)": ("t4g", _AWS_SMALL | {"16xlarge": 2, "metal": 2}),
    r"gr?6\.(\w+)": ("l4", _AWS_G5),
    r"g6e\.(\w+)": ("l40s", _AWS_G5),
    r"g7\.(\w+)": ("rtx-pro-4500", _AWS_G7),
    r"g7e\.(\w+)": ("rtx-pro-server-6000", _AWS_G7),
    r"p3(?:dn)?\.(\w+)": ("v100", {"2xlarge": 1, "8xlarge": 4, "16xlarge": 8, "24xlarge": 8}),
    r"p4de?\.(\w+)": ("a100", {"24xlarge": 8}),
    r"p5\.(\w+)": ("h100", {"4xlarge": 1, "48xlarge": 8}),
    r"p5en?\.(\w+)": ("h200", {"48xlarge": 8}),
    r"p6-b200\.(\w+)": ("b200", {"48xlarge": 8}),
    r"p6-b300\.(\w+)": ("b300", {"48xlarge": 8}),
    r"a2-(?:high|mega)gpu-(\d+)g": ("nvidia-tesla-a100", _GOOGLE_A),
    r"a2-ultragpu-(\d+)g": ("nvidia-a100-80gb", _GOOGLE_A),
    r"a3-highgpu-(\d+)g": ("nvidia-h100-80gb", _GOOGLE_A),
    r"a3-megagpu-(\d+)g": ("nvidia-h100-mega-80gb", _GOOGLE_A),
    r"a3-ultragpu-(\d+)g": ("nvidia-h200-141gb", _GOOGLE_A),
    r"a4-highgpu-(\d+)g": ("nvidia-b200", _GOOGLE_A),
    r"g2-standard-(\d+)": ("nvidia-l4", _GOOGLE_G2),
    r"standard_nc(\d+)r?s_v3": ("V100", {"6": 1, "12": 2, "24": 4}),
    r"standard_nd(\d+)rs_v2": ("V100", {"40": 8}),
    r"standard_nc(\d+)as_t4_v3": ("T4", {"4": 1, "8": 1, "16": 1, "64": 4}),
    r"standard_nv(\d+)adm?s_a10_v5": ("A10", {"36": 1, "72": 2}),
    r"standard_nc(\d+)ads_a100_v4": ("A100", {"24": 1, "48": 2, "96": 4}),
    r"standard_nd(\d+)(?:asr|amsr_a100)_v4": ("A100", {"96": 8}),
    r"standard_nc(\d+)adi?s_h100_v5": ("H100", {"40": 1, "80": 2}),
    r"standard_nd(\d+)isr_h100_v5": ("H100", {"96": 8}),
    r"standard_nd(\d+)isr_h200_v5": ("H200", {"96": 8}),
}

GPUSHARE_MEMORY, GPUSHARE_COUNT = "aliyun.com/gpu-mem", "aliyun.com/gpu-count"
PLUGIN_RESOURCE = re.compile(rf"nvidia\.com/(?:gpu|mig-({MIG_PROFILE}))(\.shared)?")
PRODUCT_LABELS = (
    f"{GPU}.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "aliyun.accelerator/nvidia_name",
)
# The clouds' labels for a machine's physical GPUs, each with its label for their maker.
_CLOUD_COUNTS = {
    "karpenter.k8s.aws/instance-gpu-count": "karpenter.k8s.aws/instance-gpu-manufacturer",
    "eks.amazonaws.com/instance-gpu-count": "eks.amazonaws.com/instance-gpu-manufacturer",
    "karpenter.azure.com/sku-gpu-count": "karpenter.azure.com/sku-gpu-manufacturer",
    "aliyun.accelerator/nvidia_count": "aliyun.accelerator/xpu_type",
}
_GKE_COUNT = "cloud.google.com/gke-accelerator-count"
_GKE_REPLICAS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_GKE_PROFILE = "cloud.google.com/gke-gpu-partition-size"
_PRODUCT = re.compile(rf"(.*?)(?:-MIG-({MIG_PROFILE}|INVALID))?(-SHARED)?", re.DOTALL)
_MOST_DEVICES = 4096
_MOST_GPUS = 16
_STRATEGY_LABELS = (f"{GPU}.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy")
# Each of these labels, unless it has the value given here, shows that GPUs may be divided.
_SIGNS_OF_SHARING = {
    **dict.fromkeys(_STRATEGY_LABELS, "none"),
    "nvidia.com/device-plugin.config": "",
    "nvidia.com/mps.capable": "false",
    "nvidia.com/mig.config": "all-disabled",
    "kubernetes.azure.com/gpu-instance-profile": "",
}
_HAMI_HANDSHAKES = ("hami.io/node-handshake", "4pd.io/node-handshake")
_OTHER_KNOWN_RESOURCES = {
    GPUSHARE_MEMORY,
    GPUSHARE_COUNT,
    *(name for scheduler in VGPU_SCHEDULERS for name in scheduler.resources),
}


class Machine(NamedTuple):
    """The NVIDIA GPUs of a cloud machine type."""

    gpus: int = 0
    # The GPU model, as the cloud's own label would name it.
    model: str = ""


def _machine_of(labels: Mapping[str, str]) -> Machine:
    """Return the GPU count and model of a node's cloud instance type. The count is 0 if unknown."""
    return _machine(next((labels[key] for key in _INSTANCE_TYPE_LABELS if key in labels), ""))


@lru_cache(maxsize=256)
def _machine(instance_type: str) -> Machine:
    # SageMaker's types are EC2's with a prefix.
    name = instance_type.lower().removeprefix("ml.")
    for pattern, (model, sizes) in _FAMILIES.items():
        if (found := re.fullmatch(pattern, name)) and found[1] in sizes:
            return Machine(sizes[found[1]], model)
    return Machine()


class Offer(NamedTuple):
    """A node's number of physical GPUs, the devices that it offers, and its sharing mode."""

    gpus: int
    devices: list[Device]
    mode: str


def is_understood(resource: str) -> bool:
    """Tell whether the analysis knows what a GPU resource of this name means."""
    is_named = resource in _OTHER_KNOWN_RESOURCES or resource in IMPLICIT_RESOURCES
    return is_named or bool(PLUGIN_RESOURCE.fullmatch(resource))


class NodeReader:
    """Reads a node's GPUs from its resources, labels and annotations."""

    def __init__(self, node: Node, notes: Notes, has_sharing_pods: bool = False) -> None:
        self._node, self._notes, self._labels = node, notes, node.metadata.labels
        self._machine = _machine_of(self._labels)
        self._allocatable = _counts(amounts(node.status.allocatable))
        # The kubelet leaves an unhealthy device in the capacity.
        self._capacity = _counts(amounts(node.status.capacity) | amounts(node.status.allocatable))
        named = next(
            (self._labels[key] for key in PRODUCT_LABELS if key in self._labels),
            self._machine.model,
        )
        found = _PRODUCT.fullmatch(named)
        assert found
        self.product: str = found[1]
        # The profile is set under MIG's single strategy, where the labels describe instances.
        self._profile = found[2] or self._labels.get(_GKE_PROFILE, "")
        self._may_be_shared = (
            has_sharing_pods
            or bool(found[3])
            or any(key in node.metadata.annotations for key in _HAMI_HANDSHAKES)
            or any(self._labels.get(key, off) != off for key, off in _SIGNS_OF_SHARING.items())
        )

    @property
    def labelled_gpus(self) -> int:
        """The number of physical GPUs, or 0 if the labels do not say."""
        return self._gpus_by_cloud() or (0 if self._profile else self._number_label(f"{GPU}.count"))

    def known_gpus(self, dra: Dra) -> int:
        """Return the highest count of physical GPUs by labels, DRA, HAMi or Volcano, or 0."""
        listed = (registered_gpus(self._node, scheduler) for scheduler in VGPU_SCHEDULERS)
        return max(self.labelled_gpus, dra.gpus(self._node.metadata.name), *listed)

    def _gpus_by_cloud(self) -> int:
        """Return the number of GPUs by the cloud's labels or the machine type, or 0."""
        # GKE counts TPUs with the same label.
        if self._number_label(_GKE_COUNT) and "cloud.google.com/gke-accelerator" in self._labels:
            return self._number_label(_GKE_COUNT)
        labelled = max(
            self._number_label(count)
            if self._labels.get(maker, "nvidia").lower() == "nvidia"
            else 0
            for count, maker in _CLOUD_COUNTS.items()
        )
        return labelled or self._machine.gpus

    @property
    def foreign_resources(self) -> list[str]:
        """The node's accelerator resources that the analysis does not understand."""
        return [name for name in self._allocatable if not is_understood(name)]

    def offer(self, dra: Dra) -> Offer:
        """Return the node's GPU count, the devices that pods can get, and its sharing mode.

        Raises NotUnderstoodError if that is ambiguous, as when two plugins offer its GPUs at once.
        """
        name = self._node.metadata.name
        vgpus = {scheduler: self._vgpus(scheduler) for scheduler in VGPU_SCHEDULERS}
        offers = [
            *(
                Offer(len(devices), devices, scheduler.mechanism)
                for scheduler, devices in vgpus.items()
            ),
            Offer(dra.gpus(name), dra.devices(self._node), DRA),
            self._gpushare(),
            *([] if vgpus[HAMI_SCHEDULER] else [self._plugin_offer()]),
        ]
        offers = [found for found in offers if found.devices]
        # A plugin that has stopped leaves its annotation, and for a while its capacity.
        running = [found for found in offers if any(device.is_healthy for device in found.devices)]
        if len(running) > 1:
            modes = " and ".join(found.mode for found in running)
            raise NotUnderstoodError(f"GPUs offered in two ways at once, {modes}")
        if not offers:
            return Offer(self.labelled_gpus, [], "none")
        offer = (running or offers)[0]
        self.product = self.product or model_name(offer.devices[0].product)
        return offer._replace(gpus=max(offer.gpus, self.labelled_gpus))

    def _vgpus(self, scheduler: VgpuScheduler) -> list[Device]:
        """Return the GPUs that HAMi or Volcano offers, ignoring an annotation that is stale."""
        advertised = self._allocatable.get(scheduler.number, 0)
        if scheduler.register not in self._node.metadata.annotations:
            if any(name in self._allocatable for name in scheduler.resources if name != GPU):
                raise NotUnderstoodError(
                    f"{scheduler.mechanism} without its annotation {scheduler.register}"
                )
            return []
        if not advertised:
            return []
        devices = registered_devices(self._node, scheduler)
        splits = sum(device.most_tenants for device in devices)
        by_plugin = len(devices) * max(self._number_label(f"{GPU}.replicas"), 1)
        is_stale = scheduler is HAMI_SCHEDULER and advertised == by_plugin != splits
        return [] if is_stale else devices

    def _gpushare(self) -> Offer:
        """Return what Alibaba's gpushare plugin offers, with its memory split evenly over GPUs."""
        if not (memory := self._allocatable.get(GPUSHARE_MEMORY)):
            return Offer(0, [], GPUSHARE)
        gpus = self._capacity.get(GPUSHARE_COUNT) or self.labelled_gpus
        if not 0 < gpus <= min(memory, _MOST_DEVICES):
            raise NotUnderstoodError(f"{GPUSHARE_MEMORY} without a number of GPUs")
        memory_per_gpu = self._capacity[GPUSHARE_MEMORY] // gpus
        devices = [
            Device(
                (GPUSHARE,),
                id=str(index),
                memory=memory_per_gpu,
                is_healthy=index < memory // memory_per_gpu,
            )
            for index in range(gpus)
        ]
        return Offer(gpus, devices, GPUSHARE)

    def _plugin_offer(self) -> Offer:
        """Return the GPUs, replicas or MIG instances that NVIDIA's device plugin advertises.

        The scheduler only counts these devices, so it does not matter which one a pod has.
        """
        counts = {key: n for key, n in self._capacity.items() if PLUGIN_RESOURCE.fullmatch(key)}
        if sum(counts.values()) > _MOST_DEVICES:
            raise NotUnderstoodError(f"more than {_MOST_DEVICES} devices on one node")
        offer = self._offer_from_counts(counts)
        if len(counts) > 1 and not 0 < offer.gpus <= self.labelled_gpus:
            # What the plugin offered under its last configuration lingers in the capacity.
            offer = self._offer_from_counts(
                {key: n for key, n in counts.items() if key in self._allocatable}
            )
        if offer.gpus > self.labelled_gpus > 0:
            raise NotUnderstoodError("more GPUs offered than the node's labels count")
        if offer.devices and not self.labelled_gpus:
            self._check_unlabelled(offer)
        return offer

    def _check_unlabelled(self, offer: Offer) -> None:
        """Raise NotUnderstoodError if a node without a GPU count label may be advertising replicas.

        Otherwise its GPU count is taken from the advertised devices, and that assumption is noted.
        """
        has_replicas = any(
            key.endswith(".replicas") or key == _GKE_REPLICAS for key in self._labels
        )
        may_be_replicas = self._may_be_shared and not has_replicas and offer.mode == "whole"
        if offer.gpus > _MOST_GPUS or (may_be_replicas and offer.gpus > 1):
            raise NotUnderstoodError(
                f"{GPU} that may be replicas of fewer GPUs; run GPU feature discovery, or label "
                f"the node with {GPU}.count and {GPU}.replicas"
            )
        self._assume(
            "the node has the fewest GPUs that can hold its MIG instances"
            if "MIG" in offer.mode
            else f"the node has just the GPUs that it offers, as it lacks the label {GPU}.count"
        )

    def _offer_from_counts(self, counts: Mapping[str, int]) -> Offer:
        """Return a node's GPU count, devices and sharing mode, given the device plugin's resources.

        `counts` has the number of devices under each resource name.
        """
        devices, whole, modes = [], 0.0, set()
        instances: dict[str, float] = {}
        for name, count in counts.items():
            profile, replicas = self._profile_of(name), self._replicas(name)
            if profile:
                instances[profile] = instances.get(profile, 0) + count / replicas
            else:
                whole += count / replicas
            modes.add(self._mode(profile, replicas))
            device = Device(
                (name,), (instance_size(profile, self.product) if profile else 1) / replicas
            )
            if name == GPU and not profile and replicas == 1:
                device = Device((GPU, KAI), memory=self._number_label(f"{GPU}.memory") or None)
            healthy = self._allocatable.get(name, 0)
            devices += [device] * healthy + [replace(device, is_healthy=False)] * (count - healthy)
        gpus = whole_gpus(whole) + gpus_for_instances(instances, self.product)
        return Offer(gpus, devices, " + ".join(sorted(modes)))

    def _profile_of(self, resource: str) -> str:
        """Return the MIG profile behind a resource, or an empty string for whole GPUs."""
        found = PLUGIN_RESOURCE.fullmatch(resource)
        profile = (found and found[1]) or self._profile
        if profile and not re.fullmatch(MIG_PROFILE, profile):
            raise NotUnderstoodError(f"the MIG profile {profile}")
        return profile

    def _replicas(self, resource: str) -> int:
        """Return the time-slicing or MPS replicas per GPU or MIG instance under a resource name."""
        base = resource.removesuffix(".shared")
        if resource == base and f"{base}.shared" in self._allocatable:
            return 1
        # GPU feature discovery knows nothing of the sharing that GKE's own plugin does.
        labelled = max(self._number_label(f"{base}.replicas"), self._number_label(_GKE_REPLICAS))
        if labelled < 2:
            labelled = self._replicas_by_count(resource) or labelled
        if not labelled and resource != base:
            raise NotUnderstoodError(f"{resource} without the label {base}.replicas")
        return labelled or 1

    def _replicas_by_count(self, resource: str) -> int:
        """Infer the replicas per GPU, as advertised devices divided by the cloud's count of GPUs.

        Return 0 if that is unclear, or is no whole number above 1.
        """
        gpus, offered = self._gpus_by_cloud(), self._allocatable or self._capacity
        is_alone = [name for name in offered if PLUGIN_RESOURCE.fullmatch(name)] == [resource]
        is_whole = resource.removesuffix(".shared") == GPU and not self._profile
        if not (gpus and is_alone and is_whole):
            return 0
        replicas, rest = divmod(self._capacity[resource], gpus)
        if rest or replicas < 2:
            return 0
        self._assume(
            "a node that offers a multiple of the GPUs that its cloud gives it "
            "time-slices each into equal replicas"
        )
        return replicas

    def _mode(self, profile: str, replicas: int) -> str:
        sharing = "MPS" if "mps" in map(self._labels.get, _STRATEGY_LABELS) else "time-slicing"
        return "MIG" if profile else sharing if replicas > 1 else "whole"

    def _number_label(self, key: str) -> int:
        """Return a label's value as a whole number, or 0 if it is missing or not a number."""
        text = self._labels.get(key, "")
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0

    def _assume(self, text: str) -> None:
        self._notes.add("assumed", text, self._node.metadata.name)


def _counts(found: Mapping[str, int]) -> dict[str, int]:
    """Return only the GPU resources of a resource list, converted from thousandths to units."""
    return {name: n // ONE for name, n in found.items() if is_gpu_resource(name) and n >= ONE}
