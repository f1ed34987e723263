"""Tests the shares, the memory and the flags that unlike services get on one device."""

import csv
import json
import re
from itertools import combinations_with_replacement, product
from pathlib import Path

import pytest
import yaml

from cotenant.benchmark.deploy.manifests import tenant_objects
from cotenant.benchmark.deploy.share_notes import notes_on_shares
from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.default_shares import memory_needs, mig_shares, spread
from cotenant.benchmark.plan.memory import working_memory_mib
from cotenant.benchmark.plan.mig_layouts import is_legal, layout_for
from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue, bundled_folder
from cotenant.config.devices import Device, known_cards
from tests.support.builders import ATTEMPT, gpu_plan, gpu_variants
from tests.support.five_models import five_services, use_five_models

UUID = "GPU-00000000-0000-0000-0000-000000000000"
PUBLISHED = Path(__file__).parents[5] / "shared/data/vllm-memory/h100.csv"
NEEDS_EQUAL_SHARES = [
    ("mps_plugin", {}),
    ("dra", {"sharing": "mps"}),
    ("mig", {"strategy": "single"}),
]
MIG_CARDS = [name for name, card in known_cards().items() if "mig_profiles" in card]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    use_five_models(tmp_path / "hub", monkeypatch)


@pytest.fixture
def plan_with(tmp_path):
    """Return a function that plans services that are the given workloads, on a site of one card."""

    def write(kind, name, content):
        (tmp_path / kind).mkdir(exist_ok=True)
        (tmp_path / kind / f"{name}.yaml").write_text(yaml.safe_dump(content))

    def plan(mode, workloads, services=None, card="a100-40gb", **params):
        device = {"name": "gpu0", "card": card, "uuid": UUID}
        if mode.startswith("cpu"):
            device = {"name": "cpu", "kind": "cpu", "cores": [0, 1], "memory_mib": 4096}
        site = {"description": "", "namespace": "a", "node": "a", "devices": [device]}
        write("sites", "one", site)
        for name, keys in workloads.items():
            sizes = {"kind": "chat", "kv_bytes_per_token": 1024, "context_tokens": 32768}
            usual = {"description": "", "model": f"/{name}", "startup_limit_s": 60}
            lengths = {"input_tokens": 16, "output_tokens": 16}
            write("workloads", name, usual | sizes | lengths | keys)
        given = {"site": "one", "services": services or list(workloads), **params}
        return plan_run(Catalogue([bundled_folder(), tmp_path]), mode, given)

    return plan


def card(name):
    return Device(name="gpu0", card=name, uuid=UUID)


def flags(tenant):
    words = tenant.command
    return {
        word: after for word, after in zip(words, [*words[1:], ""], strict=True) if word[:2] == "--"
    }


def shares(plan):
    return [tenant.share for tenant in plan.tenants]


def test_five_services_fit_in_every_mode_that_can_give_unequal_shares():
    catalogue, found = Catalogue(), {}
    for mode, options in gpu_variants():
        given = {"site": "example-gpu", "services": five_services(), **options}
        if mode == "exclusive" or (mode, options) in NEEDS_EQUAL_SHARES:
            with pytest.raises(InputError, match=r"runs one|equal|same profile"):
                plan_run(catalogue, mode, given)
            continue
        plan = plan_run(catalogue, mode, given)
        for tenant, need in zip(plan.tenants, memory_needs(plan), strict=True):
            assert tenant.grant.memory_mib >= need.to_grant_mib, (mode, tenant.name)
            pod = json.dumps(tenant_objects(plan, ATTEMPT, tenant))
            assert "vllm/vllm-openai" in pod
            assert "trust-remote-code" not in pod
        assert sum(shares(plan)) == pytest.approx(1)
        assert plan.settings["share"] == shares(plan)
        found[mode] = tuple(shares(plan))
    assert found.pop("mig") == (0.5, 0.125, 0.125, 0.125, 0.125)
    assert len(set(found.values())) == 1


