"""The fields of Kubernetes objects that are read. Decoding drops all others, secrets among them.

Kubernetes quantities, and what a pod takes of a node as the scheduler counts it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

Quantities = dict[str, str | int | float]

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
GPU_GROUP_LABEL = "runai-gpu-group"
# Stands for a value that is not in the pod, or is no list of GPUs.
SOME_DEVICES = "unknown"
_DEVICE = r"(\d{1,2}(:\d{1,2})?|(GPU|MIG)-[0-9a-fA-F-]{1,36})"
_DEVICE_LIST = re.compile(rf"|all|none|void|{_DEVICE}(,{_DEVICE})*")
_ANNOTATIONS = re.compile(
    r"hami\.io/(node-nvidia-register|vgpu-devices-allocated|node-handshake)"
    r"|4pd\.io/node-handshake"
    r"|volcano\.sh/(node-vgpu-register|vgpu-ids-new|vgpu-use-gpuuuid)"
    r"|nvidia\.com/((no)?use-gpu(uuid|type)|container\..*\.gpu-(memory\.\w+|compute\.mode))"
    r"|gpu-(fraction|memory|fraction-num-devices)|ALIYUN_COM_GPU_MEM_IDX"
)


class _Part(Struct, rename="camel", omit_defaults=True, kw_only=True, gc=False):
    pass


class _Fixed(Struct, rename="camel", omit_defaults=True, frozen=True, gc=False):
    pass


class Owner(_Part):
    kind: str = ""


class Metadata(_Part):
    name: str
    namespace: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, Any] = field(default_factory=dict)
    owner_references: list[Owner] = field(default_factory=list)
    deletion_timestamp: str | None = None

    def __post_init__(self) -> None:
        self.annotations = {
            key: str(text) for key, text in self.annotations.items() if _ANNOTATIONS.fullmatch(key)
        }

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Condition(_Part):
    type: str
    status: str | bool = ""
    message: str = ""

    @property
    def holds(self) -> bool:
        return self.status in ("True", True)


class Taint(_Fixed, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(_Part):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(_Part):
    kubelet_version: str = ""


class NodeStatus(_Part):
    node_info: NodeInfo | None = None
    allocatable: Quantities = field(default_factory=dict)
    capacity: Quantities = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.conditions = [
            Condition(type=each.type, status=each.status)
            for each in self.conditions
            if each.type == "Ready"
        ]


class Node(_Part, tag_field="kind", tag="Node"):
    metadata: Metadata
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Variable(_Part):
    name: str
    value: Any = None
    value_from: Any = None


class Resources(_Part):
    requests: Quantities = field(default_factory=dict)
    limits: Quantities = field(default_factory=dict)


class Container(_Part):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    env: list[Variable] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.env = [
            Variable(name=each.name, value=_device_list(each))
            for each in self.env
            if each.name == VISIBLE_DEVICES
        ][-1:]


def _device_list(variable: Variable) -> str:
    text = "" if variable.value is None else str(variable.value).replace(" ", "")
    text = text.replace("runtime.nvidia.com/gpu=", "")  # The same devices, under their CDI names.
    return text if _DEVICE_LIST.fullmatch(text) and not variable.value_from else SOME_DEVICES


class Toleration(_Fixed, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Requirement(_Fixed, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class Term(_Fixed, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(_Fixed, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class NodeAffinity(_Fixed, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class Affinity(_Fixed, frozen=True):
    node_affinity: NodeAffinity | None = None


class Named(_Part):
    name: str = ""


class PodClaim(_Part):
    name: str
    resource_claim_name: str = ""


class PodSpec(_Part):
    containers: list[Container]
    init_containers: list[Container] = field(default_factory=list)
    overhead: Quantities = field(default_factory=dict)
    resources: Resources | None = None
    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: list[Named] = field(default_factory=list)
    resource_claims: list[PodClaim] = field(default_factory=list)


class ServedResource(_Part):
    resource_name: str = ""


class ExtendedResourceClaim(_Part):
    """The claim that the scheduler made to serve a pod's resources with DRA devices."""

    resource_claim_name: str = ""
    request_mappings: list[ServedResource] = field(default_factory=list)


class PodStatus(_Part):
    phase: str = ""
    conditions: list[Condition] = field(default_factory=list)
    resource_claim_statuses: list[PodClaim] = field(default_factory=list)
    extended_resource_claim_status: ExtendedResourceClaim | None = None

    def __post_init__(self) -> None:
        self.conditions = [
            each for each in self.conditions if each.type == "PodScheduled" and not each.holds
        ]


class Pod(_Part, tag_field="kind", tag="Pod"):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus = field(default_factory=PodStatus)

    def __post_init__(self) -> None:
        self.metadata.labels = {
            key: value
            for key, value in self.metadata.labels.items()
            if key.partition("/")[0] == GPU_GROUP_LABEL
        }


class Attribute(_Part):
    string: str = ""


class Capacity(_Part):
    value: str | int | float = 0


class Counters(_Part):
    counter_set: str = ""


