"""Refuses a run that cannot fit its site, or that the site has not consented to."""

from cotenant.errors import InputError
from cotenant.spec.faults import needs_consent
from cotenant.spec.rate_search import usable_rates
from cotenant.spec.run_plan import RunPlan
from cotenant.spec.schedules import MAX_POINT_REQUESTS, request_counts
from cotenant.spec.serving import CHAT_TEMPLATE_TOKENS, request_tokens
from cotenant.spec.templates import Suite, Workload

MAX_LOAD_S = 12 * 3600
# Each has an AIPerf in the one load pod, which takes about half a GiB.
MAX_TENANTS = 64
# AIPerf makes a tenant's prompts up front, in memory.
MAX_PROMPT_TOKENS = 20_000_000


def check_fit(plan: RunPlan) -> None:
    params, site = plan.params, plan.site
    if site.device.kind not in plan.engine.device_kinds:
        raise InputError(f"engine: {plan.engine.name} does not run on a {site.device.kind.upper()}")
    if params.gpus > len(site.devices):
        raise InputError(f"gpus: {params.gpus}, but the site {site.name} has {len(site.devices)}")
    if (servers := params.gpus * params.tenants) > MAX_TENANTS:
        raise InputError(f"gpus x tenants is {servers} servers; the limit is {MAX_TENANTS}")
    workloads = plan.workloads or [plan.workload] * params.tenants
    sizes = [each.weights_mib for each in workloads]
    if sum(sizes) > site.device.memory_mib:
        terms = " + ".join(map(str, sizes)) if plan.workloads else f"{len(sizes)} x {sizes[0]}"
        raise InputError(
            f"tenants: {terms} MiB of weights is {sum(sizes)} MiB, but the device has "
            f"{site.device.memory_mib} MiB"
        )
    limited: list[Workload | Suite] = [*workloads, plan.suite]
    for each in limited:
        if (
            each.context_tokens
            and (tokens := request_tokens(params, plan.trace)) > each.context_tokens
        ):
            raise InputError(
                f"input_tokens and output_tokens, with {CHAT_TEMPLATE_TOKENS} for the chat "
                f"template, add up to {tokens}, but {each.name} takes at most {each.context_tokens}"
            )
    volumes = [volume for each in workloads for volume in each.volumes]
    for volume in volumes:
        if any(other.path == volume.path and other != volume for other in volumes):
            raise InputError(f"models: their workloads mount different volumes at {volume.path}")


def check_load(plan: RunPlan) -> None:
    params = plan.params
    if plan.load_s > MAX_LOAD_S:
        levels = "concurrency" if params.arrival == "closed" else "rates"
        raise InputError(
            f"{levels} x trials x duration_s is {plan.load_s} s of load; "
            f"the limit is {MAX_LOAD_S} s"
        )
    if params.arrival != "closed" and plan.suite.request_counts:
        raise InputError(
            f"arrival: the suite {plan.suite.name} counts the requests of a closed loop; "
            f"choose another for {params.arrival} arrivals"
        )
    if plan.trace and not all(plan.trace.requests_by_tenant):
        raise InputError(f"trace: {plan.trace.name} has too few requests to give each tenant one")
    if plan.is_search:
        if not params.has_slo:
            raise InputError("search: it needs an SLO; set slo_ttft_ms, slo_itl_ms or both")
        usable_rates(params)
        return
    for rate in params.rates:
        counts = request_counts(params, rate)
        if not all(counts):
            raise InputError(
                f"rates: {rate:g} a second for {params.duration_s} s leaves tenant-"
                f"{counts.index(0) + 1} without a request; raise it or duration_s"
            )
        if sum(counts) > MAX_POINT_REQUESTS:
            raise InputError(
                f"rates x duration_s is {sum(counts)} requests in one point; the limit is "
                f"{MAX_POINT_REQUESTS}"
            )


def check_consent(plan: RunPlan) -> None:
    site, faults = plan.site, dict.fromkeys(case.fault for case in plan.fault_cases)
    risky = [fault for fault in faults if needs_consent(fault, plan.on_gpu)]
    if barred := [fault for fault in risky if fault not in site.may_inject]:
        raise InputError(
            f"faults: {', '.join(barred)} can reach other work on the GPU. To consent, list them "
            f"under `may_inject` in the site {site.name}"
        )
    if risky and not site.telemetry.host_pid:
        raise InputError(
            f"faults: {', '.join(risky)} may run only on a GPU with no foreign process, and "
            f"without telemetry.host_pid the site {site.name} cannot show that"
        )