@pytest.mark.parametrize("mode", ["hami", "mig"])
def test_the_stored_settings_give_the_same_plan_again(mode):
    plan = gpu_plan(mode, services=five_services())
    again = plan_run(Catalogue(), mode, plan.settings)
    assert (again.tenants, again.node) == (plan.tenants, plan.node)


def test_each_kind_gets_its_own_flags():
    chat, _, embedder, reranker, speech = map(flags, gpu_plan(services=five_services()).tenants)
    assert not {"--runner", "--convert"} & {*chat, *speech}
    assert (embedder["--runner"], embedder.get("--convert")) == ("pooling", None)
    assert (reranker["--runner"], reranker["--convert"]) == ("pooling", "classify")
    assert not {"--kv-cache-memory-bytes", "--enable-prefix-caching"} & {*embedder, *reranker}
    # Each of 32 requests has 8 or 20 texts, and a step holds a whole request.
    assert (embedder["--max-num-seqs"], embedder["--max-num-batched-tokens"]) == ("256", "4096")
    assert (reranker["--max-num-seqs"], reranker["--max-num-batched-tokens"]) == ("640", "8192")
    assert speech["--max-model-len"] == "448"
    assert int(speech["--kv-cache-memory-bytes"]) == 32 * (448 + 16 + 1504) * 4 * 1280 * 4


def test_a_long_recording_is_several_sequences_and_no_sequence_starts_longer_than_its_context():
    speech = {"model": five_services()[4]["model"], "concurrency": 1}
    [short], [long] = (gpu_plan(services=[speech | {"audio_s": s}]).tenants for s in (30, 300))
    assert (short.serving.max_sequences, long.serving.max_sequences) == (1, 11)
    assert (flags(short)["--max-num-seqs"], flags(short)["--max-num-batched-tokens"]) == (
        "5",
        "2048",
    )
    assert flags(long)["--max-num-batched-tokens"] == "8192"


def test_a_decoder_that_embeds_has_a_cache_for_two_steps_and_a_step_for_its_longest_text(plan_with):
    workloads = {"embeds": {"kind": "embedding", "weights_mib": 1200}}
    many = {"model": "embeds", "concurrency": 64, "inputs": 4, "input_tokens": 496}
    [tenant] = plan_with("hami", workloads, [many]).tenants
    assert int(flags(tenant)["--kv-cache-memory-bytes"]) == 9 * 528 * 1024
    [tenant] = plan_with("hami", workloads, [many | {"input_tokens": 9000}]).tenants
    assert flags(tenant)["--max-num-batched-tokens"] == "16384"


def test_qwens_reranker_is_loaded_as_a_classifier(plan_with):
    keys = {"kind": "rerank", "weights_mib": 1200, "model": "Qwen/Qwen3-Reranker-0.6B"}
    [tenant] = plan_with("hami", {"ranks": keys}).tenants
    assert json.loads(flags(tenant)["--hf-overrides"])["classifier_from_token"] == ["no", "yes"]


@pytest.mark.parametrize(("kind", "runner"), [("chat", "pooling"), ("embedding", "generate")])
def test_a_runner_that_contradicts_the_kind_is_refused(plan_with, kind, runner):
    with pytest.raises(InputError, match="sets --runner"):
        plan_with("hami", {"a": {"kind": kind, "weights_mib": 100, "args": ["--runner", runner]}})


def test_each_request_of_a_hybrid_model_takes_its_state_from_the_cache(plan_with):
    workloads = {"hybrid": {"weights_mib": 100, "kv_bytes_per_request": 2**20}}
    [tenant] = plan_with("hami", workloads, [{"model": "hybrid", "concurrency": 3}]).tenants
    assert tenant.serving.kv_cache_bytes == 3 * (176 * 1024 + 2**20)


