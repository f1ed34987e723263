"""Clears a node of what dead runs have left, and leaves a live run's alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import uuid4

from cotenant.cluster.api import Cluster
from cotenant.cluster.fence import fenced
from cotenant.cluster.lease import Holding, NodeLease
from cotenant.cluster.node_autoscalers import may_patch_node
from cotenant.cluster.node_facts import NodeFacts, pinned_to
from cotenant.cluster.node_hold import NodeHold
from cotenant.cluster.power_clocks import CLOCKS_ANNOTATION
from cotenant.cluster.sweep import attempts_on, remove_attempts
from cotenant.spec.site import Site

# Between two tasks nobody renews a lease, and a busy Airflow can keep a live run waiting.
LAPSE_ALLOWED = timedelta(minutes=30)
_HOLDER_PREFIX = "janitor-"


@dataclass
class Tidied:
    # The run that has the node, and the one from which the lease was taken.
    live: str | None = None
    ousted: str | None = None
    removed: list[str] = field(default_factory=list)
    restored: bool = False


def tidy_node(cluster: Cluster, site: Site, is_over: Callable[[str], bool]) -> Tidied:
    """Remove dead runs' objects from the site's node, and restore it unless a live run has it.

    `is_over` tells whether a run is known to have ended. Another installation's is not.
    """
    lease = NodeLease(cluster, site.node, f"{_HOLDER_PREFIX}{uuid4()}", "the janitor")
    # Before the lease is read: whoever makes an object after this has the lease by then.
    found = attempts_on(cluster, site)
    holding = lease.holding()
    if holding and _is_live(holding, is_over):
        dead = {each for each in found if each.run != holding.holder}
        return Tidied(live=holding.holder, removed=remove_attempts(cluster, site, dead))
    if not (found or holding or _is_changed(cluster, site)):
        return Tidied()
    if lease.try_acquire():  # A run was quicker, and clears the node itself.
        return Tidied(live=now.holder if (now := lease.holding()) else None)
    try:
        with lease.kept():
            ours = fenced(cluster, lease)
            removed = remove_attempts(ours, site, found)
            restored = may_patch_node(site) and _restore(ours, site)
    finally:
        lease.release()
    return Tidied(ousted=holding.holder if holding else None, removed=removed, restored=restored)


def _restore(cluster: Cluster, site: Site) -> bool:
    """Restore the node by its own record, since a site may name neither it nor its GPUs."""
    node = cluster.node(site.node)
    return node is not None and NodeHold(cluster, pinned_to(site, node)).restore()


def _is_live(holding: Holding, is_over: Callable[[str], bool]) -> bool:
    if holding.lapsed <= timedelta():
        return True
    is_janitor = holding.holder.startswith(_HOLDER_PREFIX)
    return holding.lapsed < LAPSE_ALLOWED and not (is_janitor or is_over(holding.holder))


def _is_changed(cluster: Cluster, site: Site) -> bool:
    node = cluster.node(site.node) if may_patch_node(site) else None
    facts = NodeFacts.of(node) if node else None
    return bool(facts and (facts.saved or CLOCKS_ANNOTATION in facts.annotations))
