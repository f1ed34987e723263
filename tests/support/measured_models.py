"""The shapes of the models whose memory under vLLM is in ../shared/data/vllm-memory."""

import csv
from pathlib import Path

import pytest

from tests.support.model_hub import decoder_config, decoder_tensors, plain


def fp8(name, rows, columns):
    return {f"{name}.weight": ("F8_E4M3", rows, columns), f"{name}.weight_scale": ("BF16", rows, 1)}


def dense(*sizes, linear=plain, more=None, **settings):
    config = decoder_config(*sizes, head_dim=128, **settings)
    return config, decoder_tensors(config, linear) | (more or {})


def gpt_oss(layers, experts):
    config = decoder_config(layers, 2880, 64, 8, 2880, 201_088, head_dim=64)
    tensors = decoder_tensors(config, feed_forward=False)
    for layer in range(layers):
        for name, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            start = f"model.layers.{layer}.mlp.experts.{name}"
            tensors[f"{start}_blocks"] = ("U8", experts, rows, 90, 16)
            tensors[f"{start}_scales"] = ("U8", experts, rows, 90)
            tensors[f"{start}_bias"] = ("BF16", experts, rows)
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors


# The shapes of the measured models, without their norms. Mistral's vision encoder is one tensor.
MEASURED = {
    "gpt-oss-20b (MoE)": lambda: gpt_oss(24, 32),
    "gpt-oss-120b (MoE)": lambda: gpt_oss(36, 128),
    "Llama-3.3-70B-FP8": lambda: dense(80, 8192, 64, 8, 28672, 128_256, linear=fp8),
    "Llama-3.1-8B": lambda: dense(32, 4096, 32, 8, 14336, 128_256),
    "Qwen3-0.6B": lambda: dense(28, 1024, 16, 8, 3072, 151_936, tie_word_embeddings=True),
    "Qwen3-32B": lambda: dense(64, 5120, 64, 8, 25600, 151_936),
    "Mistral-Small-3.2-24B": lambda: dense(
        40, 5120, 32, 8, 32768, 131_072, more={"vision": ("BF16", 24, 16, 1024, 1024)}
    ),
}


def measured_weights_gib():
    """Return the model and its weights on all GPUs for each start of vLLM, or skip the test."""
    path = Path(__file__).resolve().parents[3] / "shared" / "data" / "vllm-memory" / "h100.csv"
    if not path.is_file():
        pytest.skip("vLLM's measured memory is not in ../shared/data/vllm-memory")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert {row["model"] for row in rows} == MEASURED.keys()
    return [(row["model"], float(row["weights_gib"]) * int(row["tensor_parallel"])) for row in rows]
