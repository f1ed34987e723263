"""A flag or variable of a workload or site that contradicts the plan is refused."""

import pytest
import yaml

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.serving import is_gguf
from cotenant.benchmark.plan.tenants import resized_for_restart
from cotenant.common.errors import InputError
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue


@pytest.fixture
def planned(own_templates):
    def copy(source, name, **changes):
        shipped = yaml.safe_load((bundled_dir() / f"include/templates/{source}.yaml").read_text())
        own_templates(f"{source.split('/')[0]}/{name}.yaml", yaml.safe_dump(shipped | changes))

    def plan(engine, args="", mode="time_slicing", env=(), site_env=(), **params):
        words = args.split() if isinstance(args, str) else args
        copy("workloads/smollm2-135m", "mine", args=words, env=dict(env))
        copy("sites/example" + "-gpu" * ("cpu" not in mode), "lab", env=dict(site_env))
        copy("engines/vllm", "copied")
        given = {"site": "lab", "model": "mine", "engine": engine}
        return plan_run(Catalogue(), mode, given | params)

    return plan


VLLM = [
    ("--gpu-memory-utilization 0.9", r"0\.9, but the mode time_slicing sets \S+ 0\.425"),
    ("--gpu-memory-utilization=0.9", "the mode time_slicing"),
    ("--gpu_memory_utilization 0.9", "the mode time_slicing"),
    ("--gpu-mem 0.9", "the mode time_slicing"),
    (["--gpu-memory-utilization 0.9"], "the mode time_slicing"),
    ("--gpu-memory-utilization 0.9 --gpu-memory-utilization 0.425", "the mode time_slicing"),
    ("--dtype half --max-model-len 32768", "32768, but the suite default sets --max-model-len 160"),
    ("--max-model-len -1", "the suite default"),
    ("--max-model-l=32k", "the suite default"),
    ("--enable-prefix-caching", "the param prefix_caching sets --no-enable"),
    ("--enable_prefix", "the param prefix_caching"),
    ("--kv-cache-memory 8G", "`kv_cache`"),
    ("--num-gpu-blocks-override 99", "`kv_cache`"),
    ("--max-num-seqs 256", "the param concurrency"),
    ("--enforce-eager", "the param execution"),
    ("-O0", "the param execution"),
    ("-O=0", "the param execution"),
    ("-cc.cudagraph_mode=NONE", "the param execution"),
    (["--compilation-config", '{"cudagraph_mode": "NONE"}'], "the param execution"),
    ("--revision other", "the plan"),
    ("--model other", "the plan"),
    ("--served-model-name other", "the engine"),
    ("--tensor-par 2", "one GPU"),
    ("--config /models/serve.yaml", "cannot be checked"),
]
OTHERS = [
    ("sglang", "--mem-fraction-static 0.9", "the mode time_slicing"),
    ("sglang", "--mem-frac=0.9", "the mode time_slicing"),
    ("sglang", "--mem-fraction-static 0.425", r"0\.739"),
    ("sglang", "--context-len 9000", "the suite default"),
    ("sglang", "--max-total-tokens 9", "the suite default"),
    ("sglang", "--max-running-requests 9", "the param concurrency"),
    ("sglang", "--disable-cuda-graph", "the param execution"),
    ("sglang", "--port 1", "the engine sglang"),
    ("sglang", "--config=a.yaml", "cannot be checked"),
    ("llamacpp", "-c 4096", "the suite default sets --ctx-size"),
    ("llamacpp", "--ctx_size 4096", "the suite default"),
    ("llamacpp", "-np 1", "the param concurrency"),
    ("llamacpp", "-ngl 0", "the mode time_slicing"),
    ("llamacpp", "-dev none", "the mode time_slicing"),
    ("llamacpp", "--cache-prompt", "the param prefix_caching"),
    ("llamacpp", "-cram 100", "the engine llamacpp"),
    ("llamacpp", "-hf some/other", "the plan"),
]


