"""Sizes an engine for what its tenant is granted and can see, and refuses what cannot fit."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from cotenant.errors import InputError
from cotenant.spec.params import RunParams
from cotenant.spec.templates import Engine, Suite, Workload
from cotenant.spec.tenants import Grant, Portion
from cotenant.spec.validation import Model

# Room in each request's context for what the chat template adds to the prompt.
CHAT_TEMPLATE_TOKENS = 128
# Activations and graphs, which an engine keeps inside its own budget. A low estimate.
_WORKING_MIB = 512
_BLOCK_TOKENS = 16
_MIB = 2**20
_NUMBER = "(?:0|[1-9][0-9]*)"
_LABEL = f"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_VERSION_TAG = re.compile(rf":[vV]?({_NUMBER}(?:\.{_NUMBER}){{2}})(?:-{_LABEL}(?:\.{_LABEL})*)?$")
# The range of vLLM's and SGLang's own defaults on cards of less than 160 GiB.
_FEWEST_BATCH_TOKENS, _MOST_BATCH_TOKENS = 2048, 8192
# SGLang's defaults on its larger cards. It captures no graph for more requests than it may run.
_SMALLER_GRAPH_BATCH, _LARGER_GRAPH_BATCH = 256, 512


class Serving(Model):
    """What an engine's template needs to know. The memory figures are None on a CPU."""

    context_tokens: int
    max_sequences: int
    prefix_caching: bool
    # The most tokens in one step, and the most requests in one decoding CUDA graph. Neither depends
    # on the mode, the share or the number of tenants. None in plans that were stored without them.
    batch_tokens: int | None = None
    graph_batch_size: int | None = None
    # None leaves the KV cache's size to the engine.
    kv_cache_tokens: int | None = None
    kv_cache_bytes: int | None = None
    memory_budget_mib: int | None = None
    # The budget as a part of the total that the tenant sees, and of what is free at its start.
    fraction_of_total: float | None = None
    fraction_of_free: float | None = None


def request_tokens(params: RunParams) -> int:
    return params.input_tokens + CHAT_TEMPLATE_TOKENS + params.output_tokens


def prefix_caching(engine: Engine, suite: Suite) -> bool:
    return suite.prefix_caching if engine.prefix_caching == "as_suite" else engine.prefix_caching


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf")


def version_in_tag(image: str) -> str | None:
    """Return the version of an image whose tag is a semantic version, such as `v1.6.1-cuda13`."""
    found = _VERSION_TAG.search(image.partition("@")[0])
    return found[1] if found else None


def pinned_flags(
    flags: Mapping[str, object], workload_args: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the value that each flag will have, and the words that the command still needs.

    A flag that the workload sets itself keeps the workload's value, in any of the spellings
    `--a-b 1`, `--a-b=1` and `--a_b 1`.
    """
    words = [word for argument in workload_args for word in argument.split("=", 1)]
    own = {flag.replace("_", "-"): value for flag, value in pairwise(words)}
    values = {flag: own.get(flag.replace("_", "-"), str(value)) for flag, value in flags.items()}
    missing = [flag for flag in values if flag.replace("_", "-") not in own]
    return values, [word for flag in missing for word in (flag, values[flag])]


def size_engine(
    params: RunParams,
    workload: Workload,
    engine: Engine,
    suite: Suite,
    portion: Portion,
    grant: Grant,
) -> Serving:
    context_tokens = suite.context_tokens or request_tokens(params)
    # The device's total, since a tenant's own number depends on how many tenants there are.
    sequences = suite.max_sequences or max(params.concurrency)
    common = Serving(
        context_tokens=context_tokens,
        batch_tokens=_batch_tokens(context_tokens, sequences),
        graph_batch_size=(
            _SMALLER_GRAPH_BATCH if sequences <= _SMALLER_GRAPH_BATCH else _LARGER_GRAPH_BATCH
        ),
        max_sequences=suite.max_sequences or portion.max_concurrency,
        prefix_caching=prefix_caching(engine, suite),
    )
    if grant.memory_mib is None or grant.memory_seen_mib is None:
        return common
    budget_mib = int(params.memory_use * grant.memory_mib)
    tokens, size_bytes = _kv_cache(params, workload, suite, portion)
    # An automatic cache takes what is left, which must hold one request at least.
    needed_bytes = size_bytes or common.context_tokens * (workload.kv_bytes_per_token or 0)
    kv_mib = math.ceil(needed_bytes / _MIB)
    if (total_mib := workload.weights_mib + kv_mib + _WORKING_MIB) > budget_mib:
        raise InputError(
            f"{portion.name} does not fit: {workload.weights_mib} MiB of weights + {kv_mib} of KV "
            f"cache + {_WORKING_MIB} to work in = {total_mib} MiB, but a share of "
            f"{portion.share:.3g} gives its engine {budget_mib} MiB (memory_use "
            f"{params.memory_use:g} of {grant.memory_mib})"
        )
    taken_mib = params.memory_use * portion.share_started_before * grant.memory_seen_mib
    free_mib = grant.memory_limit_mib or grant.memory_seen_mib - taken_mib
    return common.model_copy(
        update={
            "kv_cache_tokens": tokens,
            "kv_cache_bytes": size_bytes,
            "memory_budget_mib": budget_mib,
            "fraction_of_total": round(budget_mib / grant.memory_seen_mib, 3),
            "fraction_of_free": round(budget_mib / free_mib, 3),
        }
    )


def _batch_tokens(context_tokens: int, sequences: int) -> int:
    """Return the smallest power of two that holds a whole request, within the engines' own range.

    A step must also hold one token of every running request, or vLLM refuses to start.
    """
    needed = max(_FEWEST_BATCH_TOKENS, min(context_tokens, _MOST_BATCH_TOKENS), sequences)
    return 1 << (needed - 1).bit_length()


def _kv_cache(
    params: RunParams, workload: Workload, suite: Suite, portion: Portion
) -> tuple[int | None, int | None]:
    per_token = workload.kv_bytes_per_token
    if suite.kv_cache == "automatic":
        return None, None
    if suite.kv_cache == "for_load":
        # By the slot, so that a device's total is the same however many tenants divide it.
        # The spare block covers the one that vLLM keeps for itself.
        blocks = math.ceil((suite.context_tokens or request_tokens(params)) / _BLOCK_TOKENS) + 1
        tokens = portion.max_concurrency * blocks * _BLOCK_TOKENS
        return tokens, tokens * per_token if per_token else None
    return suite.kv_cache * _MIB // per_token if per_token else None, suite.kv_cache * _MIB
