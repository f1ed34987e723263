"""A model's kind, weights, KV cache and context, from made-up configs and headers."""

import math

import pytest

from cotenant.common.errors import InputError
from cotenant.config.hub.facts import read_facts
from cotenant.config.hub.kinds import context_tokens, detect_kind, needs_own_code
from cotenant.config.hub.kv_cache import kv_cache
from cotenant.config.hub.names import parse_model_name
from cotenant.config.hub.weights import gguf_mib, weights_mib
from tests.support.measured_models import MEASURED, dense, measured_weights_gib
from tests.support.model_hub import decoder_config, model_files, safetensors

MIB = 2**20
# A 16-bit tensor of 64 MiB, and the bytes a token in one layer of `decoder_config()`.
TENSOR, LAYER = ("BF16", 4096, 8192), 2 * 4 * 64 * 2
BERT = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512}
POOLED = {"modules.json": [{"type": "sentence_transformers.models.Pooling"}]}


def facts(config=None, tensors=None, tag=None, **others):
    files = model_files(config, tensors or {}, **others)
    return read_facts("org/model", "1", files, lambda name, size: files[name][:size], tag)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" Org/Model-1.5B ", "Org/Model-1.5B"),
        ("org/model@refs/pr/3", "org/model@refs/pr/3"),
        ("https://huggingface.co/org/model/", "org/model"),
        ("huggingface.co/org/model?library=vllm#top", "org/model"),
        ("https://hf.co/org/model/blob/v2/config.json", "org/model@v2"),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F3", "org/model@refs/pr/3"),
        ("https://huggingface.co/org/model/discussions", "org/model"),
        ("hf://org/model@v2", "org/model@v2"),
        ("//srv/models/../models/a@b/", "/srv/models/a@b"),
        ("qwen3-4b", "None"),
    ],
)
def test_names_get_one_spelling(typed, name):
    assert str(parse_model_name(typed)) == name


@pytest.mark.parametrize(
    "typed",
    [
        *("./models/a", "../a", "a/b/c", "a/b@", "a/b@x/../../y", "a/b?x", "/a,b", "/a\nb/{c}"),
        *("https://huggingface.co/datasets/a/b", "https://me:secret@example.org/a/b", "/" * 400),
    ],
)
def test_other_names_are_refused(typed):
    with pytest.raises(InputError, match=r"^model: ") as raised:
        parse_model_name(typed)
    assert "secret" not in str(raised.value)


def classifier(labels):
    return BERT | {"architectures": ["BertForSequenceClassification"], "id2label": labels}


@pytest.mark.parametrize(
    ("config", "others", "kind"),
    [
        (decoder_config(), {}, "chat"),
        (
            {"architectures": ["Gemma3ForConditionalGeneration"]},
            {"tag": "image-text-to-text"},
            "chat",
        ),
        (decoder_config(), POOLED, "embedding"),
        (decoder_config(), {"tag": "text-ranking"}, "rerank"),
        (decoder_config(), {"tag": "text-classification"}, None),
        (BERT, {"tag": "feature-extraction"}, "embedding"),
        (BERT, {}, None),
        (classifier({"0": "a"}), {}, "rerank"),
        (classifier({"0": "a", "1": "b"}), {"tag": "text-classification"}, None),
        (
            {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"},
            {},
            "transcription",
        ),
        ({"architectures": ["Wav2Vec2ForCTC"]}, {"tag": "automatic-speech-recognition"}, None),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, {}, None),
    ],
)
def test_kind(config, others, kind):
    assert detect_kind(facts(config, **others)) == kind


@pytest.mark.parametrize(
    ("model_type", "architecture", "is_needed"),
    [
        ("phi3", "Phi3ForCausalLM", False),
        ("deepseek_v3", "DeepseekV3ForCausalLM", False),
        ("bert", "JinaBertForMaskedLM", True),
        ("novel", "NovelForCausalLM", True),
    ],
)
def test_own_code_is_needed_only_for_an_unknown_architecture(model_type, architecture, is_needed):
    config = {"model_type": model_type, "architectures": [architecture]}
    assert not needs_own_code(facts(config))
    assert needs_own_code(facts(config | {"auto_map": {"AutoModel": "own.Model"}})) == is_needed