@pytest.mark.parametrize(
    ("engine", "args", "cause"),
    [
        *(("vllm", *each) for each in VLLM),
        *((engine, *each) for engine in ("dynamo", "copied") for each in VLLM[:2]),
        *OTHERS,
    ],
)
def test_a_contradicting_flag_is_refused_with_both_sources(planned, engine, args, cause):
    with pytest.raises(InputError, match=f"^the workload mine sets -.*{cause}"):
        planned(engine, args)


@pytest.mark.parametrize(
    ("engine", "args", "params"),
    [
        ("vllm", "--no-enforce-eager", {"execution": "eager"}),
        ("vllm", "--no-enable-prefix", {"suite": "standard"}),
        ("vllm", "--kv-cache-memory-bytes 9", {"suite": "standard"}),
        ("sglang", "--disable-radix-cache", {"suite": "standard"}),
        ("llamacpp", "-t 8", {"mode": "cpu_quota"}),
        ("llamacpp", "--threads -1", {"mode": "cpu_quota"}),
        ("llamacpp", "--cpu-mask ff", {"mode": "cpu_partition"}),
    ],
)
def test_what_contradicts_depends_on_the_plan(planned, engine, args, params):
    with pytest.raises(InputError, match=f"the workload mine sets {args.split()[0]}"):
        planned(engine, args, **params)


