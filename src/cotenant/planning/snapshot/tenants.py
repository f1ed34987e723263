"""A pod, as what it takes and where it may go."""

from dataclasses import dataclass, field
from typing import Self

from cotenant.planning.snapshot.asks import attached_devices, is_reservation, read_asks
from cotenant.planning.snapshot.devices import Ask, NotUnderstoodError, is_gpu_resource
from cotenant.planning.snapshot.dra import IMPLICIT_RESOURCES, Dra, has_unread_selectors
from cotenant.planning.snapshot.notes import Notes
from cotenant.planning.snapshot.objects import Pod
from cotenant.planning.snapshot.quantities import Amounts, pod_requests


@dataclass
class Tenant:
    pod: Pod
    # Of all but GPUs.
    requests: Amounts
    is_reservation: bool = False
    own_asks: tuple[Ask, ...] = ()
    # Those of `own_asks` that no DRA claim accounts for.
    asks_to_book: tuple[Ask, ...] = ()
    # By the claim's name, since pods can share one.
    claims: dict[str, list[Ask]] = field(default_factory=dict)
    # Where those claims already hold GPUs.
    claimed_node: str = ""
    attached: set[str] = field(default_factory=set)
    # Why it is not known what it takes of the GPUs.
    trouble: str = ""

    @classmethod
    def of(cls, pod: Pod, dra: Dra, notes: Notes) -> Self:
        requests = pod_requests(pod.spec)
        others = Amounts({key: n for key, n in requests.items() if not is_gpu_resource(key)})
        tenant = cls(pod, others, is_reservation(pod, requests))
        try:
            tenant.own_asks = read_asks(pod, requests)
            held = {IMPLICIT_RESOURCES.get(each, each) for each in dra.resources_held_by_claim(pod)}
            tenant.asks_to_book = tuple(ask for ask in tenant.own_asks if ask.way not in held)
            tenant._read_claims(dra, notes)
        except NotUnderstoodError as error:
            tenant.trouble = str(error)
        # Plugins and exporters see every GPU in this way too, but run nothing on them.
        if not (tenant.asks or tenant.is_daemon):
            tenant.attached = attached_devices(pod)
        return tenant

    @property
    def name(self) -> str:
        return self.pod.metadata.full_name

    @property
    def node(self) -> str:
        return self.pod.spec.node_name

    @property
    def asks(self) -> tuple[Ask, ...]:
        return (*self.own_asks, *(ask for asks in self.claims.values() for ask in asks))

    @property
    def is_daemon(self) -> bool:
        """A DaemonSet's, or a static pod."""
        owners = self.pod.metadata.owner_references
        return any(each.kind in ("DaemonSet", "Node") for each in owners)

    @property
    def is_terminating(self) -> bool:
        return self.pod.metadata.deletion_timestamp is not None

    @property
    def is_in_mix(self) -> bool:
        """Whether it stands for the work that may come."""
        is_apart = self.is_daemon or self.is_reservation or self.is_terminating or self.trouble
        return bool(self.asks) and not is_apart

    def _read_claims(self, dra: Dra, notes: Notes) -> None:
        try:
            claims = dra.claims_of(self.pod)
        except NotUnderstoodError:
            if not self.own_asks:
                raise
            text = "a pod that asks for GPUs by resource has its claims for other devices"
            notes.add("assumed", text, self.name)
            return
        for claim in claims:
            if asks := dra.asks(claim):
                self.claims[claim.metadata.full_name] = asks
                self.claimed_node = self.claimed_node or dra.node_of(claim)
            if has_unread_selectors(claim):
                text = "any GPU of its class suits a claim, as its CEL selectors are not evaluated"
                notes.add("assumed", text, self.name)
