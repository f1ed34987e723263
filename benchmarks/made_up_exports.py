"""Writes AIPerf export folders of any length, with made-up records of the real shape and size."""

import json
import random
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from uuid import UUID

from cotenant.benchmark.metrics.pod_output import RECORDS_FILE
from cotenant.exchange.tools.aiperf_summary import SUMMARY_FILE

TOKENS = 16
START_NS = 1_800_000_000 * 10**9
GAP_NS = 10**7
_KINDS_OF_REPLY = 1000
# AIPerf 0.13 writes these too. cotenant uses none of them, but must read past them.
_UNUSED = {
    "ms": """http_req_sending http_req_blocked http_req_connecting http_req_receiving
        http_req_waiting http_req_dns_lookup time_to_second_token http_req_duration http_req_total
        time_to_first_output_token inter_token_latency decode_duration
        http_req_connection_overhead""",
    "tokens": "usage_prompt_tokens usage_total_tokens usage_completion_tokens output_token_count",
    "count": "http_req_chunks_sent http_req_chunks_received",
    "KB": "http_req_data_received http_req_data_sent",
    "ratio": "http_req_connection_reused",
    "%": "osl_mismatch_diff_pct",
    "tokens/sec/user": """e2e_output_token_throughput prefill_throughput_per_user
        output_token_throughput_per_user""",
}
_LINE = (
    '{"metadata":{"session_num":%d,"x_request_id":"%s","x_correlation_id":"%s",'
    '"conversation_id":"session_000000","turn_index":0,"credit_issued_ns":%d,'
    '"request_start_ns":%d,"request_ack_ns":%d,"request_end_ns":%d,"worker_id":"worker_00000000",'
    '"record_processor_id":"record_processor_00000000","benchmark_phase":"profiling",'
    '"phase_index":0,"phase_name":"profiling","phase_kind":"profiling","was_cancelled":false,'
    '"context_overflow_skip":false,"agent_depth":0,"root_correlation_id":"%s"},"metrics":%s}\n'
)


def write_export(folder: Path, records: int, seed: int) -> None:
    folder.mkdir(parents=True)
    with (folder / RECORDS_FILE).open("w") as file:
        file.writelines(islice(record_lines(seed), records))
    phase = {"name": "profiling", "type": "concurrency", "concurrency": 64}
    summary = {"input_config": {"phases": [phase]}, "completed_request_count": {"avg": records}}
    (folder / SUMMARY_FILE).write_text(json.dumps(summary))


def record_lines(seed: int) -> Iterator[str]:
    """Yield records without end, one for each `GAP_NS` from `START_NS` on."""
    draws = random.Random(seed)
    replies = [_reply(draws) for _ in range(_KINDS_OF_REPLY)]
    for number in count():
        name = str(UUID(int=draws.getrandbits(128)))
        latency_ns, metrics = draws.choice(replies)
        # The starts are slightly out of order, since AIPerf writes a record when its request ends.
        start = START_NS + number * GAP_NS + draws.randrange(20 * GAP_NS)
        times = start - 10**6, start, start + 10**6, start + latency_ns
        yield _LINE % (number, name, name, *times, name, metrics)


def _reply(draws: random.Random) -> tuple[int, str]:
    def milliseconds(mean: float) -> float:
        return round(mean * draws.lognormvariate(0, 0.3), 6)

    ttft_ms, gaps_ms = milliseconds(200), [milliseconds(30) for _ in range(TOKENS - 1)]
    latency_ms = ttft_ms + sum(gaps_ms)
    metrics = {
        "request_latency": (latency_ms, "ms"),
        "time_to_first_token": (ttft_ms, "ms"),
        "inter_chunk_latency": (gaps_ms, "ms"),
        "input_sequence_length": (62, "tokens"),
        "output_sequence_length": (TOKENS, "tokens"),
        "usage_prompt_cache_read_tokens": (0, "tokens"),
    }
    for unit, names in _UNUSED.items():
        metrics |= {name: (milliseconds(200), unit) for name in names.split()}
    described = {name: {"value": value, "unit": unit} for name, (value, unit) in metrics.items()}
    return round(latency_ms * 1e6), json.dumps(described, separators=(",", ":"))
