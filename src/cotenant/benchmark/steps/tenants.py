"""Starts tenants, and whatever takes a tenant's place, through an operator."""

from collections.abc import Sequence

from cotenant.benchmark.deploy.agent_pods import mps_pod
from cotenant.benchmark.deploy.deployment import in_volcano_units
from cotenant.benchmark.evidence.gpu_checks import assign_instances
from cotenant.benchmark.metrics.gpu_state import IDLE_MARK, parse_outside
from cotenant.benchmark.plan.mig_instances import needs_instance, on_instance
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.benchmark.run import RunAttempt
from cotenant.kube.naming import COLLECTOR, MPS
from cotenant.kube.pods import Create, Manifest


def start_mps(attempt: RunAttempt, create: Create) -> Manifest:
    create(MPS, mps_pod(attempt.plan, attempt.identity))
    with attempt.pods.agent(MPS) as daemon:
        return dict(daemon.call("start"))


def mps_access(attempt: RunAttempt, tenant: Tenant) -> Manifest | None:
    """What the run's own daemon has set up for this tenant."""
    if not attempt.plan.mode.mps_daemon:
        return None
    with attempt.pods.agent(MPS) as daemon:
        return dict(daemon.call("start")["tenants"][tenant.name])


def fitted_to_node(attempt: RunAttempt, tenant: Tenant) -> Tenant:
    """Return the tenant with what only the prepared node can tell: its MIG instance or its units.

    The instances are those seen before the first tenant, so a restart gets the same one again.
    """
    if not needs_instance(tenant):
        return in_volcano_units(attempt.job.cluster, attempt.plan.site, tenant)
    with attempt.pods.agent(COLLECTOR) as collector:
        inspection = parse_outside(collector.call("inspect")).marks[IDLE_MARK]
    return on_instance(tenant, assign_instances(attempt.plan, inspection)[tenant.name])


def start_tenant(
    attempt: RunAttempt, tenant: Tenant, objects: Sequence[Manifest], create: Create
) -> None:
    if attempt.plan.on_gpu:
        # The proof of a memory cap needs to know how much room the GPU had at this moment.
        with attempt.pods.agent(COLLECTOR) as collector:
            collector.call("mark", name=tenant.name, anew=True)
    for each in objects:
        create(tenant.name, each)
