"""Hub ids and folders as a run's `model`: on a stand-in hub, in folders, and on the real hub."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from cotenant.benchmark.plan.build import plan_run
from cotenant.common.errors import CotenantError, InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import EMBEDDED_CONN_ID, Hub, ModelFiles, Site
from cotenant.config.templates import Workload
from cotenant.power.plan import plan_power
from cotenant.study.plan.build import plan_study
from tests.support.model_hub import (
    COMMIT,
    OTHER_COMMIT,
    decoder_config,
    model_files,
    serving_hub,
    write_model,
)

CHAT = {"kind": "chat", "weights_mib": 244, "kv_bytes_per_token": 4096, "context_tokens": 8192}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "cache") as serving:
        serving.add("Org/Chat", model_files(), refs={"main": COMMIT, "refs/pr/1": OTHER_COMMIT})
        yield serving


def site_with(**keys):
    return Catalogue().get(Site, "example-gpu").model_copy(update={"name": "lab", **keys})


def write_site(own_templates, like="example-gpu", **keys):
    site = Catalogue().get(Site, like).model_dump(mode="json", exclude_unset=True, exclude={"name"})
    own_templates("sites/lab.yaml", yaml.safe_dump(site | keys))


def sizes(workload):
    return workload.model_dump(include=set(CHAT))


def test_a_hub_id_is_planned_at_a_pinned_commit(hub):
    plan = plan_run(Catalogue(), "hami", {"site": "example-gpu", "model": "org/chat"})
    assert (plan.params.model, plan.workload.revision) == ("Org/Chat", COMMIT)
    assert sizes(plan.workload) == CHAT
    assert plan.fingerprints["models/Org/Chat"] == COMMIT
    assert COMMIT in plan.tenants[0].command
    assert [path for path, _ in hub.requests].count("/api/models/org/chat") == 1
    assert {headers["User-Agent"] for _, headers in hub.requests} == {"cotenant"}


def test_a_revision_or_a_site_s_copy_chooses_the_commit(hub):
    workload = Catalogue().workload(f"{hub.url}/Org/Chat/tree/refs%2Fpr%2F1")
    assert (workload.name, workload.revision) == ("Org/Chat@refs/pr/1", OTHER_COMMIT)
    copy = ModelFiles(revision=OTHER_COMMIT, model="/srv/models/a", tokenizer="/srv/models/a")
    site = site_with(models={"Org/Chat": copy})
    assert Catalogue().workload("Org/Chat", site).revision == OTHER_COMMIT
    assert Catalogue().workload("Org/Chat@main", site).revision == COMMIT


def test_a_site_s_copy_of_no_known_commit_is_loaded_and_claims_none(hub, own_templates):
    copy = {"model": "/srv/models/a", "tokenizer": "/srv/models/a"}
    write_site(own_templates, models={"Org/Chat": copy})
    plan = plan_run(Catalogue(), "hami", {"site": "lab", "model": "org/chat"})
    assert (plan.files.model, plan.workload.revision) == ("/srv/models/a", None)


def test_a_job_and_a_served_model_do_not_trade_kinds(own_templates):
    own_templates("workloads/job.yaml", "kind: Batch\ncommand: [train]\nmemory_mib: 300\n")
    assert Catalogue().workload("job", kind="batch").weights_mib == 300
    for model, kind in (("job", "chat"), ("qwen3-4b", "batch")):
        with pytest.raises(InputError, match=r"^kind: "):
            Catalogue().workload(model, kind=kind)


def test_a_study_asks_once_for_all_its_arms(hub):
    given = {"site": "example-gpu", "modes": ["hami", "mps"], "grid": {"model": ["Org/Chat"]}}
    assert len(plan_study(Catalogue(), given).plans) == 2
    assert len(hub.requests) == 4


def test_a_study_s_sites_must_load_one_revision(hub, own_templates):
    copy = {"revision": OTHER_COMMIT, "model": "/srv/models/a", "tokenizer": "/srv/models/a"}
    write_site(own_templates, models={"Org/Chat": copy})
    given = {"modes": ["hami"], "grid": {"site": ["example-gpu", "lab"]}}
    with pytest.raises(InputError, match=f"{COMMIT}.*{OTHER_COMMIT}"):
        plan_study(Catalogue(), given | {"model": "Org/Chat"})
    plans = plan_study(Catalogue(), given | {"model": f"Org/Chat@{OTHER_COMMIT}"}).plans
    assert {each.workload.revision for each in plans.values()} == {OTHER_COMMIT}


@pytest.fixture
def large_model(hub, own_templates):
    """A chat model of 408 MiB in Q8_0, of which the CPU site `lab` has a GGUF file."""
    hub.add("org/large", model_files(tensors={"a.weight": ("BF16", 4096, 12 * 8192)}))
    copy = {"revision": COMMIT, "model": "/srv/a.gguf", "tokenizer": "/srv/a"}
    site = Catalogue().get(Site, "example").model_dump(mode="json")
    write_site(own_templates, "example", models=site["models"] | {"org/large": copy})
    return "org/large"


@pytest.mark.parametrize(
    ("given", "seconds"), [({}, 45), ({"duration_s": 15}, 15), ({"model": "smollm2-135m"}, 15)]
)
def test_a_larger_model_gets_longer_levels_on_a_cpu(large_model, given, seconds):
    plan = plan_run(Catalogue(), "cpu_shared", {"site": "lab", "model": large_model} | given)
    assert plan.params.duration_s == seconds


def test_a_service_runs_as_long_alone_as_beside_a_larger_model(large_model):
    given = {"site": "lab", "modes": ["cpu_shared"], "services": ["smollm2-135m", large_model]}
    plans = plan_study(Catalogue(), given).plans
    assert [each.params.duration_s for each in plans.values()] == [45, 45, 45]


def test_a_plan_s_workload_is_not_scaled_again_in_a_rerun(hub, own_templates):
    own_templates("workloads/small.yaml", "model: Org/Chat\nargs: [--kv-cache-dtype, fp8]\n")
    given = {"site": "example-gpu", "model": "small"}
    first = plan_run(Catalogue(), "hami", given).workload
    own_templates("workloads/small.yaml", first.model_dump_json())
    again = plan_run(Catalogue(), "hami", given).workload
    assert (first.kv_bytes_per_token, again.kv_bytes_per_token) == (2048, 2048)


def test_one_model_is_converted_for_each_kind_that_it_serves(hub, own_templates):
    write_site(own_templates, "example", kubernetes_conn_id=EMBEDDED_CONN_ID)
    services = [{"name": kind, "model": "Org/Chat", "kind": kind} for kind in ("chat", "embedding")]
    plan = plan_run(Catalogue(), "cpu_shared", {"site": "lab", "services": services})
    assert [each.cached_model.converted_for for each in plan.by_workload] == ["chat", "embedding"]


def test_a_reranker_may_have_the_embedding_flag_that_reranking_implies(own_templates):
    keys = CHAT | {"model": "/a.gguf", "tokenizer": "/a", "args": ["--embeddings", "--reranking"]}
    own_templates("workloads/both.yaml", yaml.safe_dump(keys | {"kind": "rerank"}))
    given = {"site": "example", "model": "both"}
    assert plan_run(Catalogue(), "cpu_shared", given).tenants[0].command.count("--reranking") == 1
    own_templates("workloads/both.yaml", yaml.safe_dump(keys | {"kind": "embedding"}))
    with pytest.raises(InputError, match="--reranking"):
        plan_run(Catalogue(), "cpu_shared", given)


def test_llamacpp_is_given_no_folder_that_nobody_converts(own_templates, tmp_path):
    path = write_model(tmp_path / "models" / "a", model_files())
    write_site(own_templates, "example", host_paths=[str(tmp_path / "models")])
    with pytest.raises(InputError, match="GGUF"):
        plan_run(Catalogue(), "cpu_shared", {"site": "lab", "model": path})


def test_a_power_run_takes_a_hub_id(hub):
    plan = plan_power(Catalogue(), {"site": "example-gpu", "model": "org/chat"})
    assert plan.settings["model"] == "Org/Chat"


def test_a_commit_is_read_once_and_a_branch_is_followed(hub):
    Catalogue().workload("Org/Chat")
    hub.requests.clear()
    assert Catalogue().workload(f"Org/Chat@{COMMIT}").revision == COMMIT
    assert hub.requests == []
    hub.add("Org/Chat", model_files(decoder_config(layers=8)), refs={"main": OTHER_COMMIT})
    moved = Catalogue().workload("Org/Chat")
    assert (moved.revision, moved.kv_bytes_per_token) == (OTHER_COMMIT, 8192)


@pytest.mark.parametrize("how", ["site", "variable", 503, 429, 200])
def test_without_the_hub_only_a_model_that_was_seen_works(hub, monkeypatch, how):
    seen = Catalogue().workload("Org/Chat", site_with())
    hub.requests.clear()
    site = site_with(hub=Hub(offline=how == "site"))
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(how == "variable")))
    hub.fails_with = how if isinstance(how, int) else None
    assert Catalogue().workload("Org/Chat", site) == seen
    with pytest.raises(CotenantError, match=r"org/other.*workload file"):
        Catalogue().workload("org/other", site)
    assert bool(hub.requests) == isinstance(how, int)


def test_a_hub_that_is_down_is_named(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(CotenantError, match=f"{hub.url}.*ConnectError"):
        Catalogue().workload("Org/Chat")


def test_offline_a_model_that_the_hub_s_client_downloaded_works(hub, tmp_path):
    repository = tmp_path / "cache" / "downloads" / "models--org--saved"
    write_model(repository / "snapshots" / COMMIT, model_files())
    write_model(repository / "refs", {"main": COMMIT.encode()})
    workload = Catalogue().workload("org/saved", site_with(hub=Hub(offline=True)))
    assert (workload.model, workload.revision, sizes(workload)) == ("org/saved", COMMIT, CHAT)


def test_a_mirror_that_ignores_ranges_is_hung_up_on(hub):
    hub.ignores_ranges = True
    assert sizes(Catalogue().workload("Org/Chat")) == CHAT


def test_a_long_header_is_read_whole(hub):
    tensors = {f"layer.{n}.weight": ("BF16", 1024, 512) for n in range(3000)}
    hub.add("org/many", model_files(tensors=tensors))
    assert Catalogue().workload("org/many").weights_mib == 3000


@pytest.mark.parametrize(("access", "cause"), [("gated", "is gated"), ("private", "is private")])
def test_a_token_opens_a_model_and_is_kept_nowhere(
    hub, monkeypatch, tmp_path, caplog, access, cause
):
    caplog.set_level("DEBUG")
    hub.add("org/closed", model_files(), access=access)
    with pytest.raises(InputError, match=f"{cause}.*HF_TOKEN"):
        Catalogue().workload("org/closed")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(InputError, match="rejects the token"):
        Catalogue().workload("org/closed")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    plan = plan_run(Catalogue(), "hami", {"site": "example-gpu", "model": "org/closed"})
    kept = [path.read_text() for path in (tmp_path / "cache").rglob("*.json")]
    assert kept
    assert hub.token not in "".join([*kept, plan.model_dump_json(), caplog.text])


NO_WEIGHTS = {"model.safetensors": None}
OWN_CODE = decoder_config(model_type="novel", auto_map={"AutoModel": "own.Model"})


@pytest.mark.parametrize(
    ("model", "files", "cause"),
    [
        ("org/absent", None, "no model org/absent"),
        ("Org/Chat@v9", None, "no revision v9"),
        ("org/a", {"a.Q4_K_M.gguf": b"GGUF"}, "only GGUF"),
        ("org/a", {"adapter_config.json": b"{}", "adapter_model.safetensors": b""}, "an adapter"),
        ("org/a", {"README.md": b""}, "no config.json"),
        ("org/a", model_files(OWN_CODE, **{"own.py": b"raise SystemExit"}), "its own code"),
        ("org/a", model_files(**NO_WEIGHTS, **{"pytorch_model.bin": b"."}), "no safetensors"),
        ("qwen3-4", None, "the nearest is 'qwen3-4b'"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(hub, model, files, cause):
    if files:
        hub.add(model, files)
    with pytest.raises(InputError, match=cause):
        Catalogue().workload(model)
    assert not [path for path, _ in hub.requests if path.endswith((".py", ".bin", ".gguf"))]


@pytest.mark.parametrize(
    ("key", "files"),
    [
        ("kind", model_files(decoder_config(architectures=["LlamaModel"]))),
        ("weights_mib", model_files(**NO_WEIGHTS)),
        ("kv_bytes_per_token", model_files(decoder_config(state_size=16))),
        ("context_tokens", model_files(decoder_config(max_position_embeddings=None))),
    ],
)
def test_the_one_value_that_is_asked_for_is_enough(hub, own_templates, key, files):
    hub.add("org/odd", files)
    with pytest.raises(InputError) as raised:
        Catalogue().workload("org/odd")
    assert [name for name in CHAT if f"`{name}`" in str(raised.value)] == [key]
    own_templates("workloads/odd.yaml", f"model: org/odd\n{key}: {CHAT[key]}\n")
    plan = plan_run(Catalogue(), "hami", {"site": "example-gpu", "model": "odd"})
    assert (sizes(plan.workload), plan.workload.revision) == (CHAT, COMMIT)
    assert key not in plan.workload.derived
    assert {"models/odd", "templates/workloads/odd.yaml"} <= plan.fingerprints.keys()


def test_a_service_s_kind_rescues_a_model_whose_kind_is_not_told(hub):
    hub.add("org/odd", model_files(decoder_config(architectures=["LlamaModel"])))
    services = [{"model": "org/odd", "kind": "embedding"}]
    plan = plan_run(Catalogue(), "hami", {"site": "example-gpu", "services": services})
    assert (plan.workload.kind, plan.service_at(0).input_tokens) == ("embedding", 256)


@pytest.mark.parametrize("context", [256, 512, 8192])
@pytest.mark.parametrize("kind", ["chat", "embedding", "rerank"])
def test_default_requests_fit_the_context(hub, kind, context):
    hub.add("org/short", model_files(decoder_config(max_position_embeddings=context)))
    given = {"site": "example-gpu", "suite": "quick"}
    plan = plan_run(
        Catalogue(), "hami", given | {"services": [{"model": "org/short", "kind": kind}]}
    )
    assert (
        64 <= plan.service_at(0).input_tokens <= plan.tenants[0].serving.context_tokens <= context
    )


def test_listings_and_files_with_all_sizes_ask_nothing(hub, own_templates):
    own_templates("workloads/bare.yaml", "model: Org/Chat\n")
    own_templates("workloads/sized.yaml", yaml.safe_dump(CHAT | {"model": "/only/on/the/node"}))
    assert {"bare", "sized"} <= {each.name for each in Catalogue().readable(Workload)}
    assert Catalogue().workload("sized", site_with()).input_tokens == 1024
    own_templates("workloads/tagged.yaml", yaml.safe_dump(CHAT | {"model": "Org/Chat@v2"}))
    assert Catalogue().workload("tagged").revision == "v2"
    assert Catalogue().workload("qwen3-4b").derived == ()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("pattern", "model", "is_allowed"),
    [
        ("org/*", "Org/Chat", True),
        ("org/chat", "Org/Chat@refs/pr/1", True),
        ("org/chat@main", "Org/Chat@refs/pr/1", False),
        ("other/*", "https://huggingface.co/Org/Chat", False),
        ("qwen3_*", "QWEN3-4B", True),
        ("Qwen/*", "qwen3-4b", False),
        ("*/*", "/srv/models/a", False),
        ("/srv/models/open/*", "/srv/models/open/../closed", False),
    ],
)
def test_a_site_limits_the_models_before_anything_is_read(hub, pattern, model, is_allowed):
    site = site_with(allowed_models=[pattern])
    if is_allowed:
        assert Catalogue().workload(model, site).kind == "chat"
    else:
        with pytest.raises(InputError, match="allowed_models"):
            Catalogue().workload(model, site)
        assert hub.requests == []


@pytest.mark.parametrize(
    "given",
    [
        {"model": "Org/Chat"},
        {"models": ["qwen3-4b", "Org/Chat"]},
        {"services": ["Org/Chat"]},
        {"grid": {"model": ["Org/Chat"]}},
        {"grid": {"models": [["Org/Chat", "Org/Chat"]]}},
    ],
)
def test_no_param_of_a_study_gets_around_the_limit(hub, own_templates, given):
    write_site(own_templates, allowed_models=["qwen3-4b"])
    with pytest.raises(InputError, match="allowed_models"):
        plan_study(Catalogue(), {"site": "lab", "modes": ["hami"], **given})
    assert hub.requests == []


def test_a_site_that_does_not_allow_the_default_model_runs_its_own(hub, own_templates):
    write_site(own_templates, allowed_models=["org/*"])
    for given in ({"models": ["Org/Chat"] * 2}, {"services": ["Org/Chat"]}):
        assert plan_run(Catalogue(), "hami", {"site": "lab", **given}).workload.name == "Org/Chat"


def test_a_folder_s_fingerprint_follows_its_content(tmp_path):
    def fingerprint(path):
        catalogue = Catalogue()
        workload = catalogue.workload(f"{path}/", site_with(name="embedded"))
        assert (workload.model, workload.revision, sizes(workload)) == (str(path), None, CHAT)
        return catalogue.fingerprints(workload)[f"models/{path}"]

    first = fingerprint(write_model(tmp_path / "a", model_files()))
    assert fingerprint(shutil.copytree(tmp_path / "a", tmp_path / "b")) == first
    with (tmp_path / "b" / "model.safetensors").open("ab") as file:
        file.write(b"other weights")
    assert fingerprint(tmp_path / "b") != first


def test_a_folder_s_card_tells_its_kind(tmp_path):
    card = b"\xef\xbb\xbf---\r\nlicense: mit\r\npipeline_tag: 'text-ranking'\r\n---\r\n# Title"
    config = b"\xef\xbb\xbf" + json.dumps(decoder_config()).encode()
    path = write_model(tmp_path, model_files(**{"README.md": card, "config.json": config}))
    assert Catalogue(reads_any_folder=True).workload(path).kind == "rerank"


def test_a_trigger_learns_nothing_of_files_outside_the_host_paths(tmp_path):
    inside, outside = tmp_path / "models", write_model(tmp_path / "models-private", model_files())
    site = site_with(host_paths=[str(inside)])
    assert sizes(Catalogue().workload(write_model(inside / "a", model_files()), site)) == CHAT
    (inside / "link").symlink_to(outside)
    refusals = set()
    for path in (outside, f"{outside}-absent", f"{inside}/../models-private", f"{inside}/link"):
        with pytest.raises(InputError, match="not inside the host_paths") as raised:
            Catalogue(reads_any_folder=True).workload(path, site)
        refusals.add(str(raised.value).split(" ", 2)[2])
    assert len(refusals) == 1
    with pytest.raises(InputError, match="needs a site"):
        Catalogue().workload(outside)
    with pytest.raises(InputError, match="not inside the host_paths"):
        Catalogue().workload(outside, Catalogue().get(Site, "example"))
    (inside / "a" / "config.json").unlink()
    (inside / "a" / "config.json").symlink_to(Path(outside) / "config.json")
    with pytest.raises(InputError, match="leads out"):
        Catalogue().workload(inside / "a", site)
    with pytest.raises(InputError, match=r"only on the node.*workload file"):
        Catalogue().workload(inside / "absent", site)


def test_render_mounts_any_folder_on_its_example_site(cotenant, tmp_path):
    path = write_model(tmp_path / "mine", model_files())
    code, printed, _ = cotenant("render", "hami", "--set", f"model={path}")
    assert code == 0
    pod = next(yaml.safe_load_all(printed))
    assert path in [each.get("hostPath", {}).get("path") for each in pod["spec"]["volumes"]]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", ("chat", 691, 32 * 5 * 64 * 4, 0, 8192, 16)),
        ("sentence-transformers/all-MiniLM-L6-v2", ("embedding", 44, None, 0, 256, 64)),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", ("rerank", 44, None, 0, 512, 64)),
        ("openai/whisper-tiny", ("transcription", 73, 4 * 384 * 4, 1504 * 6144, 448, 64)),
    ],
)
def test_real_models_on_the_hub(monkeypatch, tmp_path, model, expected):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    workload = Catalogue().workload(model)
    keys = ("kind", "weights_mib", "kv_bytes_per_token", "kv_bytes_per_request", "context_tokens")
    assert tuple(getattr(workload, key) for key in (*keys, "input_tokens")) == expected
    assert len(workload.revision) == 40
