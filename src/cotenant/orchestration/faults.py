"""The fault stage: one trial after another, each from a healthy state and stored as it ends."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import msgspec

from cotenant.analysis.fault_effects import Harm, Neighbour, judge_trial, rests_on_speed
from cotenant.analysis.fault_proof import prove
from cotenant.cluster.naming import CANARY, COLLECTOR, MPS, frontend_of
from cotenant.cluster.pod_status import container_state, ending_of
from cotenant.errors import CotenantError
from cotenant.orchestration.evidence import CastEvidence, prove_cast
from cotenant.orchestration.fault_cast import Cast
from cotenant.orchestration.fault_watch import TrialWatch
from cotenant.orchestration.run import LiveAttempt
from cotenant.orchestration.samples import store_samples
from cotenant.orchestration.tenant_start import Create
from cotenant.spec.faults import FaultCase, ends_a_context, needs_consent
from cotenant.spec.plan import RunPlan
from cotenant.warehouse.fault_rows import TrialResult
from cotenant.warehouse.telemetry import Telemetry

logger = logging.getLogger(__name__)


def inject_faults(attempt: LiveAttempt, create: Create) -> None:
    plan, rows = attempt.plan, attempt.faults
    settled = rows.settled()
    for fault in plan.params.faults:
        if reason := plan.why_not_injected(fault):
            logger.info("%s does not apply: %s", fault, reason)
            for case in {FaultCase(victim, fault, 1) for victim in plan.params.victims} - settled:
                rows.add(case, TrialResult("not_applicable", reason))
    cast, doubts = Cast(attempt, create), []
    cases = [case for case in plan.fault_cases if case not in settled]
    for case in cases:
        attempt.require_store()
        cast.restore(case.victim)
        result = _try(attempt, cast, case)
        with attempt.pods.agent(COLLECTOR) as collector:
            store_samples(attempt, collector)
        result = unless_host_was_busy(attempt.measurements.telemetry, plan, case, result)
        rows.add(case, result)
        _log(case, result)
        # After the last trial the teardown clears up, unless there is a replacement to time.
        if case != cases[-1] or not all(each.harm.survived for each in result.neighbours):
            _clear_up(attempt, cast, case, result)
        doubts += [f"{case.name}: {result.reason}"] * (result.verdict == "inconclusive")
    if doubts:
        raise CotenantError(f"These fault trials are inconclusive: {'; '.join(doubts)}")


def unless_host_was_busy(
    telemetry: Telemetry, plan: RunPlan, case: FaultCase, result: TrialResult
) -> TrialResult:
    """Make a CPU trial inconclusive if other programs' work could explain its verdict."""
    if result.span and rests_on_speed(case.fault, result.verdict):
        start_ns = result.span.injected_ns - round(plan.suite.fault_baseline_s * 1e9)
        if reason := telemetry.why_host_was_busy(plan, start_ns, result.span.until_ns):
            return replace(result, verdict="inconclusive", reason=reason)
    return result


