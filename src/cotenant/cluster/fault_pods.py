"""The pods of a fault trial: the offender, compute loops, the canary and the servers' watcher."""

from cotenant.cluster.agent_pods import PYTHON, agent_command, agent_pod, with_gpus
from cotenant.cluster.manifests import tenant_pod
from cotenant.cluster.model_access import host_volumes
from cotenant.cluster.naming import CANARY, COLLECTOR, WATCHER, Attempt
from cotenant.cluster.pod_base import Manifest, with_container
from cotenant.cluster.programs import with_programs
from cotenant.spec.faults import Fault
from cotenant.spec.plan import RunPlan
from cotenant.spec.templates import Runtime
from cotenant.spec.tenant_plan import Tenant

_AGENT = "fault_agent.py"
# More than it has cores, as a careless neighbour would.
_HOG_THREADS_PER_CORE = 2


def offender_pod(
    plan: RunPlan, attempt: Attempt, tenant: Tenant, fault: Fault, mps: Manifest | None
) -> Manifest:
    settings = {"role": "offender", "fault": fault}
    if plan.on_gpu:
        return _in_place_of(plan, attempt, tenant, settings, mps)
    cap_mib = plan.offender_cap_mib
    threads = _HOG_THREADS_PER_CORE * len(plan.site.device.cores)
    own = {**settings, "cap_mib": cap_mib, "hog_threads": threads}
    capped = {"resources": {kind: {"memory": f"{cap_mib}Mi"} for kind in ("requests", "limits")}}
    return with_container(_in_place_of(plan, attempt, tenant, own, mps), capped)


def loop_pod(plan: RunPlan, attempt: Attempt, tenant: Tenant, mps: Manifest | None) -> Manifest:
    settings = {"role": "loop", "name": tenant.name, "threads": tenant.grant.threads or 1}
    return _in_place_of(plan, attempt, tenant, settings, mps)


def canary_pod(plan: RunPlan, attempt: Attempt, uuid: str) -> Manifest:
    """On that GPU or MIG instance, past every sharing layer."""
    settings = {"role": "loop", "name": CANARY, "threads": 1, "device_kind": "gpu"}
    pod = agent_pod(plan, attempt, CANARY, _AGENT, settings, host_volumes(plan))
    return with_gpus(plan, pod, uuid, "compute,utility")


def watcher_pod(plan: RunPlan, attempt: Attempt) -> Manifest:
    """On the device's node, so that it has the offender's clock."""
    settings = {"role": "watcher", "cores": plan.site.load_cores}
    return agent_pod(plan, attempt, WATCHER, _AGENT, settings, host_volumes(plan))


def _in_place_of(
    plan: RunPlan, attempt: Attempt, tenant: Tenant, settings: Manifest, mps: Manifest | None
) -> Manifest:
    """The tenant's own pod, with its name and its share, but running our program."""
    # A GPU engine's image has a Python, and is known to work under this mode.
    engines_own = Runtime(
        image=plan.for_place(tenant.index).engine_runtime.image, program="python3"
    )
    runtime = engines_own if plan.on_gpu else plan.runtime(COLLECTOR, PYTHON)
    command = agent_command(runtime, _AGENT, settings | {"device_kind": plan.mode.device_kind})
    stand_in = tenant.model_copy(update={"command": [*tenant.launcher, *command]})
    pod = with_container(tenant_pod(plan, attempt, stand_in, mps), {"image": runtime.image})
    return pod if plan.on_gpu else with_programs(pod, attempt)
