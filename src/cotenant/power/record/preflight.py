"""Checks before a power run's first stress that the site is ready and has a working meter."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

from cotenant.benchmark.deploy.preflight import node_versions, plan_gaps, require_driver
from cotenant.benchmark.metrics.pod_output import Sample
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.steps.evidence import require_usable_gpus
from cotenant.common.errors import CotenantError
from cotenant.config.site import Site
from cotenant.kube.agents import Agent
from cotenant.kube.node.hold import NodeHold
from cotenant.kube.pods import COLLECTOR, Create
from cotenant.power.params import ENERGY_SOURCES
from cotenant.power.record.node_meters import NVML_READING, choose_nvml_reading
from cotenant.power.record.pods import clock_lock_pod, power_collector_pod, reads_rapl
from cotenant.power.record.recorder import (
    PowerAttempt,
    PowerJob,
    fetch_samples,
    pods_of,
    reads_prometheus,
    rows_of,
)
from cotenant.power.train.recording import Machine

logger = logging.getLogger(__name__)
# Long enough for a few NVML readings.
_NVML_TRIAL_S = 1.5


def preflight(
    attempt: PowerAttempt, create: Create, install_engine: Callable[[RunPlan], None]
) -> None:
    """Check the site, start the collector, find the meters, and begin the recording."""
    plan, cluster = attempt.plan, attempt.job.cluster
    attempt.save_json("plan", "plan.json", plan.model_dump(mode="json"))
    attempt.clear_nodes()
    attempt.require_site_ready(lambda: plan_gaps(cluster, plan.run))
    if plan.serves:
        install_engine(plan.run)
    if plan.params.clock_steps and (
        refusal := cluster.refusal(clock_lock_pod(plan, attempt.identity))
    ):
        raise CotenantError(f"The cluster refuses the pod that locks clocks: {refusal}")
    attempt.send_programs()
    if plan.on_gpu:
        NodeHold(attempt.job.fenced_cluster, plan.site).take(plan.run, attempt.identity)
    _start_collector(attempt, create)
    with pods_of(attempt).agent(COLLECTOR) as collector:
        facts = collector.call("describe")
        if plan.serves:
            require_driver(plan.run, facts.get("gpu_driver"))
        if plan.on_gpu:
            require_usable_gpus(plan.run, collector, partial(attempt.save_json, "observation"))
        facts |= _find_meters(attempt.job, collector, facts)
    versions = {"cotenant": version("cotenant")} | node_versions(cluster, plan.site)
    rows_of(attempt).begin(_machine(plan.site, facts | versions))


def _start_collector(attempt: PowerAttempt, create: Create) -> None:
    """Start the collector's pod, with hostPID if the site and the cluster allow it."""
    plan, cluster = attempt.plan, attempt.job.cluster
    pod = partial(power_collector_pod, plan, attempt.identity)
    host_pid = plan.site.telemetry.host_pid and not cluster.refusal(pod(True))
    if not host_pid:
        logger.warning("Without hostPID, the run's own load cannot be told from the background")
        if refusal := cluster.refusal(pod(False)):
            rapl = ". Where it is RAPL's host path, set power.rapl to false" * reads_rapl(plan)
            raise CotenantError(f"The cluster refuses the collector: {refusal}{rapl}")
    create(COLLECTOR, pod(host_pid))


def _find_meters(job: PowerJob, collector: Agent, facts: dict[str, str]) -> dict[str, str]:
    """Return a description of each meter that works, or raise an error if none does."""
    plan = job.plan
    wanted, found, missing = plan.params.energy_sources, dict[str, str](), []
    if plan.on_gpu and "nvml" in wanted:
        time.sleep(_NVML_TRIAL_S)
        samples, _ = fetch_samples(collector)
        if reading := choose_nvml_reading(samples):
            found[NVML_READING] = reading
        else:
            missing.append(
                f"the GPU tells neither its energy nor its power ({_why_no_power(samples)})"
            )
    if "rapl" in facts:
        found["rapl"] = facts["rapl"]
    elif reads_rapl(plan):
        missing.append(facts["rapl_missing"])
    if lines := _check_prometheus(job):
        found["prometheus"] = "; ".join(lines)
    elif "prometheus" in wanted:
        missing.append("the site names no Prometheus meter")
    if left_out := [source for source in ENERGY_SOURCES if source not in wanted]:
        missing.append(f"energy_sources leaves out {' and '.join(left_out)}")
    if not found:
        raise CotenantError(
            f"The site {plan.site.name} has no meter, so no stress was run: {'; '.join(missing)}. "
            "Choose a node with a GPU or RAPL, or give the query of a PDU, a BMC or DCGM under "
            "power.prometheus.meters in the site"
        )
    logger.info("Meters: %s. Not read: %s", found, "; ".join(missing) or "none")
    return found


def _why_no_power(samples: Sequence[Sample]) -> str:
    reasons = (each.missing["power_w"] for each in samples if "power_w" in each.missing)
    return next(reasons, "it reads 0 W")


def _check_prometheus(job: PowerJob) -> list[str]:
    """Test the site's Prometheus queries, and describe them if any of them is a meter.

    A query that does not work raises an error.
    """
    plan, site, params = job.plan, job.plan.site, job.plan.params
    if not ((queries := site.power.prometheus) and reads_prometheus(plan)):
        return []
    with job.open_prometheus(queries, site.node, site.device.uuid) as reader:
        lines = reader.check(min(params.idle_s, params.stress_s))
    return lines if queries.meters else []


def _machine(site: Site, facts: dict[str, str]) -> Machine:
    """Describe the machine for the recording, from the site and the collector's facts."""
    device = site.device
    limit_w = float(facts.pop("power_limit_w")) if "power_limit_w" in facts else None
    if device.uuid:
        name, identity = facts.get("gpu_product", "an unknown GPU"), {"gpu_uuid": device.uuid}
        node_type = f"{name}, {limit_w:g} W" if limit_w else name
    else:
        name = facts.get("cpu_model", "an unknown CPU")
        identity = {"stressed_cores": ",".join(map(str, device.cores))}
        node_type = f"{name}, {facts['cpu_count']} CPUs"
    return Machine(
        machine_id=site.power.machine_id or site.node,
        node_type=node_type,
        device_kind=device.kind,
        device_name=name,
        power_limit_w=limit_w,
        details={"node": site.node, "device": device.name, **identity, **facts},
    )