def test_sizes_from_a_models_files_follow_the_type_of_the_cache(plan_with):
    keys = {"weights_mib": 100, "args": ["--kv-cache-dtype", "fp8"]}
    plan = plan_with("hami", {"a": keys | {"derived": ["kv_bytes_per_token"]}, "b": keys})
    assert [each.kv_bytes_per_token for each in plan.workloads] == [512, 1024]


@pytest.mark.parametrize("engine", ["sglang", "dynamo"])
def test_an_engine_that_only_chats_refuses_another_kind(engine):
    with pytest.raises(InputError, match=f"{engine} serves chat models"):
        gpu_plan(services=[five_services()[2] | {"engine": engine}])


def test_shares_are_equal_where_that_fits_and_a_stated_one_is_kept(plan_with):
    small = {name: {"weights_mib": 1000} for name in "abc"}
    assert plan_with("hami", small).settings["share"] == "equal"
    services = [{"model": "a", "share": 0.2}, "b", "c"]
    assert shares(plan_with("hami", small, services)) == [0.2, 0.4, 0.4]
    # They need 53% and 7%, which leaves 20% to spread.
    assert shares(plan_with("hami", small | {"b": {"weights_mib": 17000}}, services)) == [
        0.2,
        0.63,
        0.17,
    ]
    with pytest.raises(InputError, match=r"the service a states 0\.2"):
        plan_with("hami", small, services, share=0.3)


def test_copies_of_a_service_get_the_same_share():
    assert spread([30, 30, 10], [None] * 3) == [0.4, 0.4, 0.2]
    assert spread([30, 30, 11], [None] * 3) == [0.4, 0.4, 0.2]
    assert spread([50, 0, 31], [None, 0.2, None]) is None


def test_a_mode_that_rounds_memory_down_still_gives_each_service_enough(plan_with):
    workloads = {"a": {"weights_mib": 29400}, "b": {"weights_mib": 100}}
    plan = plan_with("gpushare", workloads)
    assert shares(plan)[0] > shares(plan_with("hami", workloads))[0]
    for tenant, need in zip(plan.tenants, memory_needs(plan), strict=True):
        assert tenant.grant.memory_mib >= need.to_grant_mib


def test_a_mix_that_cannot_fit_says_what_each_service_needs_and_what_the_card_has(plan_with):
    with pytest.raises(InputError, match=r"gpu0 has 23034 MiB.*assistant needs \d+ MiB \(8999 of"):
        plan_with("hami", {}, [*five_services(), {"model": "qwen3-4b"}], card="l4")


@pytest.mark.parametrize("mode", ["hami", "mig"])
def test_a_mix_that_is_too_large_only_by_its_default_slots_names_a_concurrency_that_fits(mode):
    services = five_services()
    services[0] |= {"input_tokens": 4096}
    with pytest.raises(InputError, match="room for 32 requests") as refusal:
        gpu_plan(mode, services=services)
    slots = int(re.search(r"concurrency=(\d+)", str(refusal.value))[1])
    assert (
        gpu_plan(mode, services=services, concurrency=slots).tenants[0].serving.max_sequences
        == slots
    )


def test_a_stated_share_that_is_too_small_names_its_service():
    services = [five_services()[0] | {"share": 0.3}, five_services()[1]]
    with pytest.raises(InputError, match=r"service assistant does not fit.*Raise its `share`"):
        gpu_plan(services=services)


def test_a_batch_job_gets_the_memory_that_it_states(plan_with):
    job = {"kind": "batch", "command": ["train"], "memory_mib": 30000, "kv_bytes_per_token": None}
    workloads = {"job": job, "chat": {"weights_mib": 1000}}
    assert plan_with("hami", workloads).tenants[0].grant.memory_limit_mib >= 30000
    with pytest.raises(InputError, match="job does not fit: it needs 30000 MiB"):
        plan_with("hami", workloads, share=0.5)


