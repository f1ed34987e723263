"""Parses Kubernetes quantities, and adds up what a pod requests as the scheduler does.

The Kubernetes client has a parser too, but packages such as `planning` may not import that client.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import msgspec

# Resources by name as a manifest writes them, such as {"cpu": "500m"}.
Quantities = dict[str, str | int | float]
# Resources by name in thousandths of their unit, which is as fine as the scheduler counts.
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
    """A value is not a valid Kubernetes quantity."""


class ResourcesLike(Protocol):
    """The `resources` of a container or a pod."""

    @property
    def requests(self) -> Quantities: ...

    @property
    def limits(self) -> Quantities: ...


class ContainerLike(Protocol):
    """The fields of a container that decide what its pod requests."""

    @property
    def resources(self) -> ResourcesLike: ...

    @property
    def restart_policy(self) -> str: ...


C_co = TypeVar("C_co", bound=ContainerLike, covariant=True)


class PodSpecLike(Protocol[C_co]):
    """The fields of a pod's spec that decide what it requests."""

    @property
    def containers(self) -> Sequence[C_co]: ...

    @property
    def init_containers(self) -> Sequence[C_co]: ...

    @property
    def overhead(self) -> Quantities: ...

    @property
    def resources(self) -> ResourcesLike | None: ...


@lru_cache(maxsize=2**16)
def thousandths(quantity: str | int | float) -> int:
    """Return a quantity in thousandths of its unit, rounded up as Kubernetes does."""
    if not (found := _QUANTITY.fullmatch(str(quantity).strip())):
        raise QuantityError(f"{quantity!r:.40} is no quantity, such as 2, 500m or 16Gi")
    suffix = found[2] or ""
    factor = _FACTORS.get(suffix) or Decimal(f"1{suffix}")
    return int((Decimal(found[1]) * factor * ONE).to_integral_value("ROUND_CEILING"))


def amounts(quantities: Quantities) -> Amounts:
    """Return each resource in thousandths of its unit, leaving out any that is 0."""
    found = Amounts()
    for name, quantity in quantities.items():
        try:
            found[name] = thousandths(quantity)
        except QuantityError as error:
            raise QuantityError(f"{name}: {error}") from None
    return +found


def container_requests(container: ContainerLike) -> Amounts:
    """Return what a container requests. Where it gives only a limit, that is its request."""
    return amounts(container.resources.limits | container.resources.requests)


def is_sidecar(container: ContainerLike) -> bool:
    """Tell whether an init container keeps running beside the pod's main containers."""
    return container.restart_policy == "Always"


def lasting_containers(spec: PodSpecLike[C_co]) -> list[C_co]:
    """Return the containers that run for the pod's whole life: sidecars and main containers."""
    return [*filter(is_sidecar, spec.init_containers), *spec.containers]


def pod_requests(spec: PodSpecLike[ContainerLike]) -> Amounts:
    """Return what a pod takes of its node: the most that its containers request at one time.

    An init container runs beside the sidecars that are listed before it.
    """
    total = _sum(map(container_requests, lasting_containers(spec)))
    sidecars = Amounts()
    for container in spec.init_containers:
        if is_sidecar(container):
            sidecars += container_requests(container)
        else:
            total |= sidecars + container_requests(container)
    if spec.resources:
        pod_limits = amounts(spec.resources.limits).items()
        by_limit = {name: amount for name, amount in pod_limits if name not in total}
        total = Amounts({**total, **by_limit, **amounts(spec.resources.requests)})
    return _sum([total, amounts(spec.overhead), {"pods": ONE}])


def manifest_requests(pod: Mapping[str, Any]) -> Amounts:
    """Return `pod_requests` for a pod that is given as a plain manifest."""
    return pod_requests(msgspec.convert(pod["spec"], _PodSpec))


class _Resources(msgspec.Struct):
    requests: Quantities = msgspec.field(default_factory=dict)
    limits: Quantities = msgspec.field(default_factory=dict)


class _Container(msgspec.Struct, rename="camel"):
    resources: _Resources = msgspec.field(default_factory=_Resources)
    restart_policy: str = ""


class _PodSpec(msgspec.Struct, rename="camel"):
    containers: list[_Container]
    init_containers: list[_Container] = msgspec.field(default_factory=list)
    overhead: Quantities = msgspec.field(default_factory=dict)
    resources: _Resources | None = None


def _sum(parts: Iterable[Mapping[str, int]]) -> Amounts:
    total = Amounts()
    for part in parts:
        total.update(part)
    return total
