"""AIPerf's configuration for one tenant: a warm-up, then each level as a phase."""

import math
from collections.abc import Sequence
from typing import Any

from cotenant.spec.levels import Level
from cotenant.spec.params import RunParams
from cotenant.spec.plan import RunPlan
from cotenant.spec.tenants import split_concurrency

WARMUP_PHASE = "warmup"
_AIPERF_DEFAULT_PROMPTS = 100
_MAX_PROMPTS = 100_000
_MAX_PROMPT_TOKENS = 20_000_000


def aiperf_config(
    plan: RunPlan, tenant_index: int, url: str, levels: Sequence[Level], seed: int
) -> dict[str, Any]:
    params, timeout_s = plan.params, plan.suite.request_timeout_s
    place = tenant_index % params.tenants
    own = [split_concurrency(int(level.load), params.tenants)[place] for level in levels]
    counts = plan.suite.request_counts
    warmup = {
        "name": WARMUP_PHASE,
        "kind": "warmup",
        "requests": counts.warmup(max(own)) if counts else max(own),
        **_closed_loop(max(own)),
    }
    measured = [
        {
            "name": level.phase,
            "kind": "profiling",
            "duration": params.duration_s,
            **({"requests": counts.measured(concurrency)} if counts else {}),
            # Longer than a request may take: one still in flight at its end leaves no record.
            "grace_period": timeout_s + 5,
            **_closed_loop(concurrency),
        }
        for level, concurrency in zip(levels, own, strict=True)
    ]
    forced = {"ignore_eos": True, "min_tokens": params.output_tokens}
    tokenizer = {"name": plan.files.tokenizer}
    if plan.workload.revision and plan.files.tokenizer == plan.workload.model:
        tokenizer["revision"] = plan.workload.revision
    return {
        "random_seed": seed,
        "benchmark": {
            "model": plan.workload.name,
            "tokenizer": tokenizer,
            "endpoint": {
                "url": url,
                "type": "chat",
                "streaming": True,
                "use_server_token_count": True,
                "timeout": timeout_s,
                # llama.cpp closes pooled connections, which shows as a stray failure.
                "connection_reuse": "never",
                "extra": forced if plan.suite.force_output_length else {},
            },
            "dataset": {
                "type": "synthetic",
                "entries": _AIPERF_DEFAULT_PROMPTS if counts else _prompt_count(params, own),
                "sampling": "sequential",
                "prompts": {"isl": params.input_tokens, "osl": params.output_tokens},
            },
            "phases": [warmup, *measured],
            "artifacts": {"dir": "."},
            # Left on, these two would probe other addresses.
            "gpu_telemetry": {"enabled": False},
            "server_metrics": {"enabled": False},
            "runtime": {"ui": "none", "workers": 1, "record_processors": 1},
        },
    }


def _prompt_count(params: RunParams, concurrencies: Sequence[int]) -> int:
    """Enough that a very fast server sees none twice, up to a cap: they are all made up front."""
    requests_per_slot_s = min(20, math.ceil(1000 / params.output_tokens))
    enough = requests_per_slot_s * params.duration_s * sum(concurrencies) + max(concurrencies)
    return min(enough, _MAX_PROMPTS, _MAX_PROMPT_TOKENS // params.input_tokens)


def _closed_loop(concurrency: int) -> dict[str, Any]:
    # AIPerf's own closed loop spins on a core. A fast tick that skips while all slots are taken
    # keeps the loop closed at a small part of that cost.
    ticks_per_s = min(max(200, 25 * concurrency), 5000)
    return {"type": "constant", "rate": ticks_per_s, "concurrency": concurrency}
