"""The steps of a run that start no pod, as plain functions."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from cotenant.analysis.evidence import judge
from cotenant.analysis.pod_output import parse_samples
from cotenant.cluster.channel import Agent
from cotenant.cluster.manifests import pod_programs, programs_config_map
from cotenant.cluster.naming import COLLECTOR, LOAD
from cotenant.cluster.pod_status import container_status
from cotenant.cluster.preflight import node_versions, site_problems
from cotenant.cluster.sweep import remove_leftovers, remove_run
from cotenant.errors import CotenantError
from cotenant.orchestration.run import LiveAttempt, Run, describe_failure
from cotenant.warehouse.measurements import Stage

logger = logging.getLogger(__name__)
_OUR_PACKAGES = ("cotenant", "apache-airflow-core", "apache-airflow-providers-cncf-kubernetes")


def preflight(run: Run) -> None:
    """Opens an attempt, checks the site, and clears away what dead runs left on the node."""
    plan, programs = run.plan, pod_programs()
    fingerprints = plan.fingerprints | {
        f"collectors/{name}": hashlib.sha256(source.encode()).hexdigest()
        for name, source in programs.items()
    }
    run.lease.renew()
    run.row.open_attempt(plan, run.dag_id, run.dag_run_id, fingerprints)
    with run.step() as attempt:
        attempt.keep_json("plan", "plan.json", plan.model_dump(mode="json"))
        if problems := site_problems(run.cluster, plan.site):
            raise CotenantError(f"The site {plan.site.name} is not ready: {'; '.join(problems)}")
        for name in remove_leftovers(run.cluster, plan.site.node, attempt.identity):
            logger.warning("Removed %s, which a dead run had left on the node", name)
        ours = {package: version(package) for package in _OUR_PACKAGES}
        attempt.add_versions(ours | node_versions(run.cluster, plan.site))
        config_map = programs_config_map(plan, attempt.identity, programs)
        attempt.keep_json("manifest", "manifests/programs.json", config_map)
        run.cluster.create_config_map(config_map)


def note_engine_version(attempt: LiveAttempt) -> None:
    plan, tenant = attempt.plan, attempt.plan.tenants[0].name
    printed = attempt.pods.execute(tenant, [plan.engine_runtime.program, *plan.engine.version_args])
    lines = [line.strip() for line in printed.splitlines() if line.strip()]
    stated = next((line for line in lines if "version" in line.lower()), lines[-1] if lines else "")
    attempt.add_versions({"engine": stated, "engine_image": image_of(attempt, tenant)})


def image_of(attempt: LiveAttempt, part: str) -> str:
    """By digest, since a tag can move."""
    status = container_status(attempt.pods.live_pod(part))
    return str(status.get("imageID") or status["image"])


def take_evidence(run: Run, stage: Stage) -> None:
    with run.step() as attempt:
        findings = judge(run.plan.tenants, attempt.pods.observe(pod_programs()["cpu_state.sh"]))
        attempt.measurements.add_evidence(stage, findings)
        for finding in findings:
            logger.info("%s", finding)
        if doubts := [str(each) for each in findings if each.outcome.verdict != "holds"]:
            raise CotenantError(
                f"{run.plan.mode.name} is not proven {stage} the load: {'; '.join(doubts)}"
            )


def store_samples(attempt: LiveAttempt, collector: Agent) -> None:
    """Fetches every batch of the collector that is not stored yet."""
    stored = attempt.artifacts.names()
    for file in collector.call("seal")["files"]:
        if (name := f"samples/{file['name']}") not in stored:
            content = collector.fetch(file)
            attempt.measurements.add_samples(parse_samples(content, name))
            attempt.artifacts.add("samples", name, content)


def teardown(run: Run) -> None:
    """Goes through every part, whatever fails: above all, the node must be given back."""
    errors: list[BaseException] = []
    with _carrying_on(errors):
        if number := run.row.live_attempt():
            _save_what_is_left(LiveAttempt(run, number), errors)
    with _carrying_on(errors):
        logger.info("Removed: %s", ", ".join(remove_run(run.cluster, str(run.run_id))) or "no pod")
        run.lease.release()
    with _carrying_on(errors):
        if number := run.row.live_attempt():
            if errors:
                run.row.note_failure(number, f"teardown: {describe_failure(errors[0])}")
            run.row.close(number)
    if errors:
        raise errors[0]


def verdict(run: Run) -> None:
    """Green only if the warehouse holds a complete, valid and verified result."""
    status, failure = run.row.outcome() or ("not stored", None)
    if status != "succeeded":
        raise CotenantError(f"The run {run.run_id} is {status}: {failure}")
    logger.info("See: SELECT * FROM results.points WHERE run_id = '%s'", run.run_id)


def _save_what_is_left(attempt: LiveAttempt, errors: list[BaseException]) -> None:
    with _carrying_on(errors):
        if attempt.pods.is_running(COLLECTOR):
            with attempt.pods.agent(COLLECTOR) as collector:
                store_samples(attempt, collector)
    for part in (*(tenant.name for tenant in attempt.plan.tenants), LOAD, COLLECTOR):
        with _carrying_on(errors):
            if log := attempt.pods.log(part):
                attempt.artifacts.add("log", f"logs/{part}.log", log)


@contextmanager
def _carrying_on(errors: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # Airflow's timeout too. The teardown raises it at its end.
        logger.exception("A part of the teardown failed")
        errors.append(error)
