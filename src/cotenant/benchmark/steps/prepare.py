"""The steps of a run that start no pod, as plain functions."""

from collections.abc import Callable
from importlib.metadata import version

from cotenant.benchmark.deploy.preflight import node_versions, plan_gaps
from cotenant.benchmark.metrics.engine import UNKNOWN_VERSION, kv_cache_tokens
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.run import RunAttempt
from cotenant.jobs.frozen_files import frozen_trace
from cotenant.kube.node.hold import NodeHold
from cotenant.kube.pod_status import container_status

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
