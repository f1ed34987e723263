"""GPUs under Dynamic Resource Allocation (DRA), as NVIDIA's driver offers and allocates them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cotenant.planning.stranded.devices import (
    DRA,
    GPU,
    MIG_PROFILE,
    Device,
    GpuRequest,
    NotUnderstoodError,
    instance_size,
)
from cotenant.planning.stranded.objects import (
    DeviceClass,
    DeviceSelector,
    ExactRequest,
    Node,
    Object,
    Pod,
    ResourceClaim,
    ResourceSlice,
    SliceDevice,
)

DRIVER = "gpu.nvidia.com"
HOW_TO_ADD = (
    "add the output of `kubectl get resourceslices,resourceclaims -A -o json`, or for a live "
    "cluster grant the right to list both in all of it"
)
_ANY_MIG = f"{DRA} MIG"
_CLASSES = {DRIVER: DRA, "mig.nvidia.com": _ANY_MIG}
# Every class can also be asked for as a resource of this name.
IMPLICIT_RESOURCES = {
    f"deviceclass.resource.kubernetes.io/{name}": mechanism for name, mechanism in _CLASSES.items()
}
# The first Kubernetes in which DRA serves extended resources by default.
_SERVES_BY_DEFAULT = (1, 36)
_PROFILE_SELECTOR = re.compile(rf"""\.profile\s*==\s*['"]({MIG_PROFILE})['"]""")


class Dra:
    """An index of a cluster's DRA objects: the devices in its slices, and the claims on them."""

    def __init__(self, objects: Sequence[Object]) -> None:
        slices = [item for item in objects if isinstance(item, ResourceSlice)]
        claims = [item for item in objects if isinstance(item, ResourceClaim)]
        self._served = _served_resources(objects)
        self.has_slices = bool(slices)
        self._claims = {claim.metadata.full_name: claim for claim in claims}
        nvidia_slices = [item.spec for item in slices if item.spec.driver == DRIVER]
        newest = Counter[str]()
        for item in nvidia_slices:
            newest[item.pool.name] = max(newest[item.pool.name], item.pool.generation)
        self._offered: dict[str, dict[str, SliceDevice]] = defaultdict(dict)
        self._node_of: dict[str, str] = {}
        current = [item for item in nvidia_slices if item.pool.generation == newest[item.pool.name]]
        for item in current:
            for device in item.devices:
                self._offered[item.node_name][f"{item.pool.name}/{device.name}"] = device
                self._node_of[f"{item.pool.name}/{device.name}"] = item.node_name
        seen = Counter(item.pool.name for item in current)
        self._incomplete = {
            item.node_name
            for item in current
            if seen[item.pool.name] < item.pool.resource_slice_count
        }
        self._held = {name for claim in claims for name in _held_by(claim)}

    def devices(self, node: Node) -> list[Device]:
        """Return the GPUs and MIG instances that a node offers through DRA, claimed ones as taken.

        A claim holds its devices even if no pod uses it.
        """
        served = self._served
        if served is None:
            served = {GPU: DRA} if _serves_by_default(node) else {}
        if node.metadata.name in self._incomplete:
            raise NotUnderstoodError("a DRA pool that lacks some of its ResourceSlices")
        devices: dict[str, Device] = {}
        for name, listed in self._offered.get(node.metadata.name, {}).items():
            device = _device(listed)
            resources = (
                resource for resource, mechanism in served.items() if mechanism in device.mechanisms
            )
            device = replace(device, mechanisms=(*device.mechanisms, *resources))
            # Two pools may list one device.
            if name in self._held:
                devices[device.id or name] = device.with_tenant(GpuRequest(DRA))
            else:
                devices.setdefault(device.id or name, device)
        return _whole_or_divided(list(devices.values()))

    def assumption(self, node: Node) -> str:
        """Return a note that says whether DRA is assumed to serve `nvidia.com/gpu` on a node.

        It is empty if the cluster's objects show the answer, so that nothing is assumed.
        """
        if self._served is not None:
            return ""
        verb = "serves" if _serves_by_default(node) else "does not serve"
        return (
            f"DRA {verb} pods that ask for {GPU}, going by the node's version of Kubernetes; "
            "add the DeviceClasses (`kubectl get deviceclasses -o json`) to be sure"
        )

    def resources_held_by_claim(self, pod: Pod) -> set[str]:
        """Return the pod's extended resources, such as `nvidia.com/gpu`, that a DRA claim serves.

        Their devices are counted with the claim, and must not be counted again.
        """
        generated = pod.status.extended_resource_claim_status
        claim = generated and self._claims.get(
            f"{pod.metadata.namespace}/{generated.resource_claim_name}"
        )
        if not (generated and claim and _held_by(claim)):
            return set()
        return {mapping.resource_name for mapping in generated.request_mappings}

    def gpus(self, node: str) -> int:
        """Return the number of physical GPUs behind the node's devices, or 0 if it is not known."""
        offered = self._offered.get(node, {})
        cards = {_card(entry) for entry in offered.values()}
        return 0 if "" in cards or node in self._incomplete else len(cards)

    def claims_of(self, pod: Pod) -> list[ResourceClaim]:
        """Return a pod's ResourceClaims, or raise NotUnderstoodError if one is missing."""
        generated = {
            status.name: status.resource_claim_name for status in pod.status.resource_claim_statuses
        }
        names = [
            entry.resource_claim_name or generated.get(entry.name)
            for entry in pod.spec.resource_claims
        ]
        # The objects of a file that has not been applied may have no namespace.
        prefix = pod.metadata.full_name.removesuffix(pod.metadata.name)
        try:
            return [self._claims[f"{prefix}{name}"] for name in names]
        except KeyError:
            raise NotUnderstoodError(f"a ResourceClaim that is not there; {HOW_TO_ADD}") from None

    def gpu_requests(self, claim: ResourceClaim) -> list[GpuRequest]:
        """Return the GPUs that a claim holds, or those that it requests if it is not allocated."""
        if claim.status.allocation is None:
            device_requests = (
                request.exactly or request for request in claim.spec.devices.requests
            )
            return [
                request
                for device_request in device_requests
                for request in _gpu_requests_of(device_request)
            ]
        mechanisms = Counter(_device(self._find(name)).mechanisms[0] for name in _held_by(claim))
        return [GpuRequest(mechanism, count) for mechanism, count in mechanisms.items()]

    def node_of(self, claim: ResourceClaim) -> str:
        """Return the node of a claim's GPUs, or an empty string while it holds none."""
        return next((self._node_of.get(name, "") for name in _held_by(claim)), "")

    def _find(self, name: str) -> SliceDevice:
        if name not in self._node_of:
            raise NotUnderstoodError(f"a claimed GPU that is in no ResourceSlice; {HOW_TO_ADD}")
        return self._offered[self._node_of[name]][name]


