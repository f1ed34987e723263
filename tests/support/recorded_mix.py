"""Stores a synthetic study of a chat model, an embedding model and a batch job on one device."""

import json
from uuid import uuid4

import msgspec

from cotenant.benchmark.metrics.pod_output import parse_loads
from cotenant.benchmark.metrics.records import Phase
from cotenant.config.catalogue import Catalogue
from cotenant.config.levels import level_of
from tests.support.builders import at
from tests.support.recorded_study import record_study

SEARCH = "=search <b>{{ 7 * 7 }}</b>"
SERVICES = [
    {"name": "chat", "model": "smollm2-135m", "output_tokens": 4, "slo_ttft_ms": 300},
    {"name": SEARCH, "model": "smollm2-135m", "kind": "embedding", "slo_latency_ms": 200},
    {"name": "train", "model": "tiny-training"},
]
# By mode and kind: the latency in ms at the stated load, or the steps per second.
SPEEDS = {
    "cpu_exclusive": {"chat": 50, "embedding": 40, "batch": 10},
    "cpu_quota": {"chat": 100, "embedding": 80, "batch": 4},
    "cpu_shared": {"chat": 80, "embedding": 410, "batch": 8},
}
_REQUESTS = 20


def record_mix(engine, **params):
    """Store the study with its raw files, and return its id. Its SLOs are for 90% of requests."""
    conf = {"site": "example", "services": SERVICES, "modes": ["cpu_shared", "cpu_quota"]}
    conf |= {"rounds": 2, "trials": 1, "duration_s": 10, "slo_percentile": 90} | params
    return record_study(engine, Catalogue(), conf, record_phase=record_phase)


def record_phase(attempt, files, plan, phase, _requests=None):
    """Return the loads of one level, and add their raw files to `files` if that is given."""
    made, factor = {}, level_of(phase).load if plan.params.services else 1
    for tenant in plan.tenants:
        attempt.store.tenants.note(tenant.name, device=plan.devices[0].name)
        kind, folder = plan.service_at(tenant.index).kind, f"load-1/phases/{phase}/{tenant.name}"
        speed = SPEEDS[plan.mode.name][kind]
        if kind == "batch":
            progress = [(at(second), speed * (second + 1.0)) for second in range(-1, 12)]
            lines, account = [], Phase(at(0), at(10), 10, progress=progress)
        else:
            # Each round has its own seed, which moves its latencies by up to a percent.
            ms = speed * factor * (1 + plan.params.seed % 97 / 9700)
            lines = [_line(9.5 * n / _REQUESTS, phase, kind, ms) for n in range(_REQUESTS)]
            account = Phase(at(0), at(10), 10, _REQUESTS)
        made[f"{folder}/profile_export.jsonl"] = b"".join(lines)
        made[f"{folder}/phase.json"] = json.dumps(msgspec.to_builtins(account)).encode()
    for name, content in made.items() if files else ():
        files.add("records", name, content)
    return parse_loads(made, plan)


def _line(start_s, phase, kind, ms):
    values = {"request_latency": ms}
    if kind == "chat":
        values = {"time_to_first_token": ms, "request_latency": ms + 30}
        values |= {"inter_chunk_latency": [10.0] * 3, "output_sequence_length": 4}
    metadata = {
        "x_request_id": str(uuid4()),
        "request_start_ns": at(start_s),
        "request_end_ns": at(start_s + values["request_latency"] / 1000),
        "benchmark_phase": "profiling",
        "phase_name": phase,
    }
    metrics = {
        name: {"value": value, "unit": "tokens" if name.endswith("length") else "ms"}
        for name, value in values.items()
    }
    return json.dumps({"metadata": metadata, "metrics": metrics}).encode() + b"\n"
