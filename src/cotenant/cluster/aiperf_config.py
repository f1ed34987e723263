"""AIPerf's configuration for one tenant: a warm-up, then each level as a phase."""

import math
from collections.abc import Sequence
from typing import Any

from cotenant.cluster.load_size import worker_count
from cotenant.spec.levels import Level
from cotenant.spec.params import RunParams
from cotenant.spec.plan import RunPlan
from cotenant.spec.plan_checks import MAX_PROMPT_TOKENS
from cotenant.spec.tenants import split_concurrency

Config = dict[str, Any]

WARMUP_PHASE = "warmup"
_AIPERF_DEFAULT_PROMPTS = 100
_MAX_PROMPTS = 100_000
# How long after its end a schedule's late requests are still sent.
_LATE_LIMIT_S = 30


def aiperf_config(
    plan: RunPlan, tenant_index: int, url: str, levels: Sequence[Level], seed: int
) -> Config:
    """For a closed loop."""
    params, counts = plan.params, plan.suite.request_counts
    place = tenant_index % params.tenants
    own = [split_concurrency(int(level.load), params)[place] for level in levels]
    measured = [
        _measured(plan, level.phase, params.duration_s)
        | ({"requests": counts.measured(concurrency)} if counts else {})
        | _closed_loop(concurrency)
        for level, concurrency in zip(levels, own, strict=True)
    ]
    warmup = _warmup(counts.warmup(max(own)) if counts else max(own), max(own))
    dataset = synthetic(params, _AIPERF_DEFAULT_PROMPTS if counts else _prompt_count(params, own))
    return _config(plan, place, url, seed, dataset, [warmup, *measured])


def scheduled_config(
    plan: RunPlan, place: int, url: str, seed: int, dataset: Config, warmups: int, steps: int
) -> Config:
    """For an open loop. Each step gets its schedule at the gate, in place of this pace."""
    measured = [
        _measured(plan, step_name(step), plan.params.duration_s + _LATE_LIMIT_S)
        | {"type": "constant", "rate": 1}
        for step in range(1, steps + 1)
    ]
    phases = [_warmup(warmups, warmups), *measured]
    return _config(plan, place, url, seed, dataset, phases)


def step_name(number: int) -> str:
    return f"scheduled{number}"


def most_prompts(params: RunParams) -> int:
    """They are all made up front."""
    return min(_MAX_PROMPTS, MAX_PROMPT_TOKENS // params.input_tokens)


def synthetic(params: RunParams, entries: int) -> Config:
    return {
        "type": "synthetic",
        "entries": entries,
        "sampling": "sequential",
        "prompts": {"isl": params.input_tokens, "osl": params.output_tokens},
    }


def tokenizer_configs(plan: RunPlan) -> list[Config]:
    each = [_tokenizer(plan.for_place(place)) for place in range(plan.params.tenants)]
    return [config for index, config in enumerate(each) if config not in each[:index]]


def _tokenizer(plan: RunPlan) -> Config:
    tokenizer = {"name": plan.files.tokenizer}
    if plan.workload.revision and plan.files.tokenizer == plan.workload.model:
        tokenizer["revision"] = plan.workload.revision
    return tokenizer


def _config(
    plan: RunPlan, place: int, url: str, seed: int, dataset: Config, phases: list[Config]
) -> Config:
    workers, plan = worker_count(plan, place), plan.for_place(place)
    # Each of a trace's requests has a `min_tokens` of its own, in the trace's file.
    forced: Config = {"ignore_eos": True} | (
        {} if plan.trace else {"min_tokens": plan.params.output_tokens}
    )
    return {
        "random_seed": seed,
        "benchmark": {
            "model": plan.workload.name,
            "tokenizer": _tokenizer(plan),
            "endpoint": {
                "url": url,
                "type": "chat",
                "streaming": True,
                "use_server_token_count": True,
                # Every engine obeys `max_tokens`. llama.cpp 7880 and older ignore the newer
                # `max_completion_tokens`, and then write until the context is full.
                "use_legacy_max_tokens": True,
                "timeout": plan.suite.request_timeout_s,
                # llama.cpp closes pooled connections, which shows as a stray failure.
                "connection_reuse": "never",
                "extra": plan.engine.request | (forced if plan.suite.force_output_length else {}),
            },
            "dataset": dataset,
            "phases": phases,
            "artifacts": {"dir": "."},
            # Left on, these two would probe other addresses.
            "gpu_telemetry": {"enabled": False},
            "server_metrics": {"enabled": False},
            "runtime": {"ui": "none", "workers": workers, "record_processors": workers},
        },
    }


def _warmup(requests: int, slots: int) -> Config:
    return {"name": WARMUP_PHASE, "kind": "warmup", "requests": requests, **_closed_loop(slots)}


def _measured(plan: RunPlan, name: str, duration_s: int) -> Config:
    # One still in flight at its end leaves no record. A closed loop's spare request may have to
    # wait for another one's timeout before its own begins.
    grace_s = 2 * plan.suite.request_timeout_s + 5
    return {"name": name, "kind": "profiling", "duration": duration_s, "grace_period": grace_s}


def _prompt_count(params: RunParams, concurrencies: Sequence[int]) -> int:
    """Enough that a very fast server sees none twice, up to a cap."""
    requests_per_slot_s = min(20, math.ceil(1000 / params.output_tokens))
    enough = requests_per_slot_s * params.duration_s * sum(concurrencies) + max(concurrencies)
    return min(enough, most_prompts(params))


def _closed_loop(concurrency: int) -> Config:
    return {"type": "concurrency", "concurrency": concurrency}
