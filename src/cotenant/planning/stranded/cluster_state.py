"""A whole cluster as it stands: its GPU nodes, and the pods that hold or await GPUs.

A node, and what its pods leave of it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from cotenant.common.errors import InputError
from cotenant.config.devices import ROUNDING
from cotenant.planning.stranded.devices import (
    DRA,
    GPU,
    GPUSHARE,
    HAMI,
    KAI,
    Ask,
    Device,
    Notes,
    NotUnderstoodError,
    model_name,
    placed,
)
from cotenant.planning.stranded.dra import HOW_TO_ADD, Dra
from cotenant.planning.stranded.files import SAVE_COMMAND
from cotenant.planning.stranded.objects import (
    SOME_DEVICES,
    Amounts,
    Node,
    Object,
    Pod,
    QuantityError,
    amounts,
)
from cotenant.planning.stranded.offers import NodeReader
from cotenant.planning.stranded.pods import Tenant, gpu_groups
from cotenant.planning.stranded.vgpu import STACKS, recorded

_DRA_LABELS = ("nvidia.com/dra-kubelet-plugin", "cloud.google.com/gke-nvidia-gpu-dra-driver")


@dataclass
class Host:
    node: Node
    model: str
    # Less what its pods request.
    free: Amounts
    gpus: int = 0
    mode: str = "unknown"
    devices: list[Device] = field(default_factory=list)
    tenants: list[Tenant] = field(default_factory=list)
    # Whether any GPU that is not known to be allocated may be in use.
    is_in_doubt: bool = False

    @classmethod
    def of(cls, node: Node, tenants: list[Tenant], dra: Dra, notes: Notes) -> Self:
        has_sharing_pods = any(
            "hami-device-plugin" in each.name or any(ask.way == HAMI for ask in each.own_asks)
            for each in tenants
        )
        reader = NodeReader(node, notes, has_sharing_pods)
        host = cls(
            node, "", amounts(node.status.allocatable), reader.labelled_gpus, tenants=tenants
        )
        for tenant in tenants:
            host.free.subtract(tenant.requests)
        try:
            host.gpus, host.devices, host.mode = reader.offer(dra)
            host._check_offer(reader, dra, notes)
        except NotUnderstoodError as error:
            host.gpus = max(host.gpus, reader.known_gpus(dra))
            host._doubt(notes, str(error), host.name)
        else:
            host._book_all(notes)
        host.model = reader.product
        return host

    @property
    def name(self) -> str:
        return self.node.metadata.name

    @property
    def state(self) -> str:
        if not any(each.holds for each in self.node.status.conditions):
            return "not ready"
        return "cordoned" if self.node.spec.unschedulable else "ready"

    @property
    def takes_pods(self) -> bool:
        return self.state == "ready"

    @property
    def allocated(self) -> float:
        return sum(each.allocated for each in self.devices)

    @property
    def unknown(self) -> float:
        if self.is_in_doubt:
            return self.gpus - self.allocated
        return sum(each.left for each in self.devices if each.is_in_doubt)

    @property
    def idle(self) -> float:
        idle = self.gpus - self.allocated - self.unknown
        return idle if idle > ROUNDING else 0

    @property
    def on_offer(self) -> list[Device]:
        """The devices of which something is known to be left."""
        if self.is_in_doubt:
            return []
        return [each for each in self.devices if each.is_idle and each.is_healthy]

    def model_of(self, device: Device) -> str:
        """Return the name under which `by_model` lists the device."""
        return model_name(device.product) if len(self._models) > 1 else self.model

    def by_model(self) -> list[Self]:
        """Return the node once for each model of GPU that it has, with only those GPUs."""
        if len(self._models) < 2:
            return [self]
        parts = []
        for model in self._models:
            own = [each for each in self.devices if model_name(each.product) == model]
            gpus = len({each.parent or each.id or index for index, each in enumerate(own)})
            parts.append(replace(self, model=model, gpus=gpus, devices=own))
        if (unlisted := self.gpus - sum(each.gpus for each in parts)) > 0:
            parts.append(replace(self, model="", gpus=unlisted, devices=[]))
        return parts

    @cached_property
    def _models(self) -> list[str]:
        return list(dict.fromkeys(model_name(each.product) for each in self.devices))

    def _check_offer(self, reader: NodeReader, dra: Dra, notes: Notes) -> None:
        if not self.devices and reader.foreign_resources:
            raise NotUnderstoodError(f"the resource {reader.foreign_resources[0]}")
        for name in reader.foreign_resources:
            notes.add("not_understood", f"the resource {name}, which is left out", self.name)
        runs_driver = "true" in map(self.node.metadata.labels.get, _DRA_LABELS) or any(
            "dra-driver" in each.name and "kubelet-plugin" in each.name for each in self.tenants
        )
        if runs_driver and not self.devices and not dra.has_slices:
            raise NotUnderstoodError(f"a DRA driver without its ResourceSlices; {HOW_TO_ADD}")

    def _book_all(self, notes: Notes) -> None:
        """What is recorded comes first, then whole devices, and the shares that must be guessed."""
        unrecorded = []
        for tenant in self.tenants:
            try:
                if tenant.trouble:
                    raise NotUnderstoodError(tenant.trouble)
                if tenant.asks_to_book and not self._book_as_recorded(tenant):
                    unrecorded.append(tenant)
            except NotUnderstoodError as error:
                self._doubt(notes, str(error), tenant.name)
        for tenant in sorted(unrecorded, key=_largest_first):
            self._book_by_fit(tenant, notes)
        if any(each.is_overbooked for each in self.devices):
            self._doubt(notes, "more is booked on a GPU than it has", self.name)
        self._set_attached_aside(notes)

    def _book_as_recorded(self, tenant: Tenant) -> bool:
        pod, asks = tenant.pod, tenant.asks_to_book
        grants = [grant for stack in STACKS for grant in recorded(pod, stack)]
        index = pod.metadata.annotations.get("ALIYUN_COM_GPU_MEM_IDX", "")
        if asks[0].way == GPUSHARE and index.isdigit():
            grants = [(index, asks[0])]
        elif tenant.is_reservation or asks[0].way == KAI:
            # A reservation takes nothing itself, but keeps those out that need the whole GPU.
            shares = [Ask(KAI, fraction=0)] if tenant.is_reservation else asks
            grants = [(self._group(name), ask) for name in gpu_groups(pod) for ask in shares]
        ids = [each.id for each in self.devices]
        if any(gpu not in ids for gpu, _ in grants):
            raise NotUnderstoodError("a share of a GPU that its node does not list")
        for gpu, ask in grants:
            device = self.devices[ids.index(gpu)]
            if ask.memory and device.memory is None:
                raise NotUnderstoodError("a share in MiB, on a node without nvidia.com/gpu.memory")
            self.devices[ids.index(gpu)] = device.with_tenant(ask)
        return bool(grants)

    def _group(self, name: str) -> str:
        """Gives a KAI group a GPU, unless it has one."""
        if all(each.id != name for each in self.devices):
            for index, each in enumerate(self.devices):
                if KAI in each.ways and not each.id:
                    self.devices[index] = replace(each, id=name)
                    break
        return name

    def _book_by_fit(self, tenant: Tenant, notes: Notes) -> None:
        if (after := placed(self.devices, tenant.asks_to_book)) is None:
            ways = " and ".join(sorted({ask.way for ask in tenant.asks_to_book}))
            self._doubt(notes, f"more of {ways} is held than its node offers", tenant.name)
            return
        self.devices = after
        if any(ask.fraction < 1 or ask.memory for ask in tenant.asks_to_book):
            text = "a share lies on the fullest GPU with room for it, as its pod records none"
            notes.add("assumed", text, tenant.name)

    def _set_attached_aside(self, notes: Notes) -> None:
        attaching = [each for each in self.tenants if each.attached]
        if not attaching or not (self.gpus or self.devices):
            return
        text = "GPUs taken by NVIDIA_VISIBLE_DEVICES, of which the scheduler knows nothing"
        notes.add("not_understood", text, *(each.name for each in attaching))
        named = {name for each in attaching for name in each.attached}
        if not self.devices or named & {"all", SOME_DEVICES}:
            self.is_in_doubt = True
            return
        for index in _may_be(named, self.devices):
            self.devices[index] = replace(self.devices[index], is_in_doubt=True)

    def _doubt(self, notes: Notes, text: str, name: str) -> None:
        notes.add("not_understood", text, name)
        self.is_in_doubt = True


def _largest_first(tenant: Tenant) -> tuple[bool, float, float]:
    ask = tenant.asks_to_book[0]
    return bool(ask.memory), -ask.memory, -ask.fraction


def _may_be(named: set[str], devices: Sequence[Device]) -> list[int]:
    """Where the node lists no such id, the emptiest devices that make up as many GPUs."""
    found = [index for index, each in enumerate(devices) if each.id in named]
    missing = float(len(named) - len(found))
    for index in sorted(range(len(devices)), key=lambda index: devices[index].allocated):
        if missing > ROUNDING and index not in found:
            found.append(index)
            missing -= devices[index].size
    return found


class Snapshot(NamedTuple):
    # Those that have GPUs, or may have.
    hosts: list[Host]
    # Every pod that has not finished.
    tenants: list[Tenant]
    notes: Notes

    @classmethod
    def of(cls, objects: Sequence[Object], source: str, needs_pods: bool = True) -> Self:
        nodes = [each for each in objects if isinstance(each, Node)]
        pods = [each for each in objects if isinstance(each, Pod)]
        if not nodes or (needs_pods and not pods):
            lacking = "pods" if nodes else "nodes"
            raise InputError(f"{source} has no {lacking}. Both come from: {SAVE_COMMAND}")
        notes = Notes()
        dra = Dra(objects)
        _warn_of_one_namespace(pods, notes)
        tenants = list(_tenants(pods, dra, notes, source))
        by_node = defaultdict(list)
        for tenant in tenants:
            by_node[tenant.node].append(tenant)
        hosts = []
        for node in nodes:
            with _naming(source, node):
                hosts.append(Host.of(node, by_node.pop(node.metadata.name, []), dra, notes))
        if any(ask.way == GPU for tenant in tenants for ask in tenant.own_asks):
            for host in (each for each in hosts if each.mode == DRA):
                if text := dra.assumption(host.node):
                    notes.add("assumed", text, host.name)
        _note_the_homeless([each for homeless in by_node.values() for each in homeless], notes)
        if uncounted := [host.name for host in hosts if host.is_in_doubt and not host.gpus]:
            notes.add("warning", "no figure has these nodes, whose GPUs are not known", *uncounted)
        return cls([host for host in hosts if host.gpus or host.is_in_doubt], tenants, notes)

    @property
    def mix(self) -> list[Tenant]:
        return [each for each in self.tenants if each.is_in_mix]


def _tenants(pods: Sequence[Pod], dra: Dra, notes: Notes, source: str) -> Iterator[Tenant]:
    for pod in pods:
        if pod.status.phase not in ("Succeeded", "Failed"):
            with _naming(source, pod):
                yield Tenant.of(pod, dra, notes)


def _warn_of_one_namespace(pods: Sequence[Pod], notes: Notes) -> None:
    namespaces = {pod.metadata.namespace for pod in pods}
    if len(namespaces) == 1:
        text = (
            "all pods are of one namespace. If they were listed without -A, "
            "GPUs that other namespaces hold are counted as idle"
        )
        notes.add("warning", text, *namespaces)


def _note_the_homeless(tenants: Sequence[Tenant], notes: Notes) -> None:
    for tenant in tenants:
        if tenant.node and (tenant.asks or tenant.trouble):
            notes.add("not_understood", "GPUs held on a node that is not listed", tenant.name)
        elif tenant.trouble:
            notes.add("not_understood", tenant.trouble, tenant.name)
        elif tenant.attached and not tenant.node:
            text = "GPUs taken by NVIDIA_VISIBLE_DEVICES, of which the scheduler knows nothing"
            notes.add("not_understood", text, tenant.name)


@contextmanager
def _naming(source: str, each: Object) -> Iterator[None]:
    try:
        yield
    except QuantityError as error:
        where = f"{source}, {type(each).__name__} {each.metadata.full_name}"
        raise InputError(f"{where}: {error}") from None
