"""The evidence stages: observe, judge, store, and stop the run unless the mode is proven."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cotenant.analysis.evidence import Finding, Observation, judge
from cotenant.analysis.gpu_evidence import inventory_problems, judge_gpus
from cotenant.analysis.gpu_scene import GpuScene, SmUse
from cotenant.analysis.gpu_state import IDLE_MARK, parse_outside
from cotenant.cluster.channel import Agent
from cotenant.cluster.naming import COLLECTOR, MPS
from cotenant.errors import CotenantError
from cotenant.orchestration.run import LiveAttempt, Run
from cotenant.orchestration.samples import store_samples
from cotenant.orchestration.solo_load import sm_use_alone
from cotenant.spec.mode_parts import Check
from cotenant.spec.plan import RunPlan
from cotenant.spec.tenant_plan import Tenant
from cotenant.warehouse.measurements import Stage

logger = logging.getLogger(__name__)


class CastEvidence(NamedTuple):
    findings: list[Finding]
    # Where each tenant's pod was seen to be.
    devices: dict[str, str]


def require_idle_gpus(attempt: LiveAttempt, collector: Agent) -> None:
    collector.call("mark", name=IDLE_MARK)
    require_fit_gpus(attempt.plan, collector, partial(attempt.keep_json, "observation"))


def require_fit_gpus(
    plan: RunPlan, collector: Agent, keep: Callable[[str, object], object]
) -> None:
    """They must be the site's, and in no one's use."""
    answer = collector.call("inspect")
    keep("gpus.json", answer["now"])
    if problems := inventory_problems(plan, parse_outside(answer).now):
        raise CotenantError(f"The GPUs of {plan.site.node} will not do: {'; '.join(problems)}")


def take_evidence(run: Run, stage: Stage) -> None:
    with run.step() as attempt:
        uids = {name: row["pod_uid"] for name, row in attempt.measurements.tenants.read().items()}
        observations = attempt.pods.observe(run.programs["cpu_state.sh"], uids)
        if run.plan.on_gpu:
            findings = _judge_gpus(attempt, stage, observations)
        else:
            findings = judge(run.plan.tenants, observations)
        attempt.measurements.add_evidence(stage, findings)
        for finding in findings:
            logger.info("%s", finding)
        if doubts := [str(each) for each in findings if each.outcome.verdict != "holds"]:
            for tenant in run.plan.tenants:
                attempt.pods.require_not_lost(tenant.name)
            raise CotenantError(
                f"{run.plan.mode.name} is not proven {stage} the load: {'; '.join(doubts)}"
            )


def prove_cast(attempt: LiveAttempt) -> CastEvidence:
    """The mode's own checks, on the offender and its neighbours: a pod can slip out of a mode."""
    plan = attempt.plan
    observations = attempt.pods.observe(attempt.run.programs["cpu_state.sh"])
    if not plan.on_gpu:
        findings = judge([*plan.tenants[:-1], _with_its_cap(plan)], observations)
        return CastEvidence(findings, dict.fromkeys(observations, plan.site.device.name))
    scene = _gpu_scene(attempt, observations)
    devices = {view.tenant.name: view.device.name for view in scene.views if view.device}
    return CastEvidence(judge_gpus(scene), devices)


def _with_its_cap(plan: RunPlan) -> Tenant:
    """Where the node ignores limits, the offender's own limit on its address space holds alone."""
    checks = [check for check in plan.offender.evidence if check.check != "memory_limit"]
    if "limits" not in plan.site.lacks:
        checks.append(Check(check="memory_limit", expect=plan.offender_cap_mib))
    return plan.offender.model_copy(update={"evidence": checks})


def _gpu_scene(attempt: LiveAttempt, observations: Mapping[str, Observation]) -> GpuScene:
    with attempt.pods.agent(COLLECTOR) as collector:
        inspection = collector.call("inspect")
    clients = None
    if attempt.plan.mode.mps_daemon:
        with attempt.pods.agent(MPS) as daemon:
            clients = daemon.call("clients")
    return GpuScene(attempt.plan, observations, inspection, clients)


def _judge_gpus(
    attempt: LiveAttempt, stage: Stage, observations: Mapping[str, Observation]
) -> list[Finding]:
    with attempt.pods.agent(COLLECTOR) as collector:
        store_samples(attempt, collector)
        sm_use: Mapping[str, list[SmUse]] | None
        if stage == "before":
            sm_use = sm_use_alone(attempt, collector)
        else:
            sm_use = attempt.measurements.telemetry.sm_use()
    scene = replace(
        _gpu_scene(attempt, observations), sm_use=sm_use, loaded_alone=stage == "before"
    )
    if stage == "before":
        for view in scene.views:
            attempt.measurements.tenants.note(
                view.tenant.name,
                device=view.device.name if view.device else None,
                gpu_memory_seen_mib=view.inside.total_mib and round(view.inside.total_mib),
                sms=view.inside.sms,
            )
        if digest := scene.views[0].inside.hami_sha256:
            attempt.add_versions({"hami_library_sha256": digest})
    return judge_gpus(scene)
