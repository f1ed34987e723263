"""What runs and node jobs have in common: a node's lease, and giving the node back.

Clears a node of what dead runs have left, and leaves a live run's alone.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol
from uuid import uuid4

import tenacity
from kubernetes.client import ApiException

from cotenant.common.errors import describe_failure
from cotenant.config.job_plans import JobPlan, PodPlan
from cotenant.config.site import Site
from cotenant.kube.cleanup import attempts_on, remove_attempts, remove_leftovers, remove_run
from cotenant.kube.client import Cluster, UnreachableError
from cotenant.kube.lease import Holding, NodeLease, fenced
from cotenant.kube.naming import AttemptId
from cotenant.kube.node.autoscalers import keep_node, may_patch_node, release_holder
from cotenant.kube.node.clock_lock import CLOCKS_ANNOTATION
from cotenant.kube.node.facts import NodeFacts, pinned_to
from cotenant.kube.node.hold import NodeHold
from cotenant.kube.node.switch import SwitchError

logger = logging.getLogger(__name__)


class AttemptRow(Protocol):
    def live_attempt(self) -> int | None: ...

    def note_failure(self, number: int, failure: str, /) -> None: ...


def clear_node(ours: Cluster, plan: PodPlan, attempt: AttemptId) -> None:
    """Keep autoscalers off the node, and undo what dead runs left there. Needs the lease."""
    if may_patch_node(plan.site):
        keep_node(ours, plan.site.node, str(attempt.run_id))
    for name in remove_leftovers(ours, plan.site.node, attempt, plan):
        logger.warning("Removed %s, which a dead run had left on the node", name)
    if NodeHold(ours, plan.site).restore():
        logger.warning("Restored the node's settings, which a dead run had left changed")


# Once more, beyond the patience of each call.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type((UnreachableError, ApiException)),
    wait=tenacity.wait_fixed(5),
    stop=tenacity.stop_after_attempt(2),
    reraise=True,
)
def give_node_back(cluster: Cluster, lease: NodeLease, plan: PodPlan, holder: str) -> None:
    # A benchmark of CPU cores changes nothing on its node, but a job may step their clocks.
    may_have_changed = plan.on_gpu or isinstance(plan, JobPlan)
    # Without the lease, the node's settings are its holder's business, who restores them first.
    may_restore = may_have_changed and lease.try_acquire() is None
    try:
        with lease.kept() if may_restore else nullcontext():
            removed = remove_run(cluster, holder, plan)
            logger.info("Removed: %s", ", ".join(removed) or "no pod")
            if may_restore:
                NodeHold(fenced(cluster, lease), plan.site).restore()
    except SwitchError:
        lease.release()  # The next run tries again.
        raise
    else:
        lease.release()
    finally:
        if may_patch_node(plan.site):
            release_holder(cluster, plan.site.node, holder)


def end_attempt(
    row: AttemptRow,
    last_steps: Callable[[int], Iterable[Callable[[], object]]],
    give_back: Callable[[], None],
    close: Callable[[int], None],
) -> None:
    """Goes through every part, whatever fails: above all, the node must be given back.

    `last_steps`, of the attempt with this number, run while its pods are still there.
    """
    errors: list[BaseException] = []
    number = None
    with carrying_on(errors):
        if number := row.live_attempt():
            for step in last_steps(number):
                with carrying_on(errors):
                    step()
    with carrying_on(errors):
        if number and row.live_attempt() not in (None, number):
            logger.warning("It has been cleared meanwhile, and its new attempt has the node")
            return
    with carrying_on(errors):
        give_back()
    with carrying_on(errors):
        if number := number or row.live_attempt():
            if errors:
                row.note_failure(number, f"teardown: {describe_failure(errors[0])}")
            close(number)
    if errors:
        raise errors[0]


@contextmanager
def carrying_on(errors: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # Airflow's timeout too. The teardown raises it at its end.
        logger.exception("A part of the teardown failed")
        errors.append(error)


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
