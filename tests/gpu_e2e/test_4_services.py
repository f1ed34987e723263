"""Runs a service of each kind under HAMi, each served by the stand-in vLLM."""

import pytest

from tests.gpu.stubs import write_vllm
from tests.support.five_models import five_services, write_model

pytestmark = pytest.mark.long

LOADS = {
    "assistant": {"rate": 1, "input_tokens": 16, "output_tokens": 8},
    "embedder": {"rate": 2, "input_tokens": 16, "inputs": 2},
    "reranker": {"concurrency": 1, "input_tokens": 16, "inputs": 8},
    "speech": {"rate": 1, "audio_s": 2},
}


def test_four_kinds_share_a_gpu_in_the_shares_that_their_memory_needs(stack):
    folder, runtimes = stack.gpu.driver.folder, stack.site["runtimes"]
    vllm = runtimes["collector"] | {"program": write_vllm(folder, runtimes["collector"]["program"])}
    stack.copy_site("with-vllm", runtimes=runtimes | {"vllm": vllm})
    for service in five_services():
        model = write_model(folder / "models" / service["name"], service["model"])
        stack.write_folder_workload(service["name"], model)
    services = [{"model": name, **load} for name, load in LOADS.items()]
    run = stack.trigger("bench_hami", site="with-vllm", suite="quick", services=services)
    assert run.ending() == "success", [row["failure"] for row in run.stored()]
    [row], rows = run.stored(), {each["service"]: each for each in run.stored("tenant_points")}
    assert row["verified"]
    assert [rows[name]["kind"] for name in LOADS] == [
        "chat",
        "embedding",
        "rerank",
        "transcription",
    ]
    assert [rows[name]["share"] for name in LOADS] == row["settings"]["share"]
    assert rows["assistant"]["share"] > 0.25
    assert all(each["requests_per_s"] > 0 for each in rows.values())
    assert [name for name in LOADS if rows[name]["tokens_per_s"] is not None] == ["assistant"]
