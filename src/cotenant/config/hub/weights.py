"""Works out the memory that a model's weights take once vLLM has loaded them."""

import math
import re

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
_BITS_OF_WIDE_TYPES = {"F32": 32, "F64": 64}
# vLLM pads MXFP4 experts for its kernels. Rounding their width up to a multiple of this matches
# what it was measured to take for both sizes of gpt-oss on an H100.
_MXFP4_ALIGNMENT = 256


def quantisation(facts: ModelFacts) -> str | None:
    """Return the method by which the checkpoint is quantised, or None if it is not."""
    for config in (facts.config, facts.text_config):
        if isinstance(stated := config.get("quantization_config"), dict):
            return str(stated.get("quant_method"))
    return None


def weights_mib(facts: ModelFacts, kind: Kind) -> int | None:
    """Return the size of the loaded weights, or None if the model has no safetensors files.

    Quantised tensors and their scales count as stored, and other floats as 16 bits. Every expert of
    a mixture is in memory, and so is a multimodal model's encoder.
    """
    is_tied = facts.text_config.get("tie_word_embeddings", facts.config.get("tie_word_embeddings"))
    shares_input = is_tied is True and any(map(_INPUT_LAYER.search, facts.tensors))
    # DeepSeek and GLM store their layers for speculative decoding after the last real one.
    last_layer = facts.number("num_nextn_predict_layers") and facts.layers

    def is_loaded(name: str) -> bool:
        if _OUTPUT_LAYER.search(name):
            return not shares_input and kind != "embedding"
        if last_layer and (layer := _DECODER_LAYER.match(name)):
            return int(layer[1]) < last_layer
        return not _NOT_LOADED.search(name)

    width = facts.hidden_size if quantisation(facts) == "mxfp4" else None
    padding = math.ceil(width / _MXFP4_ALIGNMENT) * _MXFP4_ALIGNMENT / width if width else 1
    loaded = (_loaded_bytes(*each, padding) for each in facts.tensors.items() if is_loaded(each[0]))
    return math.ceil(sum(loaded) / 2**20) or None


def _loaded_bytes(name: str, tensor: Tensor, expert_padding: float) -> float:
    if ".experts." in name and tensor.dtype == "U8":
        return tensor.stored_bytes * expert_padding
    if _QUANTISATION_SCALE.search(name):
        return tensor.stored_bytes
    return tensor.stored_bytes * 16 / _BITS_OF_WIDE_TYPES.get(tensor.dtype, 16)
