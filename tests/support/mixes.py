"""Plans of unlike services, from made-up workloads that need no download."""

from tests.support.builders import gpu_plan

_KINDS = {"talk": "chat", "embed": "embedding", "rank": "rerank", "hear": "transcription"}


def mix_plan(own_templates, *services, tokenizer="/no/tokenizer", **params):
    """Return a plan whose services may also name the models talk, embed, rank and hear."""
    for name, kind in _KINDS.items():
        own_templates(
            f"workloads/{name}.yaml",
            f"{{description: x, kind: {kind}, model: /{name}, weights_mib: 100, "
            f"tokenizer: {'/no/tokenizer' if kind == 'transcription' else tokenizer}, "
            "kv_bytes_per_token: 1000, context_tokens: 448, startup_limit_s: 60, "
            "input_tokens: 32, output_tokens: 4}",
        )
    return gpu_plan(**{"services": list(services), "trials": 1, "duration_s": 10} | params)
