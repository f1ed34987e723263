"""`plan fit` as a user runs it, on made-up models of real shapes."""

import csv
import io
import json
import shlex
import threading

import pytest

from cotenant.benchmark.plan.build import plan_run
from cotenant.common.errors import InputError
from cotenant.config.devices import known_cards
from cotenant.config.hub import remote
from cotenant.planning.cards import site_for_card
from tests.support.five_models import EXAMPLE, five_services, use_five_models
from tests.support.measured_models import MEASURED, measured_weights_gib
from tests.support.model_hub import model_files, serving_hub, write_model

QWEN = "qwen3-4b"


@pytest.fixture
def fit(cotenant, tmp_path, monkeypatch):
    use_five_models(tmp_path / "hub", monkeypatch)

    def answer(*words):
        code, out, err = cotenant("plan", "fit", *words, "--format", "json")
        assert code == 0, err
        return json.loads(out)

    return answer


def flag(model, name):
    return model["engine_args"][model["engine_args"].index(name) + 1]


def test_weights_are_within_two_percent_of_what_vllm_took(fit, tmp_path):
    measured = measured_weights_gib()
    folders = {k: write_model(tmp_path / k, model_files(*shape())) for k, shape in MEASURED.items()}
    answer = fit(*(folders[name] for name, _ in measured), "--card", "h100-sxm")
    assert [each["weights_mib"] / 1024 for each in answer["models"]] == pytest.approx(
        [gib for _, gib in measured], rel=0.02
    )
    assert (answer["fits"], answer["fits_at_concurrency"], answer["fits_on_cards"]) == (
        False,
        None,
        [],
    )


@pytest.mark.parametrize("mode", ["time_slicing", "hami", "mps", "mig", "gpushare"])
def test_shares_and_flags_are_those_of_a_run(fit, catalogue, mode):
    plan = plan_run(catalogue, mode, {"site": "example-gpu", "services": five_services()})
    answer = fit(EXAMPLE, "--card", "a100-40gb", "--mode", mode)
    assert (answer["fits"], answer["shortfall_mib"]) == (True, 0)
    for model, tenant in zip(answer["models"], plan.tenants, strict=True):
        assert [model["program"], *model["engine_args"]] == tenant.command
        assert (model["share"], model["granted_mib"]) == (tenant.share, tenant.grant.memory_mib)
        parts = ("weights_mib", "kv_cache_mib", "working_mib", "reserve_mib")
        assert sum(map(model.get, parts)) == model["needed_mib"] <= model["granted_mib"]
        assert model["max_concurrency"] >= model["concurrency"]