def _card(device: SliceDevice) -> str:
    """Return a name for the physical GPU that a device is or lies on. Empty if it is not known."""
    if _attribute(device, "type") == "gpu":
        return _attribute(device, "uuid") or device.name
    return _attribute(device, "parentUUID")


def _whole_or_divided(devices: list[Device]) -> list[Device]:
    """Drop either a GPU or its MIG instances where the driver lists both, to count it once.

    The whole GPU is kept only if a claim holds it.
    """
    divided = {device.parent for device in devices} - {""}
    held_whole = {device.id for device in devices if device.tenants} & divided
    if any(device.tenants and device.parent in held_whole for device in devices):
        raise NotUnderstoodError("claims on a GPU and on its MIG instances at once")
    return [
        device
        for device in devices
        if device.parent not in held_whole and device.id not in divided - held_whole
    ]


def has_unread_selectors(claim: ResourceClaim) -> bool:
    """Tell whether a claim for GPUs has CEL selectors beyond a plain choice of MIG profile."""
    requests = (request.exactly or request for request in claim.spec.devices.requests)
    return any(
        "&&" in text or "||" in text or not _PROFILE_SELECTOR.search(text)
        for request in requests
        if request.device_class_name in _CLASSES
        for text in (selector.cel.expression for selector in request.selectors)
    )


