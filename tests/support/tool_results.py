"""Builds synthetic result files of AIPerf, vLLM's benchmark and GuideLLM in their real formats."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from cotenant.exchange.importers.sources import read_sources
from tests.support.builders import at

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"


def case(name):
    """Return a folder of reference results, or skip the test if it is missing."""
    if not (CASES / name).is_dir():
        pytest.skip(f"{name} is not in ../shared/cases")
    return CASES / name


def source(*paths, judged=None, **described):
    """Read result files that make up exactly one source, and return that source."""
    [found] = read_sources(paths, described, judged or {})
    return found


def points(*paths, **options):
    return [entry.point for entry in source(*paths, **options).entries]


def in_waves(concurrency, waves, every_s=0.5):
    """Return the starts of a closed loop whose requests take `every_s`."""
    return [wave * every_s for wave in range(waves) for _ in range(concurrency)]


def aiperf_export(
    folder,
    starts_s,
    phase=None,
    *,
    begun_s=0,
    tokens=5,
    streamed=True,
    records=True,
    names=("profile_export.jsonl", "profile_export_aiperf.json"),
    **config,
):
    """Write an export whose requests take 0.5 s each. `config` replaces parts of its settings."""
    folder.mkdir(parents=True, exist_ok=True)
    metrics = {
        "request_latency": {"value": 500.0, "unit": "ms"},
        "input_sequence_length": {"value": 32},
        "output_sequence_length": {"value": tokens},
    }
    if streamed and tokens:
        metrics["time_to_first_token"] = {"value": 100.0, "unit": "ms"}
        metrics["inter_chunk_latency"] = {"value": [100.0] * 4, "unit": "ms"}
    lines = [
        {
            "metadata": {
                "x_request_id": f"{folder}/{names[0]}/{number}",
                "request_start_ns": at(begun_s + start_s),
                "request_end_ns": at(begun_s + start_s + 0.5),
                "benchmark_phase": "profiling",
            },
            "metrics": metrics,
        }
        for number, start_s in enumerate(starts_s)
    ]
    if records:
        (folder / names[0]).write_text("".join(json.dumps(line) + "\n" for line in lines))
    count, duration_s = len(starts_s), max(starts_s) + 0.5
    start = datetime.fromtimestamp(at(begun_s) / 1e9, UTC).replace(tzinfo=None)
    usual = {
        "models": {"items": [{"name": "demo"}]},
        "endpoint": {"type": "chat"},
        "datasets": [{"name": "main", "prompts": {"isl": {"mean": 32}, "osl": {"mean": 5}}}],
        "phases": [{"name": "profiling"} | phase] if phase else [],
    }
    summary = {
        "request_count": {"unit": "requests", "avg": count},
        "request_throughput": {"avg": count / duration_s},
        "request_latency": {"unit": "ms", "avg": 500, "p50": 500, "p99": 500},
        "total_isl": {"avg": 32 * count},
        "input_config": config if "loadgen" in config else usual | config,
        "start_time": start.isoformat(),
        "end_time": (start + timedelta(seconds=duration_s)).isoformat(),
    }
    if tokens:
        summary["total_osl"] = {"avg": tokens * count}
        summary["output_token_throughput"] = {"avg": tokens * count / duration_s}
    if streamed and tokens:
        latency = {"unit": "ms", "p50": 100, "p99": 100}
        summary |= {"time_to_first_token": latency, "inter_token_latency": latency}
    (folder / names[1]).write_text(json.dumps(summary, indent=2))
    return folder


def closed_loop(concurrency):
    return {"type": "concurrency", "concurrency": concurrency}


def vllm_result(concurrency=8, minute=0, metadata=None, prompt=512, **changes):
    """Return a result of 160 requests, each of which takes 2 s and yields 100 tokens."""
    duration = changes.pop("duration", None) or 160 * 2 / concurrency
    result = {
        "date": f"20270115-08{minute:02}00",
        "endpoint_type": "openai-chat",
        "backend": "openai-chat",
        "label": None,
        "model_id": "demo/model",
        "tokenizer_id": "demo/model",
        "num_prompts": 160,
        **(metadata or {}),
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": concurrency,
        "duration": duration,
        "completed": 160,
        "failed": 0,
        "total_input_tokens": 160 * prompt,
        "total_output_tokens": 16_000,
        "request_throughput": 160 / duration,
        "output_throughput": 16_000 / duration,
        "total_token_throughput": (16_000 + 160 * prompt) / duration,
        "mean_ttft_ms": 20.0,
        "median_ttft_ms": 19.0,
        "p99_ttft_ms": 45.0,
        "mean_tpot_ms": 20.0,
        "median_tpot_ms": 20.5,
        "p99_tpot_ms": 22.0,
        "mean_itl_ms": 40.0,
        "median_itl_ms": 39.0,
        "p99_itl_ms": 90.0,
    }
    return {key: value for key, value in (result | changes).items() if value != "absent"}


def _by_status(mean, p99=None, total=None):
    def distribution(value):
        tail = p99 or value
        return {"mean": value, "median": value, "max": tail, "percentiles": {"p99": tail}}

    return {
        "successful": distribution(mean),
        "errored": distribution(0),
        "total": distribution(total or mean),
    }


def guidellm_benchmark(strategy, served=4.0, minute=0, errored=0, incomplete=0, **metrics):
    """Return a benchmark of 50 s, whose requests take 2 s and yield 100 tokens."""
    totals = {"successful": round(50 * served), "errored": errored, "incomplete": incomplete}
    start_s = at(60 * minute) / 1e9
    ended_by = "max_duration" if incomplete else "max_requests"
    return {
        "type_": "generative_benchmark",
        "config": {"strategy": strategy, "backend": {"model": "demo"}},
        "scheduler_state": {"end_processing_constraints": {ended_by: {}}},
        "metrics": {
            "request_totals": totals | {"total": sum(totals.values())},
            "request_concurrency": _by_status(2 * served),
            "request_latency": _by_status(2.0, 2.5, total=1.5),
            "time_to_first_token_ms": _by_status(20, 45, total=15),
            "time_per_output_token_ms": _by_status(30),
            "inter_token_latency_ms": _by_status(20.5, 22),
            "prompt_token_count": _by_status(520),
            "output_token_count": _by_status(100, total=90),
            "output_tokens_per_second": _by_status(100 * served, total=100 * served + incomplete),
            "tokens_per_second": _by_status(620 * served),
        }
        | {name: _by_status(value) for name, value in metrics.items()},
        "start_time": start_s,
        "end_time": start_s + 50,
    }


def guidellm_report(*benchmarks, data=None, version=2):
    data = data or {"kind": "synthetic_text", "prompt_tokens": 512, "output_tokens": 100}
    return {
        "metadata": {"version": version, "guidellm_version": "0.8.1"},
        "config": {"spec": {"data": [data]}},
        "benchmarks": benchmarks,
    }


def saved(path, *documents):
    """Write JSON documents to `path`, one per line, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, documents)))
    return path