def test_each_mode_has_its_own_requests(fit):
    def first(mode):
        return fit(QWEN, QWEN, "--card", "a100-40gb", "--mode", mode)["models"][0]

    assert first("hami")["resources"]["limits"] == {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 20480}
    assert first("mig")["resources"]["limits"] == {"nvidia.com/mig-3g.20gb": 1}
    assert first("mps")["env"]["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "50"
    assert first("kai")["pod"]["metadata"]["annotations"] == {"gpu-fraction": "0.5"}


@pytest.mark.parametrize(("mode", "share"), [("hami", 1), ("kai", 0.99), ("mps_plugin", 0.5)])
def test_a_single_model_gets_the_most_that_its_mode_can_give(fit, mode, share):
    answer = fit(QWEN, "--card", "l40s", "--mode", mode)
    assert (answer["fits"], answer["models"][0]["share"]) == (True, share)


def test_the_context_and_concurrency_size_the_cache(fit):
    answer = fit(QWEN, "--card", "L40S", "--context", 4096, "--concurrency", 10)
    [model] = answer["models"]
    assert (answer["mode"], model["share"], model["kv_bytes_per_token"]) == ("exclusive", 1, 147456)
    assert (flag(model, "--max-model-len"), flag(model, "--max-num-seqs")) == ("4096", "10")
    assert int(flag(model, "--kv-cache-memory-bytes")) == 10 * (4096 + 16) * 147456


def test_the_room_is_the_most_that_fits(fit):
    most = fit(QWEN, QWEN, "--card", "l40s")["models"][0]["max_concurrency"]
    assert fit(QWEN, QWEN, "--card", "l40s", "--concurrency", most)["fits"]
    answer = fit(QWEN, QWEN, "--card", "l40s", "--concurrency", most + 1)
    assert (answer["fits"], answer["fits_at_concurrency"]) == (False, most)
    assert answer["shortfall_mib"] == answer["needed_mib"] - answer["card_mib"] > 0
    assert [(each["weights_mib"], each["share"]) for each in answer["models"]] == [(7673, None)] * 2
    larger = {name for name, card in known_cards().items() if card["memory_mib"] > 46068}
    assert set(answer["fits_on_cards"]) == larger


def test_no_room_is_claimed_for_a_cache_that_is_not_sized_by_the_requests(fit):
    [model] = fit(QWEN, "--card", "l4", "--set", "suite=standard")["models"]
    assert (model["granted_mib"], model["max_concurrency"]) == (23034, None)


def test_the_file_of_a_fleet_is_taken_as_it_is(fit, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text(
        f"- {{model: {QWEN}, rate: 1, isolation: crashes}}"
    )
    [model] = fit(file, "--card", "l40s")["models"]
    assert (model["model"], model["concurrency"]) == (QWEN, 32)


def test_what_a_run_would_only_try_is_not_said_to_fit(fit):
    most = fit(QWEN, "--card", "t4")["models"][0]["max_concurrency"]
    answer = fit(QWEN, "--card", "t4", "--concurrency", most + 1)
    assert (answer["fits"], answer["fits_at_concurrency"]) == (False, most)
    assert answer["models"][0]["engine_args"]


@pytest.mark.parametrize(
    "words",
    [
        ("--mode", "mps_plugin"),
        ("--mode", "dra", "--set", "sharing=mps"),
        ("--mode", "mig", "--set", "strategy=single"),
        ("--set", "share=[0.2,0.2,0.2,0.2,0.2]"),
    ],
)
def test_a_mode_that_cannot_divide_the_card_is_an_answer(fit, words):
    answer = fit(EXAMPLE, "--card", "a100-40gb", *words)
    assert not answer["fits"]
    assert answer["needed_mib"] < answer["card_mib"]
    assert "a100-40gb" not in answer["fits_on_cards"]


def test_a_workload_with_no_gguf_file_is_planned_for_vllm(fit):
    [model] = fit("smollm2-135m", "--card", "l4")["models"]
    assert (model["engine"], model["weights_mib"]) == ("vllm", 257)


def test_a_job_has_only_its_stated_memory(fit):
    job = fit(QWEN, "tiny-training", "--card", "l4", "--concurrency", 2)["models"][1]
    assert (job["needed_mib"], job["weights_mib"], job["max_concurrency"]) == (1024, None, None)


def test_the_table_and_csv_have_the_same_answer(fit, cotenant, tmp_path):
    folder = write_model(tmp_path / "=it's $mine", model_files())
    [model] = fit(folder, "--card", "l4")["models"]
    assert shlex.join(model["engine_args"]) in cotenant("plan", "fit", folder, "--card", "l4")[1]
    out = cotenant("plan", "fit", folder, "--card", "l4", "--format", "csv")[1]
    [row] = csv.DictReader(io.StringIO(out))
    assert (row["fits"], row["name"]) == ("true", "'=it's $mine")
    assert json.loads(row["engine_args"]) == model["engine_args"]


def test_the_hub_is_asked_for_all_models_at_once_and_for_each_once(cotenant, tmp_path, monkeypatch):
    together, read = threading.Barrier(2, timeout=20), remote.read_hub_model

    def read_together(*arguments):
        together.wait()
        return read(*arguments)

    monkeypatch.setattr(remote, "read_hub_model", read_together)
    with serving_hub(monkeypatch, tmp_path) as hub:
        for model in ("a/chat", "b/chat"):
            hub.add(model, model_files())
        out = cotenant("plan", "fit", "a/chat", "b/chat", "a/chat", "--card=l4", "--format=json")[1]
    assert [each["name"] for each in json.loads(out)["models"]] == ["chat", "chat-2", "chat-3"]
    assert sum(path.startswith("/api/") for path, _ in hub.requests) == 2


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("nothing",),
        ("absent.yaml",),
        ("./absent",),
        (QWEN,) * 33,
        (QWEN, "--mode", "mig"),
        (QWEN, "--mode", "cpu_quota"),
        (QWEN, QWEN, "--mode", "exclusive"),
        (QWEN, "--engine", "nothing"),
        (QWEN, "--kind", "nothing"),
        (QWEN, "--concurrency", 0),
        (QWEN, "--context", 100_000),
        (QWEN, "--context", 4096, "--input-tokens", 100),
        (QWEN, "--set", "site=example-gpu"),
        ("tiny-training", "--context", 4096),
    ],
)
def test_bad_input_exits_with_2(cotenant, words):
    assert cotenant("plan", "fit", *words, "--card", "t4")[:2] == (2, "")


def test_a_card_is_found_by_its_name_its_product_or_its_label():
    for name, card in known_cards().items():
        labels = [product.replace(" ", "-") for product in card["products"]]
        spellings = [name.upper(), *card["products"], *labels]
        assert {site_for_card(each).device.card for each in spellings} == {name}
    for unclear in ("a100", "H100", "rtx-4090", "", "nvidia"):
        with pytest.raises(InputError, match="card"):
            site_for_card(unclear)
