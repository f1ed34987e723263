"""The steps of a run that start pods, as plain functions. Each has an operator.

Starts tenants, and whatever takes a tenant's place, through an operator.

The steps of a run that start no pod, as plain functions.
"""

import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version

from cotenant.benchmark.deploy.agent_pods import collector_pod, load_pod, mps_pod
from cotenant.benchmark.deploy.deployment import in_volcano_units
from cotenant.benchmark.deploy.engine_checks import require_driver
from cotenant.benchmark.deploy.manifests import tenant_objects
from cotenant.benchmark.deploy.preflight import node_versions, plan_gaps
from cotenant.benchmark.deploy.scheduling import why_load_stays, why_no_host_pid
from cotenant.benchmark.evidence.gpu_checks import assign_instances
from cotenant.benchmark.metrics.engine import UNKNOWN_VERSION, kv_cache_tokens
from cotenant.benchmark.metrics.gpu_state import IDLE_MARK, parse_outside
from cotenant.benchmark.plan.mig_instances import needs_instance, on_instance
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.benchmark.run import RunAttempt
from cotenant.benchmark.steps.evidence import require_idle_gpus
from cotenant.benchmark.steps.samples import sampling
from cotenant.benchmark.steps.watchers import Watchers
from cotenant.jobs.frozen_files import frozen_trace
from cotenant.kube.naming import COLLECTOR, LOAD, MPS
from cotenant.kube.node.hold import NodeHold
from cotenant.kube.pod_status import container_status
from cotenant.kube.pods import Create, Manifest
from cotenant.probes.execution import InstallTools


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


logger = logging.getLogger(__name__)


def start_collector(attempt: RunAttempt, create: Create, install_probe_tools: InstallTools) -> None:
    """The collector and any probes, so that a run without probes pays for no task of theirs."""
    plan = attempt.plan
    if barred := why_no_host_pid(attempt.job.cluster, plan, attempt.identity):
        logger.warning("The collector keeps to device-level metrics: %s", barred)
    create(COLLECTOR, collector_pod(plan, attempt.identity, not barred))
    with attempt.pods.agent(COLLECTOR) as collector:
        described = collector.call("describe")
        attempt.add_versions(described)
        if plan.on_gpu:
            require_driver(plan, described.get("gpu_driver"))
            require_idle_gpus(attempt, collector)
    Watchers(attempt).start(create, install_probe_tools)


def start_mps_daemon(attempt: RunAttempt, create: Create) -> None:
    # The DAG also has this task while another version of the mode needs a daemon.
    if attempt.plan.mode.mps_daemon:
        attempt.save_json("observation", "mps.json", start_mps(attempt, create))


def deploy_tenants(attempt: RunAttempt, create: Create) -> None:
    """One after the other: servers that start together misjudge each other's memory."""
    plan, previous = attempt.plan, None
    with sampling(attempt) as store_samples:
        for tenant in plan.start_order:
            if previous:
                attempt.pods.await_ready(previous, store_samples)
            attached = fitted_to_node(attempt, tenant)
            objects = tenant_objects(plan, attempt.identity, attached, mps_access(attempt, tenant))
            start_tenant(attempt, tenant, objects, create)
            # AIPerf gets ready meanwhile. No sooner, or a tenant's image would queue behind its.
            if not previous and _may_need_load(attempt):
                start_load_pod(attempt, create)
            previous = tenant.name


def _may_need_load(attempt: RunAttempt) -> bool:
    return attempt.plan.is_search or not set(attempt.plan.levels) <= attempt.job.row.sound_levels()


def start_load_pod(attempt: RunAttempt, create: Create) -> None:
    if stays := why_load_stays(attempt.job.cluster, attempt.plan):
        logger.info("The load pod runs on the device's node: %s", stays)
    create(LOAD, load_pod(attempt.plan, attempt.identity, not stays))


_OUR_PACKAGES = ("cotenant", "apache-airflow-core", "apache-airflow-providers-cncf-kubernetes")


def preflight(attempt: RunAttempt, install_engine: Callable[[RunPlan], None]) -> None:
    """Clear the node of dead runs, check the site, and send the pods' programs to the cluster.

    `install_engine` fetches the engine and the models for a site whose pods cannot do so.
    """
    plan, cluster = attempt.plan, attempt.job.cluster
    attempt.save_json("plan", "plan.json", plan.model_dump(mode="json"))
    _keep_trace(attempt)
    attempt.clear_nodes()
    attempt.require_site_ready(lambda: plan_gaps(cluster, plan))
    install_engine(plan)
    ours = {package: version(package) for package in _OUR_PACKAGES}
    attempt.add_versions(ours | node_versions(cluster, plan.site))
    attempt.send_programs()


def _keep_trace(attempt: RunAttempt) -> None:
    """It is too large for the plan, so the load reads this copy."""
    if trace := attempt.plan.trace:
        content = frozen_trace(attempt.job.frozen, trace.file_name)
        attempt.artifacts.add("plan", trace.file_name, content)


def prepare_node(attempt: RunAttempt) -> None:
    """Switch the node to the mode's settings.

    This comes before the collector starts, since a MIG layout cannot change while NVML is in use.
    """
    if not attempt.plan.on_gpu:  # The DAG has this task for another version of the mode.
        return
    hold = NodeHold(attempt.job.fenced_cluster, attempt.plan.site)
    changes = hold.take(attempt.plan, attempt.identity)
    attempt.save_json("observation", "node-changes.json", [each._asdict() for each in changes])


def note_tenants(attempt: RunAttempt) -> None:
    """Once all are ready: which pods they are, and what their engines say of themselves."""
    metrics = attempt.plan.engine.metrics
    for name in (tenant.name for tenant in attempt.plan.tenants):
        size = None
        if metrics and (page := attempt.pods.metrics_page(name)):
            attempt.artifacts.add("observation", f"metrics/{name}.txt", page.encode())
            size = kv_cache_tokens(page, metrics)
        uid = attempt.pods.live_pod(name)["metadata"]["uid"]
        attempt.measurements.tenants.note(name, pod_uid=uid, kv_cache_tokens=size)
    _note_engine(attempt)


def _note_engine(attempt: RunAttempt) -> None:
    plan = attempt.plan
    stated = attempt.pods.engine_version(plan.tenants[0].name) or UNKNOWN_VERSION
    images = dict.fromkeys(image_of(attempt, each.name) for each in plan.tenants)
    tuning = {"engine_tuning": plan.engine_tuning} if plan.engine_tuning else {}
    attempt.add_versions({"engine": stated, "engine_image": ",".join(images), **tuning})


def image_of(attempt: RunAttempt, part: str) -> str:
    """By digest, since a tag can move."""
    status = container_status(attempt.pods.live_pod(part))
    return str(status.get("imageID") or status["image"])
