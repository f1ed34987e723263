"""Fuzzes each parser with damaged input: it must refuse it, or give what can be stored."""

import json
import math

import pytest

from cotenant.benchmark.evidence.checks import parse_cpu_state
from cotenant.benchmark.metrics.engine import cache_counters, kv_cache_tokens
from cotenant.benchmark.metrics.gpu_state import parse_container_view
from cotenant.benchmark.metrics.pod_output import parse_phase, parse_samples
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.common.input_files import parse_mapping
from cotenant.common.paths import bundled_dir
from cotenant.common.tables.table import InputFile
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe
from cotenant.config.prompt_files import DatasetFile, read_requests
from cotenant.config.service_files import read_services
from cotenant.config.site import Site
from cotenant.config.templates import Engine, Mode, Suite, Workload
from cotenant.config.traces import length_s, parse_trace
from cotenant.exchange.importers.sources import read_sources
from cotenant.exchange.tools.aiperf_export import read_exports
from cotenant.planning.placement.sweep import read_nodes, read_pods
from cotenant.planning.queueing.job_files import read_jobs
from cotenant.planning.sizing.demand import read_demands
from cotenant.planning.sizing.summary_table import read_summary
from cotenant.planning.stranded.analysis import stranded
from cotenant.power.logs.reading import POWER_NAMES, PowerTable
from tests.support.builders import at, record_line
from tests.support.damage import damaged
from tests.support.fuzzing import assert_storable
from tests.support.power_tables import as_csv, samples_of
from tests.support.probe_runs import parse_log, sample_log
from tests.support.tool_results import guidellm_benchmark, guidellm_report, vllm_result

INCLUDE = bundled_dir() / "include"
BUNDLED = Catalogue([INCLUDE / "templates"])


def shipped(name, lines=None):
    return b"".join((INCLUDE / name).read_bytes().splitlines(keepends=True)[:lines])


def as_json(data):
    return json.dumps(data).encode()


def as_file(read):
    return lambda content: read(InputFile("file", content))


def as_text(read):
    return lambda content: read(content.decode(errors="replace"))


def engine_page(name):
    metrics = BUNDLED.get(Engine, name).metrics
    return as_text(lambda page: (kv_cache_tokens(page, metrics), cache_counters(page, metrics)))


def cpu_state(text):
    state = parse_cpu_state(text)
    limits = [state.cpu_limit_cores, state.memory_limit_mib]
    assert all(each is None or each >= 0 for each in limits)
    return state.cores, [each for each in limits if each != math.inf]


def trace(content):
    requests = parse_trace(content, "file")
    return [each[:3] for each in requests], length_s(requests)


def template(kind):
    def stored(content):
        parsed = kind.parse({"name": "a"} | parse_mapping(content, "file"), "file")
        return json.loads(parsed.model_dump_json(), parse_int=str)

    return stored


