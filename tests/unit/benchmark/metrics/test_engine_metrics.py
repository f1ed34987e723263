"""Cache sizes and cache hits are read from each engine's metrics page."""

import pytest

from cotenant.benchmark.metrics.engine import CacheCounters, cache_counters, kv_cache_tokens
from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Engine

VLLM = """\
# TYPE vllm:prefix_cache_hits_total counter
vllm:prefix_cache_hits_total{engine="0",model_name="a b"} 1024.0
vllm:prefix_cache_hits_created{engine="0",model_name="a b"} 1.7e+09
vllm:prefix_cache_queries_total{engine="0",model_name="a b"} 4.096e+03
vllm:cache_config_info{block_size="16",kv_cache_size_tokens="%s",num_gpu_blocks="100"} 1.0
this line is broken {
"""
SGLANG = """\
sglang:cached_tokens_total{cache_source="device"} 1000.0
sglang:cached_tokens_total{cache_source="host"} 24.0
sglang:prompt_tokens_total{is_streaming="true"} 4096.0
sglang:max_total_num_tokens{tp_rank="0"} 1600.0
sglang:max_total_num_tokens_swa{tp_rank="0"} 9.0
"""
LLAMA_CPP = '{"total_slots": 4, "default_generation_settings": {"n_ctx": 400}}'


@pytest.mark.parametrize(
    ("engine", "page", "size", "counters"),
    [
        ("vllm", VLLM % 1500, 1500, (1024, 4096)),
        ("dynamo", VLLM % "None", 1600, (1024, 4096)),
        ("sglang", SGLANG, 1600, (1024, 4096)),
        ("llamacpp", LLAMA_CPP, 1600, (None, None)),
        ("vllm", "<html>404</html>", None, (None, None)),
        ("llamacpp", '{"total_slots": "many"}', None, (None, None)),
    ],
)
def test_each_engines_page_is_read_by_its_own_names(engine, page, size, counters):
    metrics = Catalogue().get(Engine, engine).metrics
    assert (kv_cache_tokens(page, metrics), cache_counters(page, metrics)) == (size, counters)


def test_a_points_hits_are_the_counters_step():
    assert CacheCounters(10, 50).since(CacheCounters(None, 20)) == (10, 30)
    assert CacheCounters(10, 50).since(CacheCounters(11, 60)) == (None, None)
    assert CacheCounters(10, 50).since(None) == (None, None)