@pytest.mark.parametrize(
    ("config", "others", "kind", "tokens"),
    [
        (decoder_config(), {"tokenizer_config.json": {"model_max_length": 1e30}}, "chat", 8192),
        (decoder_config(rope_scaling={"rope_type": "llama3", "factor": 8}), {}, "chat", 8192),
        (decoder_config(rope_scaling={"type": "linear", "factor": 2.0}), {}, "chat", 16384),
        ({"text_config": decoder_config()}, {}, "chat", 8192),
        (BERT, {"sentence_bert_config.json": {"max_seq_length": 256}}, "embedding", 256),
        ({"model_type": "xlm-roberta", "max_position_embeddings": 8194}, {}, "rerank", 8192),
        ({"model_type": "bloom"}, {}, "chat", None),
    ],
)
def test_context(config, others, kind, tokens):
    assert context_tokens(facts(config, **others), kind) == tokens


@pytest.mark.parametrize(
    ("tensors", "mib", "as_q8_0"),
    [
        ({"a.weight": TENSOR}, 64, 34),
        ({"a.weight": ("F32", 4096, 8192)}, 64, 34),
        ({"a.weight": ("F8_E4M3", 4096, 8192), "a.weight_scale_inv": ("F32", 512, 1024)}, 34, 34),
        # AWQ and GPTQ, compressed-tensors, and bitsandbytes, each with 4 bits a weight.
        ({"a.qweight": ("I32", 4096, 1024), "a.scales": ("F16", 64, 8192)}, 17, 34),
        ({"a.weight_packed": ("I32", 4096, 1024), "a.weight_scale": ("BF16", 4096, 128)}, 17, 34),
        ({"a.weight": ("U8", 2**24, 1), "a.weight.absmax": ("F32", 2**19)}, 18, 34),
        ({f"model.layers.0.mlp.experts.{n}.up.weight": TENSOR for n in range(8)}, 512, 272),
        ({"a.weight": TENSOR, "h.0.attn.bias": TENSOR, "mtp.fc.weight": TENSOR}, 64, 34),
        ({}, None, None),
    ],
)
def test_weights_count_as_loaded(tensors, mib, as_q8_0):
    found = facts(tensors=tensors)
    assert (weights_mib(found, "chat"), gguf_mib(found, "chat")) == (mib, as_q8_0)


def test_a_quantised_model_grows_as_it_is_converted():
    assert gguf_mib(facts(tensors={"a.weight": ("F8_E4M3", 4096, 8192)}), "embedding") == 64
    ternary = decoder_config(quantization_config={"quant_method": "bitnet"})
    assert gguf_mib(facts(ternary, {"a.weight": ("U8", 1024, 8192)}), "chat") == 34


def test_an_output_layer_counts_unless_it_is_tied_or_unused():
    tensors = {"model.embed_tokens.weight": TENSOR, "lm_head.weight": TENSOR}
    assert weights_mib(facts(tensors=tensors), "chat") == 128
    assert weights_mib(facts(tensors=tensors), "embedding") == 64
    assert weights_mib(facts(decoder_config(tie_word_embeddings=True), tensors), "chat") == 64


def test_layers_for_speculative_decoding_do_not_count():
    tensors = {f"model.layers.{n}.a.weight": TENSOR for n in range(5)}
    assert weights_mib(facts(decoder_config(num_nextn_predict_layers=1), tensors), "chat") == 256


@pytest.mark.parametrize("has_index", [True, False])
def test_weights_that_are_stored_twice_count_once(has_index):
    shards = {f"model-0000{n}-of-00002.safetensors": {f"w{n}": TENSOR} for n in (1, 2)}
    files = {name: safetensors(tensors) for name, tensors in shards.items()}
    files["consolidated.safetensors"] = safetensors({"x1": TENSOR, "x2": TENSOR})
    files["model.safetensors"] = None
    if has_index:
        index = {key: name for name, tensors in shards.items() for key in tensors}
        files["model.safetensors.index.json"] = {"weight_map": index}
    assert weights_mib(facts(**files), "chat") == 128
    with pytest.raises(InputError, match=r"is missing|1 of its 2"):
        facts(**files | {"model-00002-of-00002.safetensors": None})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"a": ', "not valid JSON"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("config.json", b"[1]", "JSON object"),
        ("model.safetensors", b"", "not a safetensors"),
        ("model.safetensors", b"\xff" * 64, "not a safetensors"),
        ("model.safetensors", b'\x08\0\0\0\0\0\0\0{"a": 1}', "not a safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_named(name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        facts(**{name: content})


def test_weights_are_within_one_percent_of_what_vllm_took():
    for model, measured_gib in measured_weights_gib():
        gib = weights_mib(facts(*MEASURED[model]()), "chat") / 1024
        assert gib == pytest.approx(measured_gib, rel=0.01), model


def test_the_bundled_qwen_has_the_sizes_of_its_shape(catalogue):
    found = facts(*dense(36, 2560, 32, 8, 9728, 151_936, tie_word_embeddings=True))
    bundled = catalogue.workload("qwen3-4b")
    assert weights_mib(found, "chat") == pytest.approx(bundled.weights_mib, abs=1)
    assert kv_cache(found, "chat") == (bundled.kv_bytes_per_token, 0)


LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560}