def test_a_cpu_quota_holds_each_model_and_modes_without_a_limit_refuse_nothing(plan_with):
    workloads = {"a": {"weights_mib": 2400}, "b": {"weights_mib": 100}}
    quota = plan_with("cpu_quota", workloads)
    assert quota.tenants[0].grant.memory_limit_mib >= 2400 + 256
    assert shares(plan_with("cpu_shared", workloads)) == shares(quota)
    assert shares(plan_with("cpu_partition", workloads)) == [0.5, 0.5]
    workloads["b"] = {"weights_mib": 1500}
    assert shares(plan_with("cpu_shared", workloads)) == [0.5, 0.5]
    with pytest.raises(InputError, match="cpu has 4096 MiB"):
        plan_with("cpu_quota", workloads)


def test_the_note_on_a_layout_of_unlike_profiles_gives_what_to_add():
    plan = gpu_plan("mig", services=five_services())
    of_shares, of_layout = notes_on_shares([plan, plan])
    assert "assistant 3g.20gb, router 1g.5gb" in of_shares
    config, site_keys = map(yaml.safe_load, re.findall("`([^`]*:[^`]*)`", of_layout))
    [(name, [entry])] = config.items()
    assert entry == {
        "devices": "all",
        "mig-enabled": True,
        "mig-devices": {"3g.20gb": 1, "1g.5gb": 4},
    }
    assert list(site_keys["mig_layouts"].values()) == [name]
    site = type(plan.site).model_validate(plan.site.model_dump() | site_keys)
    assert notes_on_shares([plan.model_copy(update={"site": site})]) == [of_shares]


def test_a_layout_is_legal_just_if_its_instances_can_be_placed():
    # NVIDIA's placements on an A100: where each profile may start, and how many eighths it takes.
    places = {
        "1g.5gb": (range(7), 1),
        "1g.10gb": ((0, 2, 4, 6), 2),
        "2g.10gb": ((0, 2, 4), 2),
        "3g.20gb": ((0, 4), 4),
        "4g.20gb": ((0,), 4),
        "7g.40gb": ((0,), 8),
    }

    def can_place(names, taken=frozenset()):
        if not names:
            return True
        starts, size = places[names[-1]]
        spans = (frozenset(range(start, start + size)) for start in starts)
        return any(not span & taken and can_place(names[:-1], taken | span) for span in spans)

    device = card("a100-40gb")
    for count in range(1, 9):
        for layout in combinations_with_replacement(device.mig_profiles, count):
            assert is_legal(device, layout) == can_place([each.name for each in layout]), layout


@pytest.mark.parametrize("name", MIG_CARDS)
def test_default_mig_shares_are_found_whenever_some_layout_holds_the_needs(name):
    device = card(name)
    sizes = sorted({each.memory_mib for each in device.mig_profiles})
    for count in (2, 3, 4):
        layouts = combinations_with_replacement(device.mig_profiles, count)
        legal = [sorted(e.memory_mib for e in each) for each in layouts if is_legal(device, each)]
        for needs in combinations_with_replacement([size - 1000 for size in sizes], count):
            chosen = mig_shares(device, needs, [None] * count)
            holds = any(all(map(int.__ge__, each, needs)) for each in legal)
            assert (chosen is not None) == holds, needs


def test_equal_shares_of_services_get_the_profiles_that_equal_tenants_get():
    for device, count in product(map(card, MIG_CARDS), range(1, 9)):
        profile = device.mig_profile_for(1 / count)
        assert layout_for(device, [1 / count] * count) == (profile and [profile] * count)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the shared data")
def test_the_ample_estimate_covers_what_vllm_was_measured_to_take():
    # Those servers had vLLM's defaults on an H100: 8192 tokens in a step, and 1024 sequences.
    for row in csv.DictReader(PUBLISHED.read_text().splitlines()):
        weights_mib = 1024 * float(row["weights_gib"])
        _, ample_mib = working_memory_mib("chat", "gpu", weights_mib, 8192, 1024)
        parts = ("activation_gib", "non_torch_gib", "cuda_graph_gib")
        assert ample_mib >= 1024 * sum(max(0, float(row[each])) for each in parts)
