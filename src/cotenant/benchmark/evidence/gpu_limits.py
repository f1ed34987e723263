"""Judges whether a GPU tenant's memory and compute limits were enforced.

Only behaviour counts, since what a stack advertises proves nothing.
"""

from heapq import nlargest
from statistics import fmean

from cotenant.benchmark.evidence.checks import Verdict
from cotenant.benchmark.evidence.gpu_observations import SmUse, TenantView
from cotenant.benchmark.plan.shares import PROBE_STEP_MIB

# CUDA shows less than the card has, and some stacks take their shares of what is left.
TOTAL_TOLERANCE = 0.05
# The most that the probe's own CUDA context is taken to need.
CONTEXT_MIB = 768
# HAMi's limiter works in bursts, and overshoots.
_SM_USE_TOLERANCE_PCT = 15
_IDLE_SM_USE_PCT = 1
# An idle tenant's token bucket is full, and HAMi delays nothing until the load has emptied it.
_SETTLING_S = 10
# Readings come once a second, and a burst with its pause can take several seconds.
_FEWEST_READINGS = 18
# At first and in each burst the tenant runs freely, so its highest readings show its demand.
_DEMAND_READINGS = 3

# A verdict, with what was expected and what was observed.
Judged = tuple[Verdict, str, str]


def memory_cap(view: TenantView) -> Judged | None:
    """Judge the memory limit by the allocation that was tried before the engine started.

    A refusal proves a cap only if the GPU itself still had room. A tenant with a whole GPU is not
    judged.
    """
    grant, report = view.tenant.grant, view.inside.start
    if not grant.allocation_to_try_mib(view.plan.site.device):
        return None
    cap_mib = grant.memory_limit_mib
    expected = (
        f"a cap of {cap_mib} MiB per {grant.memory_limit_covers}" if cap_mib else "no memory limit"
    )
    if report is None or report.allocated_mib is None or report.error:
        cause = report.error if report else view.inside.error
        return "inconclusive", expected, f"no allocation was tried ({cause or 'no report'})"
    got = f"{report.allocated_mib:.0f} MiB"
    if report.refusal is None:
        if cap_mib:
            return "violated", expected, f"not enforced: {got} were granted"
        return "holds", expected, f"no memory limit: {got} were granted, more than its share"
    if report.refusal != "CUDA_ERROR_OUT_OF_MEMORY":
        return "inconclusive", expected, f"{report.refusal} after {got}"
    return _after_refusal(view, report.allocated_mib, expected, got)


def _after_refusal(view: TenantView, allocated_mib: float, expected: str, got: str) -> Judged:
    """Judge an allocation that ran out of memory, by how much the GPU itself had free."""
    grant, gpu = view.tenant.grant, view.gpu_at(view.tenant.name)
    cap_mib = grant.memory_limit_mib
    free_mib = gpu.memory_free_mib if gpu else None
    had_room = grant.memory_limit_covers == "instance" or (
        free_mib is not None and free_mib > allocated_mib + PROBE_STEP_MIB + CONTEXT_MIB
    )
    if not had_room and free_mib is None:
        return "inconclusive", expected, f"refused after {got}, with the GPU's free memory unknown"
    if not cap_mib:
        if had_room:
            return "violated", expected, f"refused after {got}, although the GPU had room"
        return "holds", expected, f"no memory limit: refused after {got}, once the GPU was full"
    if not had_room:
        return "inconclusive", expected, f"the GPU was full after {got}; lower memory_use"
    if allocated_mib < (1 - TOTAL_TOLERANCE) * cap_mib - PROBE_STEP_MIB - CONTEXT_MIB:
        return "violated", expected, f"a lower cap: refused after {got}"
    return _held_within(view, cap_mib, expected, got)


def _held_within(view: TenantView, cap_mib: int, expected: str, got: str) -> Judged:
    """Check that the engine's own memory is within a cap that has refused the probe.

    The probe is another client than the engine, so the engine's use is read from outside.
    """
    covers = view.tenant.grant.memory_limit_covers
    observed = f"per {covers}: a new client was refused after {got}"
    sizes = [each.memory_mib for each in view.processes if each.memory_mib is not None]
    if sizes:
        observed += f"; its {len(sizes)} GPU process(es) hold {sum(sizes):.0f} MiB in all"
    if sum(sizes) > cap_mib + CONTEXT_MIB:
        return "violated", expected, f"not enforced on the server: {observed}"
    return "holds", expected, observed


def compute_cap(view: TenantView) -> Judged | None:
    """Judge HAMi's core limit by the later part of the tenant's busiest stretch of load.

    Loaded alone, the tenant must also show that it wanted more, or it would pass with no limiter.
    Under the real load it need only stay within the limit, in the windows that are long enough.
    """
    if view.observed.sm_use is None:
        return None
    limit_pct = view.tenant.grant.compute_limit_pct or 100
    # A high limit gets less tolerance, so that a GPU that is always busy still exceeds it.
    tolerance_pct = min(_SM_USE_TOLERANCE_PCT, (100 - limit_pct) / 2)
    is_alone = view.observed.loaded_alone
    when = "when loaded alone" if is_alone else "under the load"
    expected = f"at most {limit_pct}% of the time {when}"
    if not view.sm_use:
        return "inconclusive", expected, "NVML gave no use for its processes"
    means_pct = [pct for pct in map(_settled_mean_pct, view.sm_use) if pct is not None]
    if not means_pct:
        return ("inconclusive", expected, "NVML gave too few readings") if is_alone else None
    used_pct = max(means_pct)
    if used_pct < _IDLE_SM_USE_PCT:
        return "inconclusive", expected, "it left the GPU idle"
    if used_pct > limit_pct + tolerance_pct:
        observed = f"not enforced: {used_pct:.0f}%"
        if view.plan.params.execution == "graph":
            observed += "; HAMi lets CUDA graphs past its limiter, so try execution=eager"
        return "violated", expected, observed
    if not is_alone:
        return "holds", expected, f"{used_pct:.0f}%"
    readings_pct = [reading.pct for stretch in view.sm_use for reading in stretch]
    demand_pct = fmean(nlargest(_DEMAND_READINGS, readings_pct))
    observed = f"{used_pct:.0f}%, with peaks of {demand_pct:.0f}%"
    if demand_pct <= max(limit_pct, used_pct) + tolerance_pct:
        observed += ", which does not show that it wanted more than its limit"
        return "inconclusive", expected, observed
    return "holds", expected, observed


def _settled_mean_pct(stretch: SmUse) -> float | None:
    """Return the mean once the limiter has had time to act, or None if too little is left."""
    later_pct = [reading.pct for reading in stretch if reading.at_s >= _SETTLING_S]
    return fmean(later_pct) if len(later_pct) >= _FEWEST_READINGS else None