DEMANDS, _ = read_demands(InputFile("file", shipped("examples/demand.csv")), {})
ATTEMPT = {"start_time": "2017-10-07 01:12:09", "end_time": "2017-10-07 02:00:00"}
PHILLY_JOB = {
    "status": "Pass",
    "submitted_time": "2017-10-07 01:11:39",
    "attempts": [ATTEMPT | {"detail": [{"gpus": ["gpu0"]}]}],
}
SAMPLE = {"time_ns": at(0), "device": "gpu0", "tenant": None, "values": {"power_w": 80.5}}
INSIDE = {"nvidia_smi": "GPU 0: A (UUID: GPU-1)", "devices": 1, "total_mib": 40.5, "sms": 108}
PARSERS = {
    "cgroup v1": (
        b"thread_cores 0-3,6\ncpu.cfs_quota_us 50000\ncpu.cfs_period_us 100000\n"
        b"memory.limit_in_bytes 1048576\nend\n",
        as_text(cpu_state),
    ),
    "cgroup v2": (
        b"thread_cores 0-1\ncgroup.controllers cpu memory\ncpu.max 50000 100000\n"
        b"memory.max 1048576\nend\n",
        as_text(cpu_state),
    ),
    "vllm": (
        b'vllm:prefix_cache_hits_total{engine="0"} 12.0\nvllm:prefix_cache_queries_total 40.0\n'
        b'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\n',
        engine_page("vllm"),
    ),
    "llamacpp": (
        as_json({"total_slots": 2, "default_generation_settings": {"n_ctx": 256}}),
        engine_page("llamacpp"),
    ),
    "gpu probe": (
        b"[HAMI-core Msg]\ncotenant-probe " + as_json(INSIDE | {"start": {"tried_mib": 1}}),
        as_text(parse_container_view),
    ),
    "samples": (
        as_json(SAMPLE | {"missing": {"energy_j": "no"}, "details": {"xids": [13]}}),
        lambda content: [
            (each.time_ns, each.device, each.values, str(each.details))
            for each in parse_samples(content, "file")
        ],
    ),
    "trace": (shipped("templates/traces/made-up-example.jsonl"), trace),
    "nodes": (shipped("examples/nodes.csv", 5), as_file(read_nodes)),
    "pods": (shipped("examples/pods.csv", 5), as_file(read_pods)),
    "jobs": (shipped("examples/jobs.csv", 5), as_file(read_jobs)),
    "philly": (as_json([PHILLY_JOB] * 2), as_file(read_jobs)),
    "demand": (shipped("examples/demand.csv"), as_file(lambda file: read_demands(file, {}))),
    "services": (
        shipped("examples/services.yaml"),
        lambda content: [each.stated for each in read_services("file.yaml", content)[0]],
    ),
    "prompts": (
        as_json({"turns": [{"text": "Hi", "output_length": 5}, {"role": "gpt", "texts": ["Ho"]}]}),
        lambda content: len(read_requests(DatasetFile("file", content), 16)),
    ),
    "summary": (
        shipped("published/sizing/nvidia-rtx-pro-6000.csv"),
        as_file(lambda file: read_summary(file, DEMANDS, None)),
    ),
    "cluster": (shipped("examples/cluster.json"), as_file(lambda file: stranded([file]))),
    "power": (
        as_csv(samples_of("linear", workloads=2)).encode(),
        lambda content: PowerTable(content, "file").samples(POWER_NAMES, None),
    ),
    "site": (shipped("templates/sites/example-gpu.yaml"), template(Site)),
    "mode": (shipped("templates/modes/cpu_quota.yaml"), template(Mode)),
    "suite": (shipped("templates/suites/standard.yaml"), template(Suite)),
    "workload": (shipped("templates/workloads/qwen3-4b.yaml"), template(Workload)),
}
RECORDS = b"".join(record_line(name, start_s) for start_s, name in enumerate("abc"))
PHASE = {"start_ns": at(0), "end_ns": at(3)}
LATENCY = {"unit": "ms", "p50": 100.0, "p99": 100.0}
EXPORT = {
    "profile_export.jsonl": RECORDS,
    "phase_manifest.json": as_json(
        {"phases": [PHASE | {"phase_name": "profiling", "total_request_count": 3}]}
    ),
    "profile_export_aiperf.json": as_json(
        {
            "aiperf_version": "0.13.0",
            "start_time": "2027-01-15T08:00:00",
            "end_time": "2027-01-15T08:00:03",
            "input_config": {
                "phases": [{"name": "profiling", "duration": 2.5, "type": "concurrency"}],
                "datasets": [{"prompts": {"isl": {"mean": 8}, "osl": {"mean": 3}}}],
                "models": {"items": [{"name": "model"}]},
            },
            "request_count": {"avg": 3},
            "output_token_throughput": {"avg": 3.5},
            "time_to_first_token": LATENCY,
        }
    ),
}
TABLES = {
    "points": b"arm,tenants,concurrency,round,tokens_per_s,ttft_p50_ms,model\n"
    b"mps,2,4,1,1200.5,1.25,m\nmps,2,8,1,1300,,m\nhami,2,4,1,900,2,m\n",
    "faults": b"arm,fault,trials,victim_healthy_trials,canary_healthy_trials,victim_max_gap_ms\n"
    b"mps,oom,3,3,2,150\nmig,trap,3,3,3,20\n",
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_refused_or_storable(fuzz, name):
    sample, parse = PARSERS[name]
    assert parse(sample)
    fuzz(10, lambda random: assert_storable(parse(damaged(sample, random))))


@pytest.mark.parametrize("name", BUNDLED.names(Probe))
def test_a_probes_log_reads_the_same_in_any_two_chunks(fuzz, name):
    probe, sample = BUNDLED.get(Probe, name), sample_log(name)

    def attempt(random):
        log = damaged(sample, random)
        cut = random.randint(0, len(log))
        assert_storable(whole := parse_log(probe, [log]))
        assert parse_log(probe, [log[:cut], log[cut:]]) == whole

    fuzz(5, attempt)


@pytest.mark.parametrize("name", TABLES)
def test_a_damaged_table_is_refused_or_storable(fuzz, tmp_path, name):
    def read(content):
        (tmp_path / "table.csv").write_bytes(content)
        return read_sources([tmp_path / "table.csv"], {}, {})

    assert read(TABLES[name])
    fuzz(20, lambda random: assert_storable(read(damaged(TABLES[name], random))))


@pytest.mark.parametrize(
    "names", [list(EXPORT), list(EXPORT)[::2], ["profile_export_aiperf.json"]], ids=len
)
def test_a_damaged_aiperf_export_is_refused_or_storable(fuzz, tmp_path, names):
    def read(changed):
        for name in names:
            (tmp_path / name).write_bytes(changed.get(name, EXPORT[name]))
        analysed = point_values(read_exports([tmp_path])) if names[1:] else None
        return analysed, read_sources([tmp_path], {"arm": "mps"}, {})

    def attempt(random):
        name = random.choice(names)
        assert_storable(read({name: damaged(EXPORT[name], random)}))

    assert read({})
    fuzz(20, attempt)


DETAILS = {"input_lens": [9, 9], "output_lens": [2, 2], "ttfts": [0.1, 0.1], "errors": ["", ""]}
DETAILS |= {"itls": [[0.1], [0.1]], "start_times": [5.0, 5.2], "completed": 2}
RESULTS = {
    "vllm": vllm_result(request_rate=4.0, metadata={"tp": "2"}),
    "vllm in detail": vllm_result(**DETAILS),
    "guidellm": guidellm_report(guidellm_benchmark({"type_": "poisson", "rate": 4}, incomplete=1)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_damaged_tool_result_is_refused_or_storable(fuzz, tmp_path, name):
    def read(content):
        (tmp_path / "result.json").write_bytes(content)
        return read_sources([tmp_path / "result.json"], {}, {"slo_ttft_ms": 50})

    sample = as_json(RESULTS[name])
    assert read(sample)
    fuzz(20, lambda random: assert_storable(read(damaged(sample, random))))


def test_a_damaged_phase_from_the_load_pod_is_refused_or_storable(fuzz):
    files = {
        "a/t/profile_export.jsonl": RECORDS,
        "a/t/phase.json": as_json(PHASE | {"duration_s": 2.5}),
    }

    def attempt(random):
        name = random.choice(list(files))
        load = parse_phase(files | {name: damaged(files[name], random)}, "t", 3)
        assert_storable([list(load.requests), point_values([load])])

    assert parse_phase(files, "t", 3)
    fuzz(40, attempt)
