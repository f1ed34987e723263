"""Sizes the load generator from a run's load: AIPerf's workers, and the load pod's CPU request.

A server's speed is not known before the run, so a fast one is assumed. If that falls short, the
point is excluded, and its reason says to raise the request.
"""

import math
from typing import Literal

from cotenant.cluster.pod_base import CPU_REQUESTS
from cotenant.errors import InputError
from cotenant.planning.snapshot.quantities import QuantityError, amounts
from cotenant.spec.plan import RunPlan
from cotenant.spec.tenants import split_concurrency

# What a worker spends, rounded up from `./run bench generator-accuracy`.
_CPU_S_PER_REQUEST = 3e-3
_CPU_S_PER_TOKEN = 50e-6
# A busier worker reads its replies late.
_WORKER_USE = 0.5
# AIPerf's other processes together need as much as its workers.
_CPUS_PER_WORKER_CPU = 2
_IDLE_CPUS_PER_TENANT = 0.05
_MOST_WORKERS = 16
# The speed of a fast server, by the kind of device.
_FASTEST_TTFT_S = 0.02
_TOKENS_PER_S_OF_A_REPLY = {"cpu": 50, "gpu": 200}
_TOKENS_PER_S_OF_A_DEVICE = {"cpu": 1000, "gpu": 20_000}


def worker_count(plan: RunPlan, place: int) -> int:
    """Return the workers for a device's tenant at `place`. A site's larger request adds some."""
    granted = (_site_cpus(plan, "requests") or 0) / len(plan.tenants) / _CPUS_PER_WORKER_CPU
    needed = math.ceil(_worker_cpus(plan, place) / _WORKER_USE)
    return min(_MOST_WORKERS, max(1, needed, math.floor(granted / _WORKER_USE)))


def cpu_request(plan: RunPlan) -> str:
    """Return the CPUs that the load pod asks for, unless the site sets its own request."""
    least = _cpus(CPU_REQUESTS[plan.site.device.kind]["load"])
    needed = sum(
        _CPUS_PER_WORKER_CPU * _worker_cpus(plan, tenant.index) + _IDLE_CPUS_PER_TENANT
        for tenant in plan.tenants
    )
    # On a CPU device it has only the spare cores, or else shares the tenants'.
    usable = len(plan.site.load_cores) or (math.inf if plan.on_gpu else 1)
    millicores = 100 * math.ceil(round(10 * max(least, min(needed, usable)), 6))
    if limit := _site_cpus(plan, "limits"):
        millicores = min(millicores, round(1000 * limit))
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)


def _worker_cpus(plan: RunPlan, place: int) -> float:
    """Return the CPUs that a tenant's workers need together, at the run's highest load."""
    params, kind = plan.params, plan.site.device.kind
    # In an open loop too, since `concurrency` is how many requests the servers work on at once.
    slots = split_concurrency(max(params.concurrency), params)[place]
    reply_s = _FASTEST_TTFT_S + params.output_tokens / _TOKENS_PER_S_OF_A_REPLY[kind]
    part = params.load_parts[place]
    served = min(slots / reply_s, part * _TOKENS_PER_S_OF_A_DEVICE[kind] / params.output_tokens)
    sent = served
    if params.arrival != "closed" and plan.levels:
        sent = part * max(level.load for level in plan.levels)
    return sent * _CPU_S_PER_REQUEST + min(sent, served) * params.output_tokens * _CPU_S_PER_TOKEN


def _site_cpus(plan: RunPlan, kind: Literal["requests", "limits"]) -> float | None:
    stated = plan.site.resources.get("load", {}).get(kind, {}).get("cpu")
    try:
        return None if stated is None else _cpus(stated)
    except QuantityError as error:
        raise InputError(f"the site's resources.load: {error}") from None


def _cpus(quantity: str) -> float:
    return amounts({"cpu": quantity})["cpu"] / 1000
