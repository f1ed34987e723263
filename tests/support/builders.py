"""Builders of small plans, requests and loads for tests."""

import json
from uuid import UUID, uuid4

from cotenant.benchmark.metrics.records import Phase, Request, TenantLoad
from cotenant.benchmark.plan.build import plan_run
from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Mode
from cotenant.kube.pods import AttemptId

T0 = 1_800_000_000 * 10**9
ATTEMPT = AttemptId(UUID(int=7), 1)


def plan(mode="cpu_quota", **params):
    return plan_run(Catalogue(), mode, {"site": "example", **params})


def at(seconds):
    """Return the time that lies `seconds` after `T0`, in nanoseconds since the epoch."""
    return T0 + round(seconds * 1e9)


def request(start_s, ttft_ms=100.0, gap_ms=100.0, tokens=4, **changes):
    """Return a successful request that starts `start_s` after `T0`."""
    latency_ms = ttft_ms + gap_ms * (tokens - 1)
    return Request(
        request_id=str(uuid4()),
        phase="profiling",
        is_warmup=False,
        start_ns=at(start_s),
        end_ns=at(start_s + latency_ms / 1000),
        ttft_ms=ttft_ms,
        latency_ms=latency_ms,
        chunk_gaps_ms=[gap_ms] * (tokens - 1),
        input_tokens=10,
        output_tokens=tokens,
    )._replace(**changes)


def failed(start_s):
    """Return a request that was refused `start_s` after `T0`."""
    return Request(str(uuid4()), "profiling", False, at(start_s), at(start_s), "Refused", "no")


def load(requests, tenant="tenant-1", start_s=0, duration_s=10, **phase):
    """Return a tenant's load that consists of these requests."""
    end_ns = max([at(start_s + (duration_s or 0)), *(each.end_ns for each in requests)])
    return TenantLoad(tenant, Phase(at(start_s), end_ns, duration_s, **phase), requests, 16)


def steady(tenant="tenant-1", start_s=0, tokens=16, **options):
    """Return a tenant's load of one request a second for ten seconds."""
    requests = [request(start_s + second, gap_ms=10, tokens=tokens) for second in range(10)]
    return load(requests, tenant, start_s, **options)


def scheduled(due_s, tenant="tenant-1", ttft_ms=100.0, lag_ms=1, **phase):
    """Return a ten-second open-loop load whose requests are due at the times `due_s`."""
    requests = [
        request(each + lag_ms / 1000, ttft_ms, gap_ms=10, tokens=16, number=number)
        for number, each in enumerate(due_s)
    ]
    return load(requests, tenant, due_ns=[at(each) for each in due_s], **phase)


def record_line(request_id="a", start_s=0, phase="profiling", tokens=3, **parts):
    """Return one line of AIPerf's per-request export, with only the fields that cotenant reads."""
    metadata = {
        "x_request_id": request_id,
        "request_start_ns": at(start_s),
        "request_end_ns": at(start_s + 0.4),
        "benchmark_phase": "warmup" if phase == "warmup" else "profiling",
        "phase_name": phase,
    }
    metrics = {
        "time_to_first_token": {"value": 100.0, "unit": "ms"},
        "request_latency": {"value": 300.0, "unit": "ms"},
        "inter_chunk_latency": {"value": [100.0, 100.0], "unit": "ms"},
        "output_sequence_length": {"value": tokens, "unit": "tokens"},
    }
    return json.dumps({"metadata": metadata, "metrics": metrics} | parts).encode() + b"\n"


def gpu_plan(mode="hami", **params):
    return plan(mode, **{"site": "example-gpu", **params})


def gpu_variants():
    """Return (mode, options) for each GPU mode's defaults, and for each single changed option."""
    modes = [mode for mode in Catalogue().readable(Mode) if mode.device_kind == "gpu"]
    return [
        (mode.name, changed)
        for mode in modes
        for changed in (
            {},
            *(
                {name: value}
                for name, option in mode.options.items()
                for value in option.choices or (True, False)
                if value != option.default
            ),
        )
    ]
