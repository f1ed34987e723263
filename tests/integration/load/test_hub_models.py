"""Hub models and folders of each kind, in the real servers, started by their plans' commands."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from cotenant.benchmark.deploy.readiness import sample_request
from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.model_copies import ModelCopy
from cotenant.common.errors import CotenantError, InputError
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.hub.folder import folder_digest
from cotenant.stack.embedded_site import write_embedded_site
from cotenant.stack.model_files import download, obtain_model
from cotenant.stack.pod_software import obtain_pod_software
from cotenant.stack.processes import Daemon, free_port
from cotenant.stack.run_software import obtain_engine_and_models

pytestmark = pytest.mark.long

CHAT, WHISPER = "HuggingFaceTB/SmolLM2-360M-Instruct", "openai/whisper-tiny"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Bananas are rich in potassium.",
    "Berlin has a population of about 3.5 million registered inhabitants.",
    "Berlin is well known for its museums.",
]

# transformers 5.17 computes these from the models' own weights. The scores are for token types
# that are all 0, as llama.cpp's are.
EXPECTED_SIMILARITIES = [-0.0795, 0.8055, 0.5391]
EXPECTED_SCORES = [-9.444, -2.041, -6.864]


@pytest.fixture
def serving(tmp_path, monkeypatch):
    """Return a context manager that serves one tenant, and yields a client and the plan."""
    monkeypatch.setenv("COTENANT_HOME", str(tmp_path / "home"))
    node = SimpleNamespace(name="node", image="own", limits_gap=None, host_paths=list)
    write_embedded_site(node, obtain_pod_software())

    @contextmanager
    def serve(model, **params):
        alone = {"model": str(model), "tenants": 1, "concurrency": [2]} if model else {}
        given = {"site": "embedded", **alone}
        plan = plan_run(Catalogue(), "cpu_quota", given | params)
        obtain_engine_and_models(plan)
        [tenant], port, server = plan.tenants, free_port(), Daemon("server", tmp_path)
        on_loopback = [
            str(port) if word == "8000" else word.replace("0.0.0.0", "127.0.0.1")
            for word in tenant.command
        ]
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

        def answers():
            path, body, kind = sample_request(plan)
            try:
                return http.post(path, content=body, headers={"Content-Type": kind}).is_success
            except httpx.ConnectError:
                return False

        env = tenant.env | {"PATH": os.defpath, "HF_HUB_OFFLINE": "1"}
        server.start(on_loopback, env | {"NUMBA_CACHE_DIR": str(tmp_path)})
        try:
            server.wait_until(answers, timeout_s=240)
            yield http, plan
        finally:
            server.stop()
            if plan.workload.model.startswith("/"):
                shutil.rmtree(plan.cached_model.folder)

    return serve


def post(http, plan, path, **body):
    return http.post(path, json={"model": plan.workload.name, **body}).raise_for_status().json()


def folder_of(model, target):
    source = download(model, None, ["*.json", "*.txt", "model.safetensors", "1_Pooling/*"])
    return Path(shutil.copytree(source, target))


@pytest.mark.parametrize("caches", [False, True])
def test_chat_answers_and_reuses_a_prompt_only_with_prefix_caching(serving, caches):
    with serving(CHAT, prefix_caching=caches) as (http, plan):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"messages": question, "temperature": 0, "max_tokens": 10, **plan.request_fields}
        _, again = (post(http, plan, "/v1/chat/completions", **body) for _ in range(2))
    assert "Paris" in again["choices"][0]["message"]["content"]
    assert (again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == caches
    size_mib = Path(plan.files.model).stat().st_size / 2**20
    assert plan.workload.weights_mib == pytest.approx(size_mib, rel=0.02)


@pytest.mark.parametrize("source", ["hub", "folder that names no pooling"])
def test_embeddings_have_the_models_own_pooling(serving, tmp_path, source):
    model = EMBEDDER
    if source != "hub":
        model = folder_of(EMBEDDER, tmp_path / "my model")
        (model / "modules.json").unlink()
        (model / "README.md").write_text("---\npipeline_tag: feature-extraction\n---\n")
    services = [{"model": str(model), "inputs": 8, "input_tokens": 240}]
    with serving(None, services=services) as (http, plan):
        reply = post(http, plan, "/v1/embeddings", input=[QUERY, *PASSAGES])
        longest = post(http, plan, "/v1/embeddings", input=["word " * 240] * 8)
    query, *passages = (each["embedding"] for each in reply["data"])
    assert [float(np.dot(query, each)) for each in passages] == pytest.approx(
        EXPECTED_SIMILARITIES, abs=0.005
    )
    assert (len(longest["data"]), longest["usage"]["prompt_tokens"]) == (8, 8 * 242)


def test_the_reranker_puts_the_answer_first(serving):
    with serving(RERANKER) as (http, plan):
        reply = post(http, plan, "/v1/rerank", query=QUERY, documents=PASSAGES)
    scores = {each["index"]: each["relevance_score"] for each in reply["results"]}
    assert scores == pytest.approx(dict(enumerate(EXPECTED_SCORES)), abs=0.05)


def test_whisper_transcribes_speech_under_the_workloads_name(serving):
    speech = (bundled_dir() / "include/speech/reading.opus").read_bytes()
    with serving(WHISPER) as (http, _):
        form = {"data": {"model": WHISPER}, "files": {"file": ("reading.opus", speech)}}
        reply = http.post("/v1/audio/transcriptions", **form)
    assert "passengers stayed inside" in reply.json()["text"]


def converted(folder, **config):
    settings = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))
    copy = ModelCopy(source=str(folder), version=folder_digest(folder), converted_for="chat")
    try:
        obtain_model(copy)
    finally:
        shutil.rmtree(copy.folder)


def test_an_unknown_architecture_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="does not support MPNetModel"):
        converted(tmp_path, architectures=["MPNetModel"])


def test_the_converter_runs_no_code_that_a_model_names(tmp_path):
    """For this architecture, the converter loads the tokenizer with trust_remote_code=True."""
    folder, elsewhere, sign = tmp_path / "model", tmp_path / "elsewhere", tmp_path / "ran"
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct", None, ["*.json", "model.safetensors"])
    shutil.copytree(source, folder, copy_function=os.symlink)
    elsewhere.mkdir()
    (elsewhere / "own.py").write_text(f"open({str(sign)!r}, 'w')\nclass Own: pass\n")
    (folder / "tokenizer_config.json").unlink()
    own = {"auto_map": {"AutoTokenizer": [f"{elsewhere}--own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    config = (folder / "config.json").read_text()
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(config)
    with pytest.raises(CotenantError, match="code of its own"):
        converted(folder, architectures=["DreamModel"])
    assert not sign.exists()
