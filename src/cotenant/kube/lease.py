"""The lease that keeps two runs off one node, even runs of different Airflow installations.

Keeps a run that has lost its node from changing anything there.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, cast

from cotenant.common.errors import CotenantError, CutOffError
from cotenant.kube.client import Cluster, ConflictError
from cotenant.kube.pods import Manifest

LEASE_NAMESPACE = "cotenant-system"
LEASE_DURATION_S = 180
_RENEW_EVERY_S = 30
_OWNER_ANNOTATION = "cotenant/owner"
logger = logging.getLogger(__name__)


class LeaseLostError(CutOffError):
    """The run does not hold its node, and must leave it alone."""


class Holding(NamedTuple):
    holder: str
    owner: str
    # How long ago it expired. Negative while it holds.
    lapsed: timedelta


class NodeLease:
    def __init__(
        self,
        cluster: Cluster,
        node: str,
        holder: str,
        owner: str,
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        """`holder` identifies the run; `owner` describes it to whoever has to wait."""
        self._cluster, self.node, self._now = cluster, node, now
        self._holder, self._owner = holder, owner

    def try_acquire(self) -> str | None:
        """None once the lease is ours; else who has it. A dead owner's lease expires."""
        current = self._read()
        if current and not self._is_ours(current) and not self._has_expired(current):
            return _owner_of(current)
        try:
            self._write(current)
        except ConflictError:
            return "a run that has just taken it"
        return None

    def owner(self) -> str | None:
        """Who has the node now, if anyone does."""
        holding = self.holding()
        return holding.owner if holding and holding.lapsed <= timedelta() else None

    def holding(self) -> Holding | None:
        if not (current := self._read()):
            return None
        return Holding(current["spec"]["holderIdentity"], _owner_of(current), self._lapsed(current))

    def renew(self) -> None:
        # A conflict is most likely another task of this run, renewing at the same moment.
        for _ in range(3):
            current = self._read()
            if current is None or not self._is_ours(current):
                now_held = f"{_owner_of(current)} has it" if current else "it was released"
                raise LeaseLostError(f"This run does not hold the lease on {self.node}: {now_held}")
            with contextlib.suppress(ConflictError):
                self._write(current)
                return
        raise CotenantError(f"The lease on {self.node} keeps changing, and could not be renewed")

    def release(self) -> None:
        """Does nothing to a successor's lease."""
        current = self._read()
        if current and self._is_ours(current):
            with contextlib.suppress(ConflictError):
                self._cluster.delete_lease(current)

    @contextlib.contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Renews the lease while a step runs. A step that ends without it has failed."""
        self.renew()
        finished = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(finished,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            finished.set()
            renewer.join()
        self.renew()

    def _renew_until(self, finished: threading.Event) -> None:
        while not finished.wait(_RENEW_EVERY_S):
            try:
                self.renew()
            except Exception:
                # The lease outlasts several misses, and the step's end checks it again.
                logger.exception("Could not renew the lease on %s", self.node)

    def _read(self) -> Manifest | None:
        return self._cluster.lease(LEASE_NAMESPACE, self.node)

    def _is_ours(self, lease: Manifest) -> bool:
        return bool(lease["spec"].get("holderIdentity") == self._holder)

    def _has_expired(self, lease: Manifest) -> bool:
        return self._lapsed(lease) > timedelta()

    def _lapsed(self, lease: Manifest) -> timedelta:
        spec = lease["spec"]
        lifetime = timedelta(seconds=spec["leaseDurationSeconds"])
        return self._now() - datetime.fromisoformat(spec["renewTime"]) - lifetime

    def _write(self, current: Manifest | None) -> None:
        version = {"resourceVersion": current["metadata"]["resourceVersion"]} if current else {}
        self._cluster.write_lease(
            {
                "metadata": {
                    "name": self.node,
                    "namespace": LEASE_NAMESPACE,
                    "annotations": {_OWNER_ANNOTATION: self._owner},
                    **version,
                },
                "spec": {
                    "holderIdentity": self._holder,
                    "leaseDurationSeconds": LEASE_DURATION_S,
                    "renewTime": self._now().isoformat(timespec="microseconds"),
                },
            }
        )


def _owner_of(lease: Manifest) -> str:
    annotations = lease["metadata"].get("annotations", {})
    return str(annotations.get(_OWNER_ANNOTATION, lease["spec"].get("holderIdentity")))


_WRITES = ("create", "patch_", "delete_")


class _Fenced:
    def __init__(self, cluster: Cluster, lease: NodeLease) -> None:
        self._cluster, self._lease = cluster, lease

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_WRITES):
            self._lease.renew()
        return getattr(self._cluster, name)


def fenced(cluster: Cluster, lease: NodeLease) -> Cluster:
    """Each write renews the lease first. A task may have been frozen while the lease passed on."""
    return cast(Cluster, _Fenced(cluster, lease))
