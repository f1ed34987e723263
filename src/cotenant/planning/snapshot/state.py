"""A whole cluster as it stands: its GPU nodes, and the pods that hold or await GPUs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from cotenant.errors import InputError
from cotenant.planning.snapshot.devices import DRA, GPU
from cotenant.planning.snapshot.documents import SAVE_COMMAND
from cotenant.planning.snapshot.dra import Dra
from cotenant.planning.snapshot.hosts import Host
from cotenant.planning.snapshot.notes import Notes
from cotenant.planning.snapshot.objects import Node, Object, Pod
from cotenant.planning.snapshot.quantities import QuantityError
from cotenant.planning.snapshot.tenants import Tenant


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
