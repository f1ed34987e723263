"""The Kubernetes Lease that keeps two jobs off one node, even across Airflow installations.

`fenced` wraps a client so that a job that has lost its lease cannot change anything.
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

# The methods of `Cluster` that change something have names that start with one of these.
_WRITES = ("create", "patch_", "delete_")


class LeaseLostError(CutOffError):
    """The job no longer holds its node, and must leave the node alone."""


class Holding(NamedTuple):
    """Who holds a node's lease: the job's id, and its description for people."""

    holder: str
    owner: str
    # How long ago the lease expired. It is negative while the lease is valid.
    lapsed: timedelta


class NodeLease:
    """Acquires, renews and releases, for one job, the Kubernetes Lease that reserves a node."""

    def __init__(
        self,
        cluster: Cluster,
        node: str,
        holder: str,
        owner: str,
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        """Prepare a lease. `holder` is the job's id; `owner` describes it to those who wait."""
        self._cluster, self.node, self._now = cluster, node, now
        self._holder, self._owner = holder, owner

    def try_acquire(self) -> str | None:
        """Take a free or expired lease and return None, or else return who holds it."""
        current = self._read()
        if current and not self._is_ours(current) and not self._has_expired(current):
            return _owner_of(current)
        try:
            self._write(current)
        except ConflictError:
            return "a run that has just taken it"
        return None

    def owner(self) -> str | None:
        """Return the description of the job that holds the node now, or None if it is free."""
        holding = self.holding()
        return holding.owner if holding and holding.lapsed <= timedelta() else None

    def holding(self) -> Holding | None:
        """Return who holds or last held the lease, or None if there is no lease."""
        if not (current := self._read()):
            return None
        return Holding(current["spec"]["holderIdentity"], _owner_of(current), self._lapsed(current))

    def renew(self) -> None:
        """Extend the lease. Raise `LeaseLostError` if this job does not hold it."""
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
        """Delete the lease if this job holds it. Another job's lease is left alone."""
        current = self._read()
        if current and self._is_ours(current):
            with contextlib.suppress(ConflictError):
                self._cluster.delete_lease(current)

    @contextlib.contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Renew the lease while the block runs. Fail at its end if the lease was lost."""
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


class _Fenced:
    def __init__(self, cluster: Cluster, lease: NodeLease) -> None:
        self._cluster, self._lease = cluster, lease

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_WRITES):
            self._lease.renew()
        return getattr(self._cluster, name)


def fenced(cluster: Cluster, lease: NodeLease) -> Cluster:
    """Return a client that renews the lease before each write, and so fails once the lease is lost.

    A task may have been suspended for so long that another job has taken the node.
    """
    return cast(Cluster, _Fenced(cluster, lease))
