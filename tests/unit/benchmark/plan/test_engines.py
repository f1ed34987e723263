"""Engines get the same settings in every mode, and only the model files that they can load."""

import pytest
import yaml

from cotenant.benchmark.plan.deviations import deviations
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import InputError
from cotenant.common.paths import bundled_dir
from tests.support.builders import gpu_plan, plan
from tests.support.load_agent import aiperf_configs

TEMPLATES = bundled_dir() / "include/templates"
EXAMPLE = yaml.safe_load((TEMPLATES / "sites/example-gpu.yaml").read_text())
QWEN = yaml.safe_load((TEMPLATES / "workloads/qwen3-4b.yaml").read_text())
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("exclusive", "time_slicing", "mps", "hami", "mig")


@pytest.fixture
def site(own_templates):
    def write(card="h100-sxm", **changes):
        devices = [EXAMPLE["devices"][0] | {"card": card}]
        own_templates("sites/own.yaml", yaml.safe_dump(EXAMPLE | {"devices": devices} | changes))
        return "own"

    return write


def flag(tenant, name, default=None):
    return tenant.command[tenant.command.index(name) + 1] if name in tenant.command else default


def vllm_scheduler(tenant):
    """Return the batch size that vLLM 0.31.0 uses on an H100 (`EngineArgs.get_batch_defaults`)."""
    default = 8192 if tenant.grant.memory_seen_mib >= 70 * 1024 else 2048
    return (int(flag(tenant, "--max-num-batched-tokens", default)),)


def sglang_scheduler(tenant):
    """Return the batch sizes that SGLang 0.5.21 uses (`handle_gpu_memory_settings`)."""
    by_gib = {20: (2048, 8), 35: (4096, 48), 60: (4096, 32), 160: (8192, 256)}
    defaults = next(v for gib, v in by_gib.items() if tenant.grant.memory_seen_mib < gib * 1024)
    names = ("--chunked-prefill-size", "--cuda-graph-max-bs-decode")
    return tuple(int(flag(tenant, *each)) for each in zip(names, defaults, strict=True))


@pytest.mark.parametrize(
    ("engine", "scheduler", "chosen", "stored"),
    [
        ("vllm", vllm_scheduler, (4096,), "--max-num-batched-tokens 4096"),
        ("dynamo", vllm_scheduler, (4096,), "--max-num-batched-tokens 4096"),
        (
            "sglang",
            sglang_scheduler,
            (4096, 256),
            "--chunked-prefill-size 4096 --cuda-graph-max-bs-decode 256",
        ),
    ],
)
def test_every_mode_runs_the_same_scheduler(site, engine, scheduler, chosen, stored):
    plans = [gpu_plan(mode, site=site(), engine=engine) for mode in MODES]
    plans.append(gpu_plan("hami", site=site(), engine=engine, share=[0.7, 0.3]))
    assert {scheduler(tenant) for each in plans for tenant in each.tenants} == {chosen}
    assert {each.engine_tuning for each in plans} == {stored}


@pytest.mark.parametrize("suite", ["standard", "fixed_cache"])
@pytest.mark.parametrize(("card", "tokens"), [("a100-40gb", 2048), ("h100-sxm", 4096)])
def test_a_published_studys_suite_lets_the_engine_choose_only_if_every_mode_gets_the_same(
    site, suite, card, tokens
):
    plans = [gpu_plan(mode, site=site(card), suite=suite, gpus=1) for mode in ("exclusive", "hami")]
    assert [vllm_scheduler(each.tenants[0]) for each in plans] == [(tokens,), (tokens,)]
    for each in plans:
        assert each.engine_tuning.startswith("automatic") == (card == "a100-40gb")
        assert ("not left to choose" in str(deviations(each, {}))) == (card == "h100-sxm")


def test_llamacpp_is_given_its_gpu_by_name_so_that_it_cannot_fall_back_to_the_cpu():
    tenants = [run_plan.tenants[0] for run_plan in (plan(), gpu_plan(model="smollm2-135m"))]
    assert [flag(each, "--device") for each in tenants] == [None, "CUDA0"]


def test_llamacpp_does_not_fit_itself_to_the_free_memory():
    for run_plan in (plan(), gpu_plan(model="smollm2-135m")):
        assert (flag(run_plan.tenants[0], "--fit"), run_plan.engine_tuning) == ("off", "--fit off")


@pytest.mark.parametrize(
    ("params", "tokens"),
    [
        ({"input_tokens": 16, "output_tokens": 16}, 2048),
        ({"input_tokens": 1664, "output_tokens": 256}, 2048),
        ({"input_tokens": 1665, "output_tokens": 256}, 4096),
        ({"input_tokens": 30000, "concurrency": [2]}, 8192),
        ({"model": "smollm2-135m", "engine": "vllm", "concurrency": [3000]}, 4096),
    ],
)
def test_a_step_holds_a_whole_request_and_a_token_of_every_running_one(params, tokens):
    assert vllm_scheduler(gpu_plan("exclusive", **params).tenants[0]) == (tokens,)