class DeviceFacts(_Part):
    attributes: dict[str, Attribute] = field(default_factory=dict)
    capacity: dict[str, Capacity] = field(default_factory=dict)
    consumes_counters: list[Counters] = field(default_factory=list)
    allow_multiple_allocations: bool = False
    taints: tuple[Taint, ...] = ()


class SliceDevice(DeviceFacts, kw_only=True):
    name: str
    # Where v1beta1 has the rest.
    basic: DeviceFacts | None = None


class Pool(_Part):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 0


class SliceSpec(_Part):
    driver: str
    node_name: str = ""
    pool: Pool = field(default_factory=Pool)
    devices: list[SliceDevice] = field(default_factory=list)


class ResourceSlice(_Part, tag_field="kind", tag="ResourceSlice"):
    metadata: Metadata
    spec: SliceSpec


class Cel(_Part):
    expression: str = ""


class DeviceSelector(_Part):
    cel: Cel = field(default_factory=Cel)


class ExactRequest(_Part):
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    selectors: list[DeviceSelector] = field(default_factory=list)


class DeviceRequest(ExactRequest):
    # v1beta1 has its fields in the request itself.
    exactly: ExactRequest | None = None


class DeviceRequests(_Part):
    requests: list[DeviceRequest] = field(default_factory=list)


class ClaimSpec(_Part):
    devices: DeviceRequests = field(default_factory=DeviceRequests)


class AllocatedDevice(_Part):
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class AllocatedDevices(_Part):
    results: list[AllocatedDevice] = field(default_factory=list)


class Allocation(_Part):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)


class ClaimStatus(_Part):
    allocation: Allocation | None = None


class ResourceClaim(_Part, tag_field="kind", tag="ResourceClaim"):
    metadata: Metadata
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)

    def __post_init__(self) -> None:
        self.metadata.labels = {}


class ClassSpec(_Part):
    selectors: list[DeviceSelector] = field(default_factory=list)
    # The API server drops this where the feature DRAExtendedResource is off.
    extended_resource_name: str = ""


class DeviceClass(_Part, tag_field="kind", tag="DeviceClass"):
    metadata: Metadata
    spec: ClassSpec = field(default_factory=ClassSpec)

    def __post_init__(self) -> None:
        self.metadata.labels = {}


Object = Node | Pod | ResourceSlice | ResourceClaim | DeviceClass
KINDS: dict[str, type[Object]] = {
    each.__name__: each for each in (Node, Pod, ResourceSlice, ResourceClaim, DeviceClass)
}


# In thousandths, which is as fine as the scheduler counts.
Amounts = Counter[str]
ONE = 1000
MIB = 2**20 * ONE

_QUANTITY = re.compile(
    r"\+?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([KMGTPE]i|[numkMGTPE]|[eE][-+]?\d\d?)?"
)
_FACTORS = {
    "": Decimal(1),
    **{name: Decimal(1000) ** -power for power, name in enumerate("mun", 1)},
    **{name: Decimal(1000) ** power for power, name in enumerate("kMGTPE", 1)},
    **{f"{name}i": Decimal(1024) ** power for power, name in enumerate("KMGTPE", 1)},
}


class QuantityError(ValueError):
    pass


@lru_cache(maxsize=2**16)
def thousandths(quantity: str | int | float) -> int:
    """Rounded up, as Kubernetes does."""
    if not (found := _QUANTITY.fullmatch(str(quantity).strip())):
        raise QuantityError(f"{quantity!r:.40} is no quantity, such as 2, 500m or 16Gi")
    suffix = found[2] or ""
    factor = _FACTORS.get(suffix) or Decimal(f"1{suffix}")
    return int((Decimal(found[1]) * factor * ONE).to_integral_value("ROUND_CEILING"))


def amounts(quantities: Quantities) -> Amounts:
    """Less those that are 0."""
    found = Amounts()
    for name, quantity in quantities.items():
        try:
            found[name] = thousandths(quantity)
        except QuantityError as error:
            raise QuantityError(f"{name}: {error}") from None
    return +found


def container_requests(container: Container) -> Amounts:
    """A limit stands for a request that is left out."""
    return amounts(container.resources.limits | container.resources.requests)


def lasting_containers(spec: PodSpec) -> list[Container]:
    return [*filter(is_sidecar, spec.init_containers), *spec.containers]


def is_sidecar(container: Container) -> bool:
    return container.restart_policy == "Always"


def pod_requests(spec: PodSpec) -> Amounts:
    """The most that runs at one time: an init container runs beside the sidecars before it."""
    total = _sum(map(container_requests, lasting_containers(spec)))
    sidecars = Amounts()
    for container in spec.init_containers:
        if is_sidecar(container):
            sidecars += container_requests(container)
        else:
            total |= sidecars + container_requests(container)
    if spec.resources:
        own = amounts(spec.resources.limits).items()
        by_limit = {name: amount for name, amount in own if name not in total}
        total = Amounts({**total, **by_limit, **amounts(spec.resources.requests)})
    return _sum([total, amounts(spec.overhead), {"pods": ONE}])


def _sum(parts: Iterable[Mapping[str, int]]) -> Amounts:
    total = Amounts()
    for part in parts:
        total.update(part)
    return total