@pytest.mark.parametrize("source", ["env", "site_env"])
@pytest.mark.parametrize(
    ("engine", "mode", "name", "value"),
    [
        ("llamacpp", "cpu_shared", "LLAMA_ARG_CTX_SIZE", "4096"),
        ("llamacpp", "cpu_shared", "LLAMA_ARG_CACHE_PROMPT", "true"),
        ("llamacpp", "hami", "GGML_CUDA_DISABLE_GRAPHS", "0"),
        ("vllm", "mps", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100"),
        ("vllm", "time_slicing", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=1G"),
        ("vllm", "hami", "CUDA_DEVICE_MEMORY_LIMIT_0", "private-text"),
        ("sglang", "hami", "NVIDIA_VISIBLE_DEVICES", "all"),
        ("vllm", "exclusive", "CUDA_VISIBLE_DEVICES", "1"),
    ],
)
def test_a_contradicting_variable_is_refused(planned, source, engine, mode, name, value):
    who = "workload mine" if source == "env" else "site lab"
    with pytest.raises(InputError, match=f"the {who} sets the variable {name}.*, but the") as error:
        planned(engine, mode=mode, **{source: {name: value}})
    assert "private-text" not in str(error.value)


@pytest.mark.parametrize(
    ("engine", "args", "added"),
    [
        ("vllm", "--quantization awq --max-num-partial-prefills 2 --tokenizer-mode slow", None),
        ("vllm", "--enable-lora --lora-modules a=/a b=/b -O2 --seed -1 --model-impl vllm", None),
        ("vllm", "--gpu-memory-utilization=0.4250 --no-enable-prefix-caching -q awq", "-q awq"),
        (
            "sglang",
            "--disable-radix-cache --disable-cuda-graph-padding",
            "--disable-cuda-graph-padding",
        ),
        ("llamacpp", "-ngl 99 --cache-type-k q8_0 --threads 2", "--cache-type-k q8_0 --threads 2"),
    ],
)
def test_other_flags_are_added_and_agreeing_ones_are_not_repeated(planned, engine, args, added):
    plain = planned(engine).tenants[0].command
    assert planned(engine, args).tenants[0].command == [*plain, *(added or args).split()]


@pytest.mark.parametrize(
    ("given", "flags"),
    [({"args": "-t 1"}, ["-t"]), ({"env": {"LLAMA_ARG_THREADS": "1", "OMP_NUM_THREADS": "1"}}, [])],
)
def test_fewer_threads_replace_the_modes_thread_count(planned, given, flags):
    command = planned("llamacpp", mode="cpu_shared", **given).tenants[0].command
    assert [word for word in command if word in ("-t", "--threads")] == flags


@pytest.mark.parametrize(
    ("engine", "given", "stored"),
    [
        ("vllm", {"args": "--max-num-batched 512"}, "--max-num-batched-tokens 512"),
        (
            "vllm",
            {"args": "--max-num-batched 512", "suite": "standard"},
            "--max-num-batched-tokens 512",
        ),
        ("llamacpp", {"args": "-fit on"}, "--fit on"),
        ("llamacpp", {"site_env": {"LLAMA_ARG_FIT": "on"}}, "--fit on"),
    ],
)
def test_a_pinned_flag_is_replaced_and_stored_in_any_spelling(planned, engine, given, stored):
    run_plan = planned(engine, **given)
    assert run_plan.engine_tuning == stored
    assert stored.split()[0] not in run_plan.tenants[0].command


@pytest.mark.parametrize(
    ("engine", "given", "kv_bytes", "weights_mib"),
    [
        ("vllm", {"args": "--dtype half --quantization fp8 --kv-cache-dtype auto"}, 23040, 257),
        ("vllm", {"args": "--kv_cache_dtype=fp8"}, 11520, 257),
        ("vllm", {"args": "--dtype float32"}, 46080, 514),
        ("dynamo", {"args": "--dtype float --kv-cache-dtype fp8_e5m2"}, 11520, 514),
        ("sglang", {"args": "--kv-cache-dtype fp8_e4m3"}, 11520, 257),
        ("llamacpp", {"args": "-ctk q8_0 -ctv q4_0"}, 9360, 257),
        ("llamacpp", {"site_env": {"LLAMA_ARG_CACHE_TYPE_K": "f32"}}, 34560, 257),
    ],
)
def test_number_types_enter_the_arithmetic(planned, engine, given, kv_bytes, weights_mib):
    run_plan = planned(engine, **given)
    serving = run_plan.tenants[0].serving
    assert serving.kv_cache_bytes == kv_bytes * serving.kv_cache_tokens
    assert run_plan.workload.weights_mib == (140 if is_gguf(run_plan.files.model) else weights_mib)


def test_a_memory_size_that_the_user_gave_is_not_scaled_again(own_templates):
    bundled = (bundled_dir() / "include/templates/workloads/qwen3-4b.yaml").read_text()
    own = bundled.replace("147456", "73728") + "args: [--kv-cache-dtype, fp8]"
    own_templates("workloads/mine.yaml", own)
    run_plan = plan_run(Catalogue(), "hami", {"site": "example-gpu", "model": "mine"})
    assert run_plan.workload.kv_bytes_per_token == 73728


def test_an_unknown_servers_flags_and_variables_are_checked_too(planned, own_templates):
    own_templates(
        "engines/own.yaml",
        """{description: d, runtime: {image: i, program: p}, device_kinds: [cpu], port: 8000,
        prefix_caching: false, env: {CORES: "{{ grant.threads }}"},
        args: ["{{ ['--slots', tenant.max_concurrency] }}", --no-cache]}""",
    )
    for given in ({"args": "--slots=9"}, {"args": "--cache"}, {"env": {"CORES": "99"}}):
        with pytest.raises(InputError, match=r"the workload mine sets .*, but the engine own"):
            planned("own", mode="cpu_shared", **given)
    assert planned("own", "--slot 9", mode="cpu_shared").tenants[0].command[-2:] == ["--slot", "9"]


def test_a_restarted_tenant_gets_the_fraction_that_is_free_then(planned):
    run_plan = planned("sglang", "--mem-fraction-static 0.425", tenants=1, share=0.5)
    command = resized_for_restart(run_plan, run_plan.tenants[0], run_plan.tenants).command
    assert command[command.index("--mem-fraction-static") + 1] == "0.739"
    assert command.count("--mem-fraction-static") == 1
