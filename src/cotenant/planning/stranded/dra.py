"""NVIDIA's DRA driver: the devices in its slices, and those that claims ask for and hold."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cotenant.planning.stranded.devices import (
    DRA,
    GPU,
    PROFILE,
    Ask,
    Device,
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
    f"deviceclass.resource.kubernetes.io/{name}": way for name, way in _CLASSES.items()
}
# The first Kubernetes in which DRA serves extended resources by default.
_SERVES_BY_DEFAULT = (1, 36)
_PROFILE_SELECTOR = re.compile(rf"""\.profile\s*==\s*['"]({PROFILE})['"]""")


class Dra:
    def __init__(self, objects: Sequence[Object]) -> None:
        slices = [each for each in objects if isinstance(each, ResourceSlice)]
        claims = [each for each in objects if isinstance(each, ResourceClaim)]
        self._served = _served_resources(objects)
        self.has_slices = bool(slices)
        self._claims = {claim.metadata.full_name: claim for claim in claims}
        ours = [each.spec for each in slices if each.spec.driver == DRIVER]
        newest = Counter[str]()
        for each in ours:
            newest[each.pool.name] = max(newest[each.pool.name], each.pool.generation)
        self._offered: dict[str, dict[str, SliceDevice]] = defaultdict(dict)
        self._node_of: dict[str, str] = {}
        current = [each for each in ours if each.pool.generation == newest[each.pool.name]]
        for each in current:
            for device in each.devices:
                self._offered[each.node_name][f"{each.pool.name}/{device.name}"] = device
                self._node_of[f"{each.pool.name}/{device.name}"] = each.node_name
        seen = Counter(each.pool.name for each in current)
        self._incomplete = {
            each.node_name
            for each in current
            if seen[each.pool.name] < each.pool.resource_slice_count
        }
        self._held = {name for claim in claims for name in _held_by(claim)}

    def devices(self, node: Node) -> list[Device]:
        """Return the node's devices. A claim holds its devices with or without a pod."""
        served = self._served
        if served is None:
            served = {GPU: DRA} if _serves_by_default(node) else {}
        if node.metadata.name in self._incomplete:
            raise NotUnderstoodError("a DRA pool that lacks some of its ResourceSlices")
        devices: dict[str, Device] = {}
        for name, each in self._offered.get(node.metadata.name, {}).items():
            device = _device(each)
            resources = (resource for resource, way in served.items() if way in device.ways)
            device = replace(device, ways=(*device.ways, *resources))
            # Two pools may list one device.
            if name in self._held:
                devices[device.id or name] = device.with_tenant(Ask(DRA))
            else:
                devices.setdefault(device.id or name, device)
        return _whole_or_divided(list(devices.values()))

    def assumption(self, node: Node) -> str:
        """Return what is assumed about whether the node serves `nvidia.com/gpu`, if anything."""
        if self._served is not None:
            return ""
        verb = "serves" if _serves_by_default(node) else "does not serve"
        return (
            f"DRA {verb} pods that ask for {GPU}, going by the node's version of Kubernetes; "
            "add the DeviceClasses (`kubectl get deviceclasses -o json`) to be sure"
        )

    def resources_held_by_claim(self, pod: Pod) -> set[str]:
        """Return the pod's resources whose devices are counted already, as those of a claim."""
        made = pod.status.extended_resource_claim_status
        claim = made and self._claims.get(f"{pod.metadata.namespace}/{made.resource_claim_name}")
        if not (made and claim and _held_by(claim)):
            return set()
        return {each.resource_name for each in made.request_mappings}

    def gpus(self, node: str) -> int:
        """Return the number of physical GPUs behind the node's devices, or 0 if it is not known."""
        offered = self._offered.get(node, {})
        cards = {_card(each) for each in offered.values()}
        return 0 if "" in cards or node in self._incomplete else len(cards)

    def claims_of(self, pod: Pod) -> list[ResourceClaim]:
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        names = [
            each.resource_claim_name or made.get(each.name) for each in pod.spec.resource_claims
        ]
        try:
            return [self._claims[f"{pod.metadata.namespace}/{name}"] for name in names]
        except KeyError:
            raise NotUnderstoodError(f"a ResourceClaim that is not there; {HOW_TO_ADD}") from None

    def asks(self, claim: ResourceClaim) -> list[Ask]:
        if claim.status.allocation is None:
            requests = (each.exactly or each for each in claim.spec.devices.requests)
            return [ask for each in requests for ask in _asked(each)]
        ways = Counter(_device(self._find(name)).ways[0] for name in _held_by(claim))
        return [Ask(way, count) for way, count in ways.items()]

    def node_of(self, claim: ResourceClaim) -> str:
        """Empty until it holds a GPU."""
        return next((self._node_of.get(name, "") for name in _held_by(claim)), "")

    def _find(self, name: str) -> SliceDevice:
        if name not in self._node_of:
            raise NotUnderstoodError(f"a claimed GPU that is in no ResourceSlice; {HOW_TO_ADD}")
        return self._offered[self._node_of[name]][name]


