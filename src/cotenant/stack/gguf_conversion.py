"""Convert the default model, and no other, from Hugging Face's format to a Q8_0 GGUF file.

Every other model goes through llama.cpp's own converter, in `gguf_converter`. That needs PyTorch,
which this module keeps out of the first start.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import safetensors

Weights = npt.NDArray[np.float32]
# This is the fastest format on the plain CPU build, and close to the original in quality.
_QUANTISATION = gguf.GGMLQuantizationType.Q8_0


def convert_to_gguf(source: Path, target: Path) -> None:
    """Convert the model and tokenizer in the folder `source` into the GGUF file `target`."""
    config = _read(source / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    _add_architecture(writer, config)
    _add_tokenizer(writer, source, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in sorted(
        safetensors.deserialize((source / "model.safetensors").read_bytes())
    ):
        weights = from_bfloat16(tensor["data"], tensor["shape"])
        if head_count := heads.get(name.split(".")[-2]):
            weights = interleave_halves(weights, head_count)
        renamed = str(names.get_name(name, try_suffixes=[".weight"]))
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            writer.add_tensor(
                renamed, gguf.quantize(weights, _QUANTISATION), raw_dtype=_QUANTISATION
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def from_bfloat16(data: bytes, shape: list[int]) -> Weights:
    """Widen bfloat16 values to float32. A bfloat16 is the upper half of a float32."""
    upper_halves = np.frombuffer(data, dtype="<u2").astype(np.uint32)
    weights: Weights = (upper_halves << np.uint32(16)).view(np.float32).reshape(shape)
    return weights


def interleave_halves(weights: Weights, heads: int) -> Weights:
    """Reorder each attention head's rows for llama.cpp's rotary position embedding.

    Hugging Face's format pairs row i of a head with row i + half, and llama.cpp pairs neighbours.
    """
    rows_per_head = len(weights) // heads
    within_head = np.arange(rows_per_head).reshape(2, -1).T.ravel()
    order = np.concatenate([head * rows_per_head + within_head for head in range(heads)])
    return np.take(weights, order, axis=0)


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    tokenizer = _read(source / "tokenizer.json")
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    by_id = {number: text for text, number in tokenizer["model"]["vocab"].items()} | added
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if number in added else gguf.TokenType.NORMAL for number in ids]
    )
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read(source / "tokenizer_config.json")["chat_template"])


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8")))
