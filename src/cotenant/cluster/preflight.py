"""Checks, without changing anything, that a site is what its file says and can run a plan."""

from collections.abc import Iterator
from uuid import uuid4

from kubernetes.utils import parse_quantity

from cotenant.cluster.agent_pods import collector_pod, load_pod, mps_pod
from cotenant.cluster.api import Cluster
from cotenant.cluster.engine_checks import DRIVER_LABEL, driver_gap
from cotenant.cluster.lease import LEASE_NAMESPACE
from cotenant.cluster.manifests import frontend_pod, tenant_objects, tenant_pod
from cotenant.cluster.model_access import server_volumes
from cotenant.cluster.naming import HOSTNAME_LABEL, LOAD, ROLE_LABEL, Attempt
from cotenant.cluster.node_facts import NodeFacts, is_ready
from cotenant.cluster.node_plugin_gaps import plugin_setting_gaps
from cotenant.cluster.node_settings import Switch, plan_switch
from cotenant.cluster.placement import why_load_stays, why_no_host_pid, why_no_room_for_load
from cotenant.cluster.platform_gaps import platform_gaps
from cotenant.cluster.pod_base import Manifest
from cotenant.spec.mig_instances import instance_spread_gaps
from cotenant.spec.mode_parts import CheckName, Installed
from cotenant.spec.plan import RunPlan
from cotenant.spec.site import Site

_NEED_HOST_PID: tuple[CheckName, ...] = (
    "mps_client",
    "no_mps_in_nvml",
    "compute_cap",
    "mig_instance",
)


def site_problems(cluster: Cluster, site: Site) -> list[str]:
    problems = [
        f"the namespace {name} is missing; create it with: kubectl create namespace {name}"
        for name in (site.namespace, LEASE_NAMESPACE)
        if not cluster.has_namespace(name)
    ]
    node = cluster.node(site.node)
    if node is None:
        return [*problems, f"the cluster has no node {site.node}"]
    facts = NodeFacts.of(node)
    if not is_ready(node):
        problems.append(f"the node {site.node} is not Ready")
    if node.get("spec", {}).get("unschedulable") and not (facts.saved or {}).get("cordoned"):
        problems.append(f"the node {site.node} is cordoned")
    problems += [
        f"the node's label {key} is {facts.labels.get(key, 'unset')}, not {value}; give the right "
        "value under `node_selector` in the site"
        for key, value in {HOSTNAME_LABEL: site.node, **site.node_selector}.items()
        if facts.labels.get(key) != value
    ]
    cores = int(parse_quantity(node["status"]["capacity"]["cpu"]))
    if (wanted := len({*site.device.cores, *site.load_cores})) > cores:
        problems.append(f"the site names {wanted} cores, but the node {site.node} has {cores}")
    return problems


def plan_gaps(cluster: Cluster, plan: RunPlan) -> list[str]:
    """What the cluster lacks for this run, each with the remedy, whoever has the node now."""
    if not plan.on_gpu:
        return [*_missing_claims(cluster, plan), *_no_room_for_load(cluster, plan)]
    node = NodeFacts.read(cluster, plan.site.node).at_rest()
    lacking = [gap for each in plan.installed if (gap := _why_missing(cluster, node, each))]
    runtime = plan.site.runtime_class
    if runtime and not cluster.exists(f"node.k8s.io/v1/runtimeclasses/{runtime}"):
        lacking.append(
            f"there is no RuntimeClass {runtime}: find the site's `runtime_class` and `gpu_access` "
            f"with: cotenant discover {plan.site.node}"
        )
    # Without the stack itself, the later findings would only be its effects.
    return lacking or [
        *plugin_setting_gaps(cluster, plan, node),
        *planned_switch(cluster, plan).gaps,
        *filter(None, [driver_gap(plan, node.labels.get(DRIVER_LABEL))]),
        *platform_gaps(cluster, plan),
        *instance_spread_gaps(plan),
        *_missing_claims(cluster, plan),
        *_untolerated(cluster, plan.site),
        *_no_room_for_load(cluster, plan),
        *_refusals(cluster, plan),
    ]