@pytest.mark.parametrize(
    "args",
    [
        ["--max-num-batched-tokens", "512"],
        ["--max-num-batched-tokens=512"],
        ["--max_num_batched_tokens", "512"],
    ],
)
def test_a_workloads_own_value_is_the_one_that_is_used_and_stored(own_templates, args):
    own_templates("workloads/own.yaml", yaml.safe_dump(QWEN | {"args": args}))
    run_plan = gpu_plan(model="own")
    assert [word for word in run_plan.tenants[0].command if "batched" in word] == args[:1]
    assert run_plan.engine_tuning == "--max-num-batched-tokens 512"


def test_without_chunked_prefill_a_step_holds_the_whole_context(own_templates):
    own = QWEN | {"args": ["--no-enable-chunked-prefill"]}
    own_templates("workloads/own.yaml", yaml.safe_dump(own))
    [tenant] = gpu_plan("exclusive", model="own", input_tokens=20000, concurrency=[2]).tenants
    assert flag(tenant, "--max-num-batched-tokens") == flag(tenant, "--max-model-len")


def test_llamacpp_gets_cache_prompt_false_in_every_request():
    run_plan = plan()
    config = aiperf_configs(run_plan)[0]
    assert config["benchmark"]["endpoint"]["extra"]["cache_prompt"] is False


@pytest.mark.parametrize("engine", ["vllm", "dynamo", "sglang"])
def test_a_sites_gguf_copy_is_for_llamacpp_alone(site, engine):
    own, other = (gpu_plan(model="smollm2-135m", engine=each) for each in ("llamacpp", engine))
    assert (own.files.model[-5:], own.workload.weights_mib) == (".gguf", 140)
    assert (other.files.model, other.workload.weights_mib) == (SMOL, 257)
    assert not [word for word in other.tenants[0].command if "gguf" in word]

    both = {SMOL: EXAMPLE["models"][SMOL] | {"safetensors": "/srv/models/smol"}}
    files = gpu_plan(model="smollm2-135m", engine=engine, site=site(models=both)).files
    assert (files.model, files.tokenizer) == ("/srv/models/smol", "/srv/models/smol")


@pytest.mark.parametrize("engine", ["vllm", "dynamo"])
def test_vllm_gets_a_workloads_gguf_file_only_in_a_custom_image(own_templates, engine):
    workload = QWEN | {"model": "/m/q.gguf", "tokenizer": "/m", "engine": engine}
    own_templates("workloads/plain.yaml", yaml.safe_dump(workload))
    own_templates("workloads/plugin.yaml", yaml.safe_dump(workload | {"image": "own/vllm:1"}))
    with pytest.raises(InputError, match=r"cannot load the GGUF file /m/q\.gguf"):
        gpu_plan(model="plain")
    assert "/m/q.gguf" in gpu_plan(model="plugin").tenants[0].command


@pytest.mark.parametrize("engine", ["vllm", "dynamo"])
def test_vllm_is_refused_a_mig_instance_that_it_would_take_for_a_missing_gpu(site, engine):
    one_gpu = {"site": site(gpu_access="nri", runtime_class=None), "engine": engine}
    with pytest.raises(InputError, match="set attach=plugin"):
        gpu_plan("mig", **one_gpu)
    assert gpu_plan("mig", **one_gpu, attach="plugin").tenants
    assert gpu_plan("mig", **one_gpu, tenants=1, share=0.5).tenants
    assert gpu_plan("mps", **one_gpu).tenants
    assert gpu_plan("mig", site=site(gpu_access="cdi"), engine=engine).tenants


def test_an_engine_raises_a_small_models_startup_limit_and_lowers_none():
    limits = [
        gpu_plan(model=model, engine=engine).startup_limit_s
        for model, engine in [
            ("smollm2-135m", "llamacpp"),
            ("smollm2-135m", "vllm"),
            ("qwen3-4b", "vllm"),
        ]
    ]
    assert limits == [120, 900, 1800]


def test_an_engine_file_with_none_of_the_optional_keys_is_used_as_it_is(own_templates):
    own_templates(
        "engines/own.yaml",
        """{description: d, runtime: {image: i, program: p}, device_kinds: [cpu], port: 8000,
        prefix_caching: false, version_args: [--version], args: [--model, "{{ model }}"]}""",
    )
    run_plan = plan("cpu_shared", engine="own")
    assert run_plan.tenants[0].command[-3:] == [
        "p",
        "--model",
        "/srv/models/smollm2-135m/model.gguf",
    ]
    assert (run_plan.engine_tuning, run_plan.startup_limit_s) == (None, 120)
    assert RunPlan.model_validate_json(run_plan.model_dump_json()) == run_plan


def test_a_version_pattern_must_be_a_regular_expression(own_templates):
    engine = yaml.safe_load((TEMPLATES / "engines/vllm.yaml").read_text())
    own_templates("engines/own.yaml", yaml.safe_dump(engine | {"version_pattern": "("}))
    with pytest.raises(InputError, match="version_pattern: it is not a regular expression"):
        gpu_plan(engine="own")
