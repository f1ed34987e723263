"""Works out how a server's flags change the memory that its weights and its KV cache take."""

import math
from collections.abc import Mapping

from cotenant.spec.catalogue import Catalogue, bundled_folder
from cotenant.spec.engine_flags import FlagReader
from cotenant.spec.templates import Engine, Workload

_USUAL_BLOCK_TOKENS = 16
# The bundled workloads' figures are for numbers of this size.
_USUAL_BITS = 16
# llama.cpp's quantised types include their scales. A type that is not listed counts as 16 bits.
_BITS = {
    **dict.fromkeys(["float", "float32", "f32"], 32),
    **dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e5m2"], 8),
    "q8_0": 8.5,
    "q5_1": 6,
    "q5_0": 5.5,
    "q4_1": 5,
    "q4_0": 4.5,
    "iq4_nl": 4.5,
}


def shares_kv_cache(engine: Engine) -> bool:
    return FlagReader(engine.args, engine.pinned).kind.shares_kv_cache


def block_tokens(engine: Engine, workload: Workload) -> int:
    """Return the tokens in one block of the KV cache. A request takes whole blocks."""
    flags = _flags(engine, workload, {})
    given = flags.get("--block-size") or flags.get("--page-size") or ""
    return max(_USUAL_BLOCK_TOKENS, int(given) if given.isdecimal() else 0)


def cache_tokens_of(tokens: int, block: int) -> int:
    """Return the KV cache that one request of so many tokens takes, in whole blocks."""
    # The spare block covers the one that vLLM keeps for itself.
    return (math.ceil(tokens / block) + 1) * block


def with_number_types(workload: Workload, engine: Engine, site_env: Mapping[str, str]) -> Workload:
    """Scale the figures that a workload has kept from a bundled one to the types that flags choose.

    A figure that the user has worked out stands, since it allows for those types already.
    """
    flags = _flags(engine, workload, site_env)
    weight_bits = max(_USUAL_BITS, _BITS.get(flags.get("--dtype", ""), 0))
    cache_type = flags.get("--kv-cache-dtype", "auto")
    key_bits, value_bits = (
        weight_bits if name == "auto" else _BITS.get(name, _USUAL_BITS)
        for name in (flags.get(f"--cache-type-{part}", cache_type) for part in "kv")
    )
    bits = {"weights_mib": weight_bits, "kv_bytes_per_token": (key_bits + value_bits) / 2}
    if set(bits.values()) == {_USUAL_BITS}:
        return workload
    scaled = {
        name: math.ceil(getattr(workload, name) * own / _USUAL_BITS)
        for bundled in Catalogue([bundled_folder()]).readable(Workload)
        for name, own in bits.items()
        if (bundled.model, getattr(bundled, name)) == (workload.model, getattr(workload, name))
    }
    return workload.model_copy(update=scaled)


def _flags(engine: Engine, workload: Workload, site_env: Mapping[str, str]) -> dict[str, str]:
    """Return the first word of each flag's value, as the server will take it."""
    read = FlagReader(engine.args, engine.pinned)
    variables = read.variables({**site_env, **engine.env, **workload.env})
    settings = (*variables, *read.flags(engine.args), *read.flags(workload.args))
    return {each.name: each.value.partition(" ")[0].lower() for each in settings}