def planned_switch(cluster: Cluster, plan: RunPlan) -> Switch:
    node = NodeFacts.read(cluster, plan.site.node, with_dra=bool(plan.node.dra_driver))
    return plan_switch(plan.node, node.at_rest(), plan.site)


def all_objects(
    plan: RunPlan, attempt: Attempt, host_pid: bool = True, load_elsewhere: bool = False
) -> list[Manifest]:
    """Also the pods that an operator would make, which its own object hides from admission."""
    objects = [collector_pod(plan, attempt, host_pid), load_pod(plan, attempt, load_elsewhere)]
    if plan.mode.mps_daemon:
        objects.append(mps_pod(plan, attempt))
    for tenant in plan.tenants:
        objects += tenant_objects(plan, attempt, tenant)
        if plan.engine.operator:
            objects += [tenant_pod(plan, attempt, tenant), frontend_pod(plan, attempt, tenant)]
    return objects


def node_versions(cluster: Cluster, site: Site) -> dict[str, str]:
    info = (cluster.node(site.node) or {}).get("status", {}).get("nodeInfo", {})
    return cluster.versions() | {
        "kubelet": info.get("kubeletVersion"),
        "container_runtime": info.get("containerRuntimeVersion"),
        "kernel": info.get("kernelVersion"),
    }


def _why_missing(cluster: Cluster, node: NodeFacts, needed: Installed) -> str | None:
    if needed.object:
        return (
            None if cluster.exists(needed.object) else f"there is no {needed.object}: {needed.fix}"
        )
    if needed.condition:
        met = needed.condition in node.true_conditions
        return None if met else f"the node's {needed.condition} is not True: {needed.fix}"
    value = node.labels.get(needed.label or "")
    if value is None and needed.may_be_unset:
        return None
    number = int(value) if value and value.isdecimal() else 0
    if value is None or needed.equals not in (None, value) or number < (needed.at_least or 0):
        return f"the node's label {needed.label} is {value or 'unset'}: {needed.fix}"
    return None


def _missing_claims(cluster: Cluster, plan: RunPlan) -> Iterator[str]:
    namespace = plan.site.namespace
    volumes = [volume for each in plan.by_workload for volume in server_volumes(each)]
    for claim in dict.fromkeys(volume.claim for volume in volumes):
        if claim and cluster.volume_claim(namespace, claim) is None:
            yield f"the namespace {namespace} has no volume claim {claim}: create it"


def _no_room_for_load(cluster: Cluster, plan: RunPlan) -> list[str]:
    neighbours = [
        each
        for each in all_objects(plan, Attempt(uuid4(), 1))
        if each["kind"] == "Pod" and each["metadata"]["labels"][ROLE_LABEL] != LOAD
    ]
    return list(filter(None, [why_no_room_for_load(cluster, plan, neighbours)]))


def _untolerated(cluster: Cluster, site: Site) -> Iterator[str]:
    for taint in (cluster.node(site.node) or {}).get("spec", {}).get("taints", []):
        passing = taint["key"].startswith(("cotenant/", "node.kubernetes.io/"))
        tolerated = any(each.tolerates(taint) for each in site.tolerations)
        if not (passing or tolerated or taint["effect"] == "PreferNoSchedule"):
            yield f"the node has the taint {taint['key']}: add it to the site's `tolerations`"


def _refusals(cluster: Cluster, plan: RunPlan) -> Iterator[str]:
    attempt = Attempt(uuid4(), 1)
    barred = why_no_host_pid(cluster, plan, attempt)
    needing = [name for name in _NEED_HOST_PID if plan.tenants[0].checks(name)]
    if barred and needing:
        yield f"its proof ({', '.join(needing)}) needs a collector with hostPID, but {barred}"
        return
    for each in all_objects(plan, attempt, not barred, why_load_stays(cluster, plan) is None):
        if refusal := cluster.refusal(each):
            role = each["metadata"]["labels"][ROLE_LABEL]
            yield f"the cluster refuses the {role}'s {each['kind']}: {refusal}"
            return
