"""Describes the requests that AIPerf makes up for each kind of model."""

from cotenant.benchmark.deploy.aiperf_config import Config
from cotenant.benchmark.plan.build import MAX_PROMPT_TOKENS
from cotenant.benchmark.plan.run_plan import RunPlan

_MAX_PROMPTS = 100_000


def synthetic_dataset(plan: RunPlan, entries: int) -> tuple[Config, dict[str, str]]:
    """Return AIPerf's dataset of `entries` generated requests, and the files that it needs."""
    params = plan.params
    prompts = {"isl": params.input_tokens, "osl": params.output_tokens}
    return {
        "type": "synthetic",
        "entries": entries,
        "sampling": "sequential",
        "prompts": prompts,
    }, {}


def most_synthetic(plan: RunPlan, tokens: int = MAX_PROMPT_TOKENS) -> int:
    """Return how many requests AIPerf generates with the effort of `tokens` tokens of prompts."""
    return min(_MAX_PROMPTS, tokens // plan.params.input_tokens)
