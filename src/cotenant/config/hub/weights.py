"""Works out the memory that a model's weights take once vLLM has loaded them."""

import math
import re
from itertools import starmap
from typing import Any

from cotenant.config.hub.facts import ModelFacts, Tensor
from cotenant.config.services import Kind

# Buffers that old checkpoints store, and the layers for speculative decoding, are not loaded.
_NOT_LOADED = re.compile(
    r"(\.(attn|attention)\.(masked_)?bias|\.inv_freq|position_ids)$|(^|\.)mtp(_layers)?\."
)
_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|proj_out)\.weight$")
_INPUT_LAYER = re.compile(r"(embed_tokens|wte|word_embeddings|embeddings?)\.weight$")
_QUANTISATION_SCALE = re.compile(r"scale|absmax|quant_map")
_DECODER_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_FLOAT_BITS = {"F16": 16, "BF16": 16, "F32": 32, "F64": 64}
_Q8_0_BITS = 8.5
# vLLM pads MXFP4 experts for its kernels. Rounding their width up to a multiple of this matches
# what it was measured to take for both sizes of gpt-oss on an H100.
_MXFP4_ALIGNMENT = 256


def weights_mib(facts: ModelFacts, kind: Kind) -> int | None:
    """Return the size of the loaded weights, or None if the model has no safetensors files.

    Quantised tensors and their scales count as stored, and other floats as 16 bits. Every expert of
    a mixture is in memory, and so is a multimodal model's encoder.
    """
    width = facts.hidden_size if _quantisation(facts).get("quant_method") == "mxfp4" else None
    padding = math.ceil(width / _MXFP4_ALIGNMENT) * _MXFP4_ALIGNMENT / width if width else 1

    def loaded_bytes(name: str, tensor: Tensor) -> float:
        if tensor.dtype == "U8" and ".experts." in name:
            return tensor.stored_bytes * padding
        if _QUANTISATION_SCALE.search(name):
            return tensor.stored_bytes
        return tensor.stored_bytes * 16 / max(16, _FLOAT_BITS.get(tensor.dtype, 0))

    return math.ceil(sum(starmap(loaded_bytes, _loaded(facts, kind))) / 2**20) or None


def gguf_mib(facts: ModelFacts, kind: Kind) -> int | None:
    """Estimate the size of the weights once they are converted for llama.cpp.

    The converter undoes any quantisation, and writes Q8_0 for chat and 16 bits for other kinds.
    """
    quantisation = _quantisation(facts)
    stated = 2 if quantisation.get("quant_method") == "bitnet" else quantisation.get("bits")
    bits = _FLOAT_BITS | dict.fromkeys(("I32", "U8"), stated if stated in (2, 3, 8) else 4)
    weights = sum(
        tensor.stored_bytes * 8 / bits.get(tensor.dtype, 8)
        for name, tensor in _loaded(facts, kind)
        if not _QUANTISATION_SCALE.search(name)
    )
    return math.ceil(weights * (_Q8_0_BITS if kind == "chat" else 16) / 8 / 2**20) or None


def _quantisation(facts: ModelFacts) -> dict[str, Any]:
    stated = (each.get("quantization_config") for each in (facts.config, facts.text_config))
    return next((each for each in stated if isinstance(each, dict)), {})


def _loaded(facts: ModelFacts, kind: Kind) -> list[tuple[str, Tensor]]:
    """Return the stored tensors that an engine keeps in memory, with their names."""
    is_tied = facts.text_config.get("tie_word_embeddings", facts.config.get("tie_word_embeddings"))
    shares_input = is_tied is True and any(map(_INPUT_LAYER.search, facts.tensors))
    # DeepSeek and GLM store their layers for speculative decoding after the last real one.
    real_layers = facts.number("num_nextn_predict_layers") and facts.layers

    def is_loaded(name: str) -> bool:
        if _OUTPUT_LAYER.search(name):
            return not shares_input and kind != "embedding"
        if real_layers and (layer := _DECODER_LAYER.match(name)):
            return int(layer[1]) < real_layers
        return not _NOT_LOADED.search(name)

    return [(name, tensor) for name, tensor in facts.tensors.items() if is_loaded(name)]
