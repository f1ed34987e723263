"""What runs and node jobs have in common: a node's lease, and giving the node back."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

import tenacity
from kubernetes.client import ApiException

from cotenant.cluster.api import Cluster, UnreachableError
from cotenant.cluster.fence import fenced
from cotenant.cluster.lease import NodeLease
from cotenant.cluster.naming import Attempt
from cotenant.cluster.node_autoscalers import keep_node, may_patch_node, release_holder
from cotenant.cluster.node_hold import NodeHold
from cotenant.cluster.node_switch import SwitchError
from cotenant.cluster.sweep import remove_leftovers, remove_run
from cotenant.orchestration.run import describe_failure
from cotenant.spec.node_jobs import JobPlan, PodPlan

logger = logging.getLogger(__name__)


class AttemptRow(Protocol):
    def live_attempt(self) -> int | None: ...

    def note_failure(self, number: int, failure: str, /) -> None: ...


def clear_node(ours: Cluster, plan: PodPlan, attempt: Attempt) -> None:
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