def _served_resources(objects: Sequence[Object]) -> dict[str, str] | None:
    """Map each extended resource that DRA serves, such as `nvidia.com/gpu`, to its device kind.

    Return None if neither DeviceClasses nor pods show which those are.
    """
    classes = [item for item in objects if isinstance(item, DeviceClass)]
    if classes:
        mechanisms = {
            device_class.spec.extended_resource_name: _mechanism_of(
                device_class.metadata.name, device_class.spec.selectors
            )
            for device_class in classes
        }
        return {
            resource: mechanism
            for resource, mechanism in mechanisms.items()
            if resource and mechanism
        }
    generated = (
        item.status.extended_resource_claim_status for item in objects if isinstance(item, Pod)
    )
    seen = {
        mapping.resource_name for claim in generated if claim for mapping in claim.request_mappings
    }
    profiles = {name: name.removeprefix("nvidia.com/mig-") for name in seen}
    mechanisms = {
        name: f"{_ANY_MIG} {profile}" for name, profile in profiles.items() if name != profile
    }
    return mechanisms | ({GPU: DRA} if GPU in seen else {}) or None


def _serves_by_default(node: Node) -> bool:
    """Tell whether DRA serves extended resources by default in a node's Kubernetes version."""
    info = node.status.node_info
    version = re.match(r"v(\d{1,3})\.(\d{1,3})", info.kubelet_version if info else "")
    return bool(version and (int(version[1]), int(version[2])) >= _SERVES_BY_DEFAULT)


def _mechanism_of(class_name: str, selectors: Sequence[DeviceSelector]) -> str:
    """Return the kind of DRA device that a class name and its CEL selectors choose.

    That is a whole GPU, any MIG instance or one MIG profile. It is empty if the device is not
    NVIDIA's.
    """
    expression = " ".join(selector.cel.expression for selector in selectors)
    if profile := _PROFILE_SELECTOR.search(expression):
        return f"{_ANY_MIG} {profile[1]}"
    is_whole = DRIVER in expression and re.search(r"""\.type\s*==\s*['"]gpu['"]""", expression)
    return _CLASSES.get(class_name, DRA if is_whole else "")


def _held_by(claim: ResourceClaim) -> list[str]:
    """Return the NVIDIA devices that a claim holds, as POOL/DEVICE, except for admin access."""
    results = claim.status.allocation.devices.results if claim.status.allocation else []
    return [
        f"{result.pool}/{result.device}"
        for result in results
        if result.driver == DRIVER and not result.admin_access
    ]


def _gpu_requests_of(request: ExactRequest) -> Iterator[GpuRequest]:
    """Yield the `GpuRequest` for one entry of a ResourceClaim's device requests.

    Admin access and compute domains take no GPU, and yield nothing.
    """
    name = request.device_class_name
    if request.admin_access or "compute-domain" in name:
        return
    if name not in _CLASSES:
        raise NotUnderstoodError(
            f"a claim for the device class {name or 'that is first available'}"
        )
    if request.allocation_mode != "ExactCount" or request.count < 1:
        raise NotUnderstoodError("a claim for no fixed number of GPUs")
    yield GpuRequest(_mechanism_of(name, request.selectors), request.count)


def _device(offered: SliceDevice) -> Device:
    """Convert a ResourceSlice's entry into a device, or raise NotUnderstoodError."""
    facts, kind, profile = (
        offered.basic or offered,
        _attribute(offered, "type"),
        _attribute(offered, "profile"),
    )
    if facts.consumes_counters or facts.allow_multiple_allocations:
        raise NotUnderstoodError("DRA devices that overlap, or that several claims can hold")
    device = Device(
        mechanisms=(DRA,),
        id=_attribute(offered, "uuid"),
        product=_attribute(offered, "productName"),
        is_healthy=not any(taint.effect in ("NoSchedule", "NoExecute") for taint in facts.taints),
    )
    if kind == "gpu":
        return device
    if kind != "mig" or not re.fullmatch(MIG_PROFILE, profile):
        raise NotUnderstoodError(f"a DRA device of the type {kind or 'none'}")
    if not (parent := _card(offered)):
        raise NotUnderstoodError("a MIG instance whose ResourceSlice does not name its GPU")
    mechanisms = (f"{_ANY_MIG} {profile}", _ANY_MIG)
    return replace(
        device, mechanisms=mechanisms, parent=parent, size=instance_size(profile, device.product)
    )


def _attribute(device: SliceDevice, name: str) -> str:
    """Return a device's string attribute, named with or without the driver's prefix."""
    attributes = (device.basic or device).attributes
    found = attributes.get(name) or attributes.get(f"{DRIVER}/{name}")
    return found.string if found else ""
