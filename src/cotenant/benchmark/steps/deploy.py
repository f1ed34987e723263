"""The steps of a run that start pods, as plain functions. Each has an operator."""

import logging

from cotenant.benchmark.deploy.agent_pods import collector_pod, load_pod
from cotenant.benchmark.deploy.engine_checks import require_driver
from cotenant.benchmark.deploy.manifests import tenant_objects
from cotenant.benchmark.deploy.scheduling import why_load_stays, why_no_host_pid
from cotenant.benchmark.run import RunAttempt
from cotenant.benchmark.steps.evidence import require_idle_gpus
from cotenant.benchmark.steps.samples import sampling
from cotenant.benchmark.steps.tenants import fitted_to_node, mps_access, start_mps, start_tenant
from cotenant.benchmark.steps.watchers import Watchers
from cotenant.kube.naming import COLLECTOR, LOAD
from cotenant.kube.pods import Create
from cotenant.probes.execution import InstallTools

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
