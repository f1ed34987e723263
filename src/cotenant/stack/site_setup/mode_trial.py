"""Proves a mode on a node that is set up for it, by starting one pod as its first tenant.

The pod is the tenant's own, with its image, volumes and share. In place of the engine it runs
the probe that a run's evidence comes from, so it loads no model.
"""

import shlex
from collections.abc import Iterator

from cotenant.benchmark.deploy.agent_pods import mps_pod, programs_of_run
from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.deploy.manifests import in_volcano_units, shared_objects, tenant_pod
from cotenant.benchmark.evidence.checks import Observation
from cotenant.benchmark.evidence.gpu_checks import GPU_CHECKS
from cotenant.benchmark.evidence.gpu_limits import assign_instances
from cotenant.benchmark.evidence.gpu_observations import GpuObservations, TenantView
from cotenant.benchmark.metrics.gpu_state import Gpu, Inspection, MigInstance
from cotenant.benchmark.plan.mig_instances import needs_instance, on_instance
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.common.errors import CotenantError
from cotenant.config.devices import Inventory
from cotenant.config.templates import CheckName
from cotenant.kube.cleanup import remove_run
from cotenant.kube.client import Cluster
from cotenant.kube.naming import MPS, AttemptId
from cotenant.kube.pods import Manifest
from cotenant.kube.programs import PROBE, PROBE_REPORT, programs_config_map
from cotenant.kube.trial_pods import END_OF_TRIAL, await_end

# Those of a run's checks that need neither an engine nor the collector.
_CHECKS: tuple[CheckName, ...] = ("memory_seen", "sms_seen", "memory_cap")


def try_mode(cluster: Cluster, plan: RunPlan, attempt: AttemptId, idle: Inventory | None) -> str:
    """Return what the pod got, or raise with what went wrong. The caller holds the node's lease.

    `idle` is what the driver said of the GPUs before the trial, and None on a site without any.
    """
    tenant = in_volcano_units(cluster, plan.site, _first_tenant(plan, idle))
    try:
        output = _run_first_tenant(cluster, plan, attempt, tenant)
    finally:
        remove_run(cluster, str(attempt.run_id), plan)
    if idle is None:
        return "a trial tenant has started"
    view = _view(plan, output, idle)
    if problems := list(_problems(view)):
        raise CotenantError("; ".join(problems))
    assert view.device
    cap_mib = view.tenant.grant.memory_limit_mib
    capped = (
        f", and was held to {cap_mib} MiB" if cap_mib and GPU_CHECKS["memory_cap"](view) else ""
    )
    return f"a trial tenant got {view.inside.sms} SMs of {view.device.name}{capped}"


def _first_tenant(plan: RunPlan, idle: Inventory | None) -> Tenant:
    """Return the first tenant, on the MIG instance that a run would give it if it needs one."""
    tenant = plan.tenants[0]
    if idle is None or not needs_instance(tenant):
        return tenant
    gpus = [
        Gpu(
            gpu.uuid,
            mig_instances=[
                MigInstance(each.uuid, each.sms, each.memory_mib)
                for each in gpu.mig_instances or []
                if each.uuid
            ],
        )
        for gpu in idle.gpus
        if gpu.uuid
    ]
    return on_instance(tenant, assign_instances(plan, Inspection(gpus=gpus))[tenant.name])


def _run_first_tenant(cluster: Cluster, plan: RunPlan, attempt: AttemptId, tenant: Tenant) -> str:
    mps = None
    steps = [["echo", END_OF_TRIAL]]
    if plan.on_gpu:
        steps.insert(0, ["python3", PROBE, "look", PROBE_REPORT])
        cluster.create(programs_config_map(plan, attempt, programs_of_run(plan)))
    if plan.mode.mps_daemon:
        cluster.create(mps_pod(plan, attempt))
        with AttemptPods(cluster, plan, attempt).agent(MPS) as daemon:
            mps = daemon.call("start")["tenants"][tenant.name]
    script = " && ".join(map(shlex.join, steps))
    probing = tenant.model_copy(update={"command": [*tenant.launcher, "sh", "-c", script]})
    pod = tenant_pod(plan, attempt, probing, mps)
    for each in (*shared_objects(plan, attempt, tenant), pod):
        cluster.create(each)
    return await_end(cluster, pod, plan.site.image_pull_limit_s).output


def _view(plan: RunPlan, output: str, idle: Inventory) -> TenantView:
    """Return the trial as a run's checks would see it, with the idle GPUs as the outside view."""
    tenant = plan.tenants[0]
    gpus: list[Manifest] = [
        {"uuid": gpu.uuid, "memory_free_mib": gpu.memory_mib - (gpu.memory_used_mib or 0)}
        for gpu in idle.gpus
        if gpu.memory_mib
    ]
    outside = {"host_pid": False, "now": {"gpus": gpus}, "marks": {tenant.name: {"gpus": gpus}}}
    scene = GpuObservations(plan, {tenant.name: Observation("running", 0, [], output)}, outside)
    return TenantView(scene, tenant)


def _problems(view: TenantView) -> Iterator[str]:
    wanted = view.scene.plan.site.devices[view.tenant.slot]
    if view.device is None or (view.tenant.grant.pinned and view.device != wanted):
        seen = ", ".join(view.inside.gpu_uuids) or f"no GPU ({view.inside.error})"
        expected = wanted.uuid if view.tenant.grant.pinned else "one of the site's GPUs"
        yield f"a trial tenant should have got {expected}, but sees {seen}"
        return
    for check in _CHECKS:
        judged = GPU_CHECKS[check](view) if view.tenant.checks(check) else None
        if judged and judged[0] != "holds":
            verdict, expected, observed = judged
            yield f"{check} is {verdict} for a trial tenant: expected {expected}, found {observed}"