def _card(device: SliceDevice) -> str:
    """Return a name for the physical GPU that a device is or lies on. Empty if it is not known."""
    if _text(device, "type") == "gpu":
        return _text(device, "uuid") or device.name
    return _text(device, "parentUUID")


def _whole_or_divided(devices: list[Device]) -> list[Device]:
    """Return each GPU once. Some versions of the driver list one beside its MIG instances."""
    divided = {each.parent for each in devices} - {""}
    held_whole = {each.id for each in devices if each.tenants} & divided
    if any(each.tenants and each.parent in held_whole for each in devices):
        raise NotUnderstoodError("claims on a GPU and on its MIG instances at once")
    return [
        each
        for each in devices
        if each.parent not in held_whole and each.id not in divided - held_whole
    ]


def has_unread_selectors(claim: ResourceClaim) -> bool:
    requests = (each.exactly or each for each in claim.spec.devices.requests)
    return any(
        "&&" in text or "||" in text or not _PROFILE_SELECTOR.search(text)
        for request in requests
        if request.device_class_name in _CLASSES
        for text in (each.cel.expression for each in request.selectors)
    )


def _served_resources(objects: Sequence[Object]) -> dict[str, str] | None:
    """Return the kind of DRA device behind each extended resource, or None if nothing shows it."""
    classes = [each for each in objects if isinstance(each, DeviceClass)]
    if classes:
        ways = {
            each.spec.extended_resource_name: _way(each.metadata.name, each.spec.selectors)
            for each in classes
        }
        return {resource: way for resource, way in ways.items() if resource and way}
    made = (each.status.extended_resource_claim_status for each in objects if isinstance(each, Pod))
    seen = {each.resource_name for claim in made if claim for each in claim.request_mappings}
    profiles = {name: name.removeprefix("nvidia.com/mig-") for name in seen}
    ways = {name: f"{_ANY_MIG} {profile}" for name, profile in profiles.items() if name != profile}
    return ways | ({GPU: DRA} if GPU in seen else {}) or None


def _serves_by_default(node: Node) -> bool:
    info = node.status.node_info
    version = re.match(r"v(\d{1,3})\.(\d{1,3})", info.kubelet_version if info else "")
    return bool(version and (int(version[1]), int(version[2])) >= _SERVES_BY_DEFAULT)


def _way(class_name: str, selectors: Sequence[DeviceSelector]) -> str:
    """Return the kind of device that a class or a request selects. Empty if it is not NVIDIA's."""
    expression = " ".join(each.cel.expression for each in selectors)
    if profile := _PROFILE_SELECTOR.search(expression):
        return f"{_ANY_MIG} {profile[1]}"
    is_whole = DRIVER in expression and re.search(r"""\.type\s*==\s*['"]gpu['"]""", expression)
    return _CLASSES.get(class_name, DRA if is_whole else "")


def _held_by(claim: ResourceClaim) -> list[str]:
    results = claim.status.allocation.devices.results if claim.status.allocation else []
    return [
        f"{each.pool}/{each.device}"
        for each in results
        if each.driver == DRIVER and not each.admin_access
    ]


def _asked(request: ExactRequest) -> Iterator[Ask]:
    name = request.device_class_name
    if request.admin_access or "compute-domain" in name:
        return
    if name not in _CLASSES:
        raise NotUnderstoodError(
            f"a claim for the device class {name or 'that is first available'}"
        )
    if request.allocation_mode != "ExactCount" or request.count < 1:
        raise NotUnderstoodError("a claim for no fixed number of GPUs")
    yield Ask(_way(name, request.selectors), request.count)


def _device(offered: SliceDevice) -> Device:
    facts, kind, profile = (
        offered.basic or offered,
        _text(offered, "type"),
        _text(offered, "profile"),
    )
    if facts.consumes_counters or facts.allow_multiple_allocations:
        raise NotUnderstoodError("DRA devices that overlap, or that several claims can hold")
    device = Device(
        ways=(DRA,),
        id=_text(offered, "uuid"),
        product=_text(offered, "productName"),
        is_healthy=not any(each.effect in ("NoSchedule", "NoExecute") for each in facts.taints),
    )
    if kind == "gpu":
        return device
    if kind != "mig" or not re.fullmatch(PROFILE, profile):
        raise NotUnderstoodError(f"a DRA device of the type {kind or 'none'}")
    if not (parent := _card(offered)):
        raise NotUnderstoodError("a MIG instance whose ResourceSlice does not name its GPU")
    ways = (f"{_ANY_MIG} {profile}", _ANY_MIG)
    return replace(device, ways=ways, parent=parent, size=instance_size(profile, device.product))


def _text(device: SliceDevice, name: str) -> str:
    attributes = (device.basic or device).attributes
    found = attributes.get(name) or attributes.get(f"{DRIVER}/{name}")
    return found.string if found else ""
