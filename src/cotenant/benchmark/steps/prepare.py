"""The steps of a run that start no pod, as plain functions."""

import hashlib
import logging
from importlib.metadata import version

from cotenant.benchmark.deploy.preflight import node_versions, plan_gaps
from cotenant.benchmark.metrics.engine import UNKNOWN_VERSION, kv_cache_tokens
from cotenant.benchmark.run import LiveAttempt, Run
from cotenant.common.errors import CotenantError
from cotenant.jobs.frozen_files import frozen_trace
from cotenant.jobs.teardown import clear_node
from cotenant.kube.node.facts import site_problems
from cotenant.kube.node.hold import NodeHold
from cotenant.kube.pod_status import container_status
from cotenant.kube.programs import programs_config_map
from cotenant.probes.store import latest_outcomes
from cotenant.stack.gpus.first_use import obtain_for
from cotenant.study.store.judging import judge

logger = logging.getLogger(__name__)
_OUR_PACKAGES = ("cotenant", "apache-airflow-core", "apache-airflow-providers-cncf-kubernetes")


def preflight(run: Run) -> None:
    """Opens an attempt, checks the site, and clears away what dead runs left on the node."""
    plan, programs = run.plan, run.programs
    fingerprints = plan.fingerprints | {
        f"collectors/{name}": hashlib.sha256(source.encode()).hexdigest()
        for name, source in programs.items()
    }
    run.lease.renew()
    if run.row.open_attempt(plan, run.dag_id, run.dag_run_id, fingerprints) > 1:
        judge(run.warehouse, run.run_id)  # The stored verdict tells of the earlier failure.
    with run.step() as attempt:
        attempt.keep_json("plan", "plan.json", plan.model_dump(mode="json"))
        _keep_trace(attempt)
        clear_node(run.fenced_cluster, plan, attempt.identity)
        if problems := site_problems(run.cluster, plan.site) or plan_gaps(run.cluster, plan):
            raise CotenantError(f"The site {plan.site.name} is not ready: {'; '.join(problems)}")
        obtain_for(plan)
        ours = {package: version(package) for package in _OUR_PACKAGES}
        attempt.add_versions(ours | node_versions(run.cluster, plan.site))
        config_map = programs_config_map(plan, attempt.identity, programs)
        attempt.keep_json("manifest", "manifests/programs.json", config_map)
        run.fenced_cluster.create_config_map(config_map)


def _keep_trace(attempt: LiveAttempt) -> None:
    """It is too large for the plan, so the load reads this copy."""
    if trace := attempt.plan.trace:
        content = frozen_trace(attempt.run.frozen, trace.file_name)
        attempt.artifacts.add("plan", trace.file_name, content)


def prepare_node(run: Run) -> None:
    """Before the collector starts: a MIG layout cannot change while NVML is in use."""
    if not run.plan.on_gpu:  # The DAG has this task for another version of the mode.
        return
    with run.step() as attempt:
        hold = NodeHold(run.fenced_cluster, run.plan.site)
        changes = hold.take(run.plan, attempt.identity)
        attempt.keep_json("observation", "node-changes.json", [each._asdict() for each in changes])


def note_tenants(attempt: LiveAttempt) -> None:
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


def _note_engine(attempt: LiveAttempt) -> None:
    plan = attempt.plan
    stated = attempt.pods.engine_version(plan.tenants[0].name) or UNKNOWN_VERSION
    images = dict.fromkeys(image_of(attempt, each.name) for each in plan.tenants)
    tuning = {"engine_tuning": plan.engine_tuning} if plan.engine_tuning else {}
    attempt.add_versions({"engine": stated, "engine_image": ",".join(images), **tuning})


def image_of(attempt: LiveAttempt, part: str) -> str:
    """By digest, since a tag can move."""
    status = container_status(attempt.pods.live_pod(part))
    return str(status.get("imageID") or status["image"])


def verdict(run: Run) -> None:
    """Green only if the warehouse holds a complete, valid and verified result."""
    status, failure = run.row.outcome() or ("not stored", None)
    if status != "not stored":
        judge(run.warehouse, run.run_id)
    probes = latest_outcomes(run.warehouse, run.run_id) if run.plan.watchers else {}
    for name, probe in probes.items():
        if probe.status != "succeeded":
            logger.warning("The probe %s, beside the tenants, failed: %s", name, probe.failure)
    if status != "succeeded":
        raise CotenantError(f"The run {run.run_id} has the status {status}: {failure}")
    logger.info("See: SELECT * FROM results.points WHERE run_id = '%s'", run.run_id)