@pytest.mark.parametrize(
    ("config", "per_token"),
    [
        (decoder_config(), 4 * LAYER),
        (decoder_config(head_dim=128), 8 * LAYER),
        (decoder_config(kv_heads=None), 16 * LAYER),
        (decoder_config(multi_query=True), LAYER),
        (decoder_config(num_experts=64), 4 * LAYER),
        ({"text_config": decoder_config(), "vision_config": {"num_hidden_layers": 9}}, 4 * LAYER),
        (decoder_config(sliding_window=128), 4 * LAYER),
        (decoder_config(layer_types=["sliding_attention", "full_attention"] * 2), 4 * LAYER),
        # vLLM pads 52 sliding layers to 60 beside 10 full ones, and 29 to 30 beside 5.
        (decoder_config(62, sliding_window_pattern=6), 70 * LAYER),
        ({"text_config": GEMMA}, 35 * 2 * 4 * 256 * 2),
        (decoder_config(num_kv_shared_layers=1), 3 * LAYER),
        (decoder_config(61, **LATENT), 61 * 576 * 2),
        (decoder_config(61, **LATENT, index_head_dim=128), 61 * (576 * 2 + 132)),
    ],
)
def test_kv_bytes_per_token(config, per_token):
    assert kv_cache(facts(config), "chat") == (per_token, 0)


@pytest.mark.parametrize(
    "config",
    [
        {"text_config": decoder_config(kv_heads=None)},
        decoder_config(**LATENT | {"model_type": "minicpm3"}),
        decoder_config(layer_types=["full_attention", "novel"] * 2),
        decoder_config(layer_types=["full_attention", "mamba"] * 2),
        decoder_config(state_size=16),
        decoder_config(cross_attention_layers=[3]),
        decoder_config(layers="four"),
    ],
)
def test_a_cache_that_cannot_be_told_is_not_guessed(config):
    assert kv_cache(facts(config), "chat") is None


def test_tensors_tell_the_width_that_a_nested_config_leaves_out():
    tensors = {"language_model.model.layers.0.self_attn.k_proj.weight": ("BF16", 256, 1024)}
    tensors["vision_tower.layers.0.self_attn.k_proj.weight"] = ("BF16", 1024, 1024)
    config = {"text_config": decoder_config(kv_heads=None)}
    assert kv_cache(facts(config, tensors), "chat") == (4 * LAYER, 0)


def test_only_a_decoder_has_a_cache_as_an_embedder():
    assert kv_cache(facts(BERT), "embedding") == (None, 0)
    assert kv_cache(facts(decoder_config()), "embedding") == (4 * LAYER, 0)


GATED_DELTA = {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16}
GATED_DELTA |= {"linear_value_head_dim": 128, "linear_num_value_heads": 32}
MAMBA = {"mamba_d_conv": 4, "mamba_d_state": 128, "mamba_n_heads": 32, "mamba_d_head": 64}
MAMBA |= {"mamba_n_groups": 1}


@pytest.mark.parametrize(
    ("settings", "state_bytes"),
    [
        (GATED_DELTA | {"full_attention_interval": 4}, 8192 * 3 * 2 + 32 * 128 * 128 * 4),
        (MAMBA | {"attn_layer_indices": [1, 5]}, 2304 * 3 * 2 + 2048 * 128 * 4),
        (MAMBA | {"hybrid_override_pattern": "M-M*M-M*MM"}, 2304 * 3 * 2 + 2048 * 128 * 4),
        ({"conv_L_cache": 3, "layer_types": (["conv"] * 3 + ["full_attention"]) * 2}, 4096),
    ],
)
def test_a_hybrid_keeps_a_state_for_each_request(settings, state_bytes):
    """Each has 2 layers of attention and 6 recurrent ones, which vLLM puts in groups of 2."""
    page = math.ceil(state_bytes / (128 * LAYER)) * 128 * LAYER
    assert kv_cache(facts(decoder_config(8, **settings)), "chat") == (2 * LAYER, 16 * page)
