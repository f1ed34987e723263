"""The steps of `node_probe`, as plain functions."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from cotenant.common.errors import CotenantError, CutOffError, describe_failure
from cotenant.jobs.job import Job, JobAttempt, open_job, tear_down_job
from cotenant.kube.cleanup import remove_leftovers
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease, fenced
from cotenant.kube.node.facts import foreign_gpu_pods
from cotenant.kube.pods import Create
from cotenant.kube.programs import programs_config_map
from cotenant.probes.execution import STOP_LIMIT_S, Execution, Stage
from cotenant.probes.following import FollowedPod
from cotenant.probes.plan import START_LIMIT_S, ProbePlan
from cotenant.probes.pods import Place, guest_on, unfit_nodes
from cotenant.probes.store import ProbeOwner, latest_outcomes

logger = logging.getLogger(__name__)
# AIPerf takes several times as long to start.
_GUEST_LOOK_S = 2


def with_fit_nodes(plan: ProbePlan, cluster: Cluster) -> ProbePlan:
    unfit = unfit_nodes(cluster, plan.site, plan.nodes, plan.params.node_selector)
    fit = [node for node in plan.nodes if node not in unfit]
    return plan.model_copy(update={"nodes": fit, "unfit_nodes": unfit})


def take_nodes(job: Job[ProbePlan]) -> str | None:
    """What it has to wait for. All nodes or none, so that two jobs never wait for each other."""
    leases = [job.lease, *_other_leases(job)]
    for lease in leases:
        if holder := lease.try_acquire() or guest_on(job.cluster, lease.node):
            for each in leases:
                each.release()
            return f"the node {lease.node}, held by {holder}"
    return None


def preflight(job: Job[ProbePlan]) -> None:
    open_job(job)
    with job.step() as attempt:
        for lease in _other_leases(job):
            remove_leftovers(fenced(job.cluster, lease), lease.node, attempt.identity, job.plan)
        config_map = programs_config_map(job.plan, attempt.identity, job.programs)
        attempt.keep_json("manifest", "manifests/programs.json", config_map)
        job.fenced_cluster.create_config_map(config_map)


def run_probes(attempt: JobAttempt[ProbePlan], create: Create, go_on: Callable[[], None]) -> None:
    """`go_on` fails once the task has been told to stop."""
    job, stage = attempt.job, _stage(attempt)
    outcomes, others = latest_outcomes(job.warehouse, job.job_id), _other_leases(job)
    with ExitStack() as held:
        for lease in others:
            held.enter_context(lease.kept())
        for planned in job.plan.probes:
            if planned.name in outcomes and outcomes[planned.name].status == "succeeded":
                logger.info("An earlier attempt has stored %s", planned.name)
                continue
            go_on()
            attempt.require_current()
            for lease in others:
                lease.renew()
            (execution := Execution(stage, planned)).open()
            try:
                _run(job, execution, create)
            except CutOffError:
                raise  # The teardown closes the probe, and the next attempt repeats it.
            except Exception as error:  # noqa: BLE001 - it is stored, and the next probe runs.
                failure = execution.finish(describe_failure(error))
            else:
                failure = execution.finish()
            if failure and any(pod.was_lost for pod in execution.pods.values()):
                raise CutOffError(f"The pod of {planned.name} was ended from outside: {failure}")


def tear_down(job: Job[ProbePlan]) -> None:
    tear_down_job(job, _finish_open_probes)
    if job.row.live_attempt() is None:
        for lease in _other_leases(job):
            lease.release()


def failed_probes(job: Job[ProbePlan]) -> list[str]:
    outcomes = latest_outcomes(job.warehouse, job.job_id)
    failures = {each.name: "it did not run" for each in job.plan.probes}
    failures |= {name: each.failure or "it did not end" for name, each in outcomes.items()}
    succeeded = {name for name, each in outcomes.items() if each.status == "succeeded"}
    return [f"{name}: {why}" for name, why in failures.items() if name not in succeeded]


def _run(job: Job[ProbePlan], execution: Execution, create: Create) -> None:
    plan, planned = job.plan, execution.planned
    nodes, limit_s = plan.placement(planned), plan.limit_s(planned)
    _require_quiet(job.cluster, nodes, "gpu" in planned.probe.needs)
    execution.fetch_tools()

    def start(is_worker: bool, **setting: Any) -> dict[str, FollowedPod]:
        return {
            pod.name: execution.start(
                pod, Place(node, plan.params.node_selector), create, **setting
            )
            for pod, node in zip(planned.pods, nodes, strict=True)
            if (pod.role == "worker") == is_worker
        }

    workers = start(True, time_limit_s=plan.time_limit_s)
    silent = dict(workers)

    def all_listen() -> bool:
        _require_serving(workers)
        for name in [name for name, pod in silent.items() if pod.is_listening()]:
            del silent[name]
        _mind_the_time(list(silent.values()), limit_s, "it did not open its port")
        return not silent

    execution.wait(all_listen)
    addresses = {name: pod.address for name, pod in workers.items()}
    leaders = list(start(False, time_limit_s=limit_s, workers=addresses).values())

    looked_at = time.monotonic()

    def all_done() -> bool:
        nonlocal looked_at
        # A run's load generator heeds no lease of another node, so the probe has to give way.
        if time.monotonic() - looked_at > _GUEST_LOOK_S:
            _require_quiet(job.cluster, nodes, needs_gpu=False)
            looked_at = time.monotonic()
        _mind_the_time(leaders, limit_s + STOP_LIMIT_S, "it ran past its time limit")
        if all(pod.is_done for pod in leaders):
            return True
        _require_serving({name: pod for name, pod in workers.items() if pod.problem})
        return False

    execution.wait(all_done)


def _require_quiet(cluster: Cluster, nodes: Sequence[str], needs_gpu: bool) -> None:
    for node in dict.fromkeys(nodes):
        if guest := guest_on(cluster, node):
            raise CotenantError(f"it would disturb {guest}, which has come to {node}")
        if needs_gpu and (pods := foreign_gpu_pods(cluster, node)):
            raise CotenantError(f"others' pods use the GPUs of {node}: {', '.join(pods[:10])}")


def _require_serving(workers: Mapping[str, FollowedPod]) -> None:
    for name, pod in workers.items():
        if pod.is_done:
            raise CotenantError(f"{name}: {pod.problem or 'it ended before it had served'}")


def _mind_the_time(pods: Sequence[FollowedPod], limit_s: int, overdue: str) -> None:
    now = time.monotonic()
    for pod in (pod for pod in pods if not pod.is_done):
        if pod.running_since is None and now - pod.known_since > START_LIMIT_S:
            pod.give_up(f"it did not start within {START_LIMIT_S} s")
        elif pod.running_since is not None and now - pod.running_since > limit_s:
            pod.give_up(overdue)


def _finish_open_probes(attempt: JobAttempt[ProbePlan]) -> None:
    for planned in attempt.plan.probes:
        if execution := Execution.resumed(_stage(attempt), planned):
            execution.finish("its task ended before it did")


def _stage(attempt: JobAttempt[ProbePlan]) -> Stage:
    job, owner = attempt.job, ProbeOwner("job_id", attempt.job.job_id, attempt.number)
    return Stage(job.cluster, job.warehouse, job.plan, attempt.identity, owner)


def _other_leases(job: Job[ProbePlan]) -> list[NodeLease]:
    owner = f"{job.dag_id} {job.dag_run_id}"
    return [NodeLease(job.cluster, node, str(job.job_id), owner) for node in job.plan.other_nodes]
