"""The models of `include/examples/five-services.yaml`, as the hub's client would have cached them.

Each has the settings of its architecture and a safetensors header of about its real size, but no
weights, so that it can be planned without the hub.
"""

import yaml
from huggingface_hub import constants

from cotenant.common.paths import bundled_dir
from tests.support import model_hub

EXAMPLE = bundled_dir() / "include/examples/five-services.yaml"
_POOLED = {
    "modules.json": [{"type": "sentence_transformers.models.Pooling"}],
    "sentence_bert_config.json": {"max_seq_length": 512},
}


def _config(architecture, model_type, layers, width, heads, positions, words, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
        "vocab_size": words,
    } | more


# For each hub id: its config.json, its other files, and its millions of weights of each type.
MODELS = {
    "Qwen/Qwen3-8B-FP8": (
        _config("Qwen3ForCausalLM", "qwen3", 36, 4096, 32, 40960, 151936, num_key_value_heads=8)
        | {"head_dim": 128, "quantization_config": {"quant_method": "fp8"}},
        {},
        {"F8_E4M3": 6946, "BF16": 1245},
    ),
    "Qwen/Qwen2.5-0.5B-Instruct": (
        _config("Qwen2ForCausalLM", "qwen2", 24, 896, 14, 32768, 151936, num_key_value_heads=2),
        {},
        {"BF16": 494},
    ),
    "BAAI/bge-large-en-v1.5": (
        _config("BertModel", "bert", 24, 1024, 16, 512, 30522),
        _POOLED,
        {"F32": 335},
    ),
    "BAAI/bge-reranker-v2-m3": (
        _config("XLMRobertaForSequenceClassification", "xlm-roberta", 24, 1024, 16, 8194, 250002)
        | {"id2label": {"0": "LABEL_0"}},
        {},
        {"F32": 568},
    ),
    "openai/whisper-large-v3-turbo": (
        {
            "architectures": ["WhisperForConditionalGeneration"],
            "model_type": "whisper",
            "is_encoder_decoder": True,
            "d_model": 1280,
            "num_hidden_layers": 32,
            "encoder_layers": 32,
            "decoder_layers": 4,
            "decoder_attention_heads": 20,
            "max_source_positions": 1500,
            "max_target_positions": 448,
            "vocab_size": 51866,
        },
        {},
        {"F16": 809},
    ),
}


def five_services():
    return yaml.safe_load(EXAMPLE.read_text())["services"]


def write_model(folder, hub_id):
    """Write one of `MODELS` into a folder, and return its path."""
    config, others, millions = MODELS[hub_id]
    tensors = {f"model.{dtype}.weight": (dtype, count, 10**6) for dtype, count in millions.items()}
    return model_hub.write_model(folder, model_hub.model_files(config, tensors, **others))


def use_five_models(folder, monkeypatch):
    """Make `folder` the offline hub cache of this process and its children, with `MODELS` in it."""
    for hub_id in MODELS:
        repository = folder / f"models--{hub_id.replace('/', '--')}"
        write_model(repository / "snapshots" / model_hub.COMMIT, hub_id)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(model_hub.COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setenv("HF_HUB_CACHE", str(folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Nothing is sent there. It keeps what was once read from the real hub out of the test.
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