def _try(attempt: LiveAttempt, cast: Cast, case: FaultCase) -> TrialResult:
    plan = attempt.plan
    cast.start_offender(case.fault)
    evidence = prove_cast(attempt)
    findings = msgspec.json.encode(evidence.findings)
    attempt.keep_if_possible("observation", f"faults/{case.name}/evidence.json", findings)
    if doubt := _why_unfit(evidence, needs_consent(case.fault, plan.on_gpu)):
        return TrialResult("inconclusive", f"it was not injected: {doubt}")
    devices = dict(evidence.devices)
    device, no_canary = devices.pop(plan.offender.name), None
    # Tenants on other GPUs are canaries as they are.
    if set(devices.values()) == {device}:
        canary_device, no_canary = cast.add_canary(device)
        devices |= {CANARY: canary_device} if canary_device else {}
    servers = [name for name in devices if case.victim == "server" and name != CANARY]
    loops = [name for name in devices if name not in servers]
    uuids = {each.name: each.uuid for each in plan.site.devices if each.uuid}
    watched = [uuids[name] for name in set(devices.values()) if name in uuids]
    with ExitStack() as stack:
        watch = TrialWatch(attempt, case, servers, loops, stack)
        if sickness := watch.baseline():
            return TrialResult("inconclusive", f"it was not injected: {sickness}", device=device)
        attempt.require_current()
        earlier = watch.xids(watched)
        span = watch.inject()
        harms = watch.harms(span)
        xids = _xids_since(earlier, watch.xids(watched))
    _require_no_other_cause(attempt, case, list(devices))
    neighbours = [
        _neighbour(attempt, name, own, own == device, harms[name], xids.get(uuids.get(own, "")))
        for name, own in devices.items()
    ]
    proof = prove(case.fault, watch.facts, None if plan.on_gpu else plan.offender_cap_mib)
    return TrialResult(*judge_trial(proof, neighbours), proof, device, span, no_canary, neighbours)


def _require_no_other_cause(attempt: LiveAttempt, case: FaultCase, neighbours: list[str]) -> None:
    """No fault deletes a pod or ends our own daemon, and that harm must not be charged to one."""
    plan, pods = attempt.plan, attempt.pods
    fronts = [frontend_of(name) for name in neighbours if name != CANARY]
    for part in neighbours + fronts * bool(plan.engine.operator and case.victim == "server"):
        if container_state(pods.pod(part)) == "deleted":
            raise CotenantError(f"The pod of {part} was deleted during the trial {case.name}")
    if plan.mode.mps_daemon:
        pods.live_pod(MPS)


def _why_unfit(evidence: CastEvidence, is_risky: bool) -> str | None:
    doubts = [str(each) for each in evidence.findings if each.outcome.verdict != "holds"]
    if is_risky and not any(each.check == "no_foreign_process" for each in evidence.findings):
        doubts.append("without hostPID, a foreign process on the GPU cannot be ruled out")
    return "; ".join(doubts) or None


def _xids_since(
    earlier: Mapping[str, list[int] | None], now: Mapping[str, list[int] | None]
) -> dict[str, list[int]]:
    return {
        uuid: found[len(before) :]
        for uuid, found in now.items()
        if found is not None and (before := earlier[uuid]) is not None
    }


def _neighbour(
    attempt: LiveAttempt, name: str, device: str, shares: bool, harm: Harm, xids: list[int] | None
) -> Neighbour:
    exit_code = (ending_of(attempt.pods.pod(name)) or {}).get("exitCode")
    return Neighbour(name, "victim" if shares else "canary", device, harm, exit_code, xids)


def _clear_up(attempt: LiveAttempt, cast: Cast, case: FaultCase, result: TrialResult) -> None:
    """Whatever may have been harmed goes. The dead are replaced at once, to time it."""
    started = time.monotonic()
    fit = {each.name for each in result.neighbours if each.harm.effect in ("unharmed", "slowed")}
    if ends_a_context(case.fault) or result.verdict not in ("isolated", "slowed"):
        cast.spoil_mps()
    cast.remove({CANARY, *(each.name for each in attempt.plan.tenants)} - fit)
    if dead := [each.name for each in result.neighbours if not each.harm.survived]:
        removal_s = time.monotonic() - started
        for name, start_s in cast.restore(case.victim).items():
            if name in dead:
                attempt.faults.note_replacement(case, name, removal_s + start_s)


def _log(case: FaultCase, result: TrialResult) -> None:
    why = result.reason or (result.proof and f"the offender: {result.proof.observed}")
    logger.info("Stored %s: %s (%s)", case.name, result.verdict, why)
    for each in result.neighbours:
        harm = each.harm
        slowdown = f"slowdown {harm.slowdown:.2f}" if harm.slowdown else "no slowdown figure"
        logger.info("%s (%s): %s; %s", each.name, each.role, harm.effect, harm.error or slowdown)
