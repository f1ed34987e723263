"""Parses AIPerf's `profile_export.jsonl`, one request a line."""

import codecs
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from cotenant.analysis.records import Request
from cotenant.errors import InputError

RECORDS_FILE = "profile_export.jsonl"

Timestamp = Annotated[int, msgspec.Meta(gt=0, le=2**63 - 1)]
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _Duration(msgspec.Struct):
    value: _Milliseconds
    unit: Literal["ms"]


class _Durations(msgspec.Struct):
    value: list[_Milliseconds]
    unit: Literal["ms"]


class _Tokens(msgspec.Struct):
    value: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


class _Metrics(msgspec.Struct):
    time_to_first_token: _Duration | None = None
    request_latency: _Duration | None = None
    inter_chunk_latency: _Durations | None = None
    input_sequence_length: _Tokens | None = None
    output_sequence_length: _Tokens | None = None
    usage_prompt_cache_read_tokens: _Tokens | None = None


class _Metadata(msgspec.Struct):
    x_request_id: str
    request_start_ns: Timestamp
    request_end_ns: Timestamp
    benchmark_phase: Literal["warmup", "profiling"]
    phase_name: str | None = None
    was_cancelled: bool = False
    session_num: int | None = None
    credit_issued_ns: int | None = None


class _Error(msgspec.Struct):
    type: str | None = None
    message: str | None = None
    code: int | None = None


class _Record(msgspec.Struct):
    metadata: _Metadata
    metrics: _Metrics
    error: _Error | None = None


_decoder = msgspec.json.Decoder(_Record)


def parse_records(lines: Iterable[bytes], source: str) -> list[Request]:
    """Every request once, in order of start. A line delivered twice counts once."""
    by_id: dict[str, Request] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            request = _request(_decoder.decode(line.removeprefix(codecs.BOM_UTF8)))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{source}, line {number}: not a whole AIPerf record: {error}"
            ) from None
        if by_id.setdefault(request.request_id, request) != request:
            raise InputError(
                f"{source}, line {number}: request {request.request_id} has an earlier, "
                "different record"
            )
    return sorted(by_id.values(), key=lambda request: (request.start_ns, request.request_id))


def _request(record: _Record) -> Request:
    metadata, metrics = record.metadata, record.metrics
    if metadata.request_end_ns < metadata.request_start_ns:
        raise ValueError("the request ends before it starts")
    ttft, latency = metrics.time_to_first_token, metrics.request_latency
    if ttft and latency and ttft.value > latency.value + 1e-6:
        raise ValueError("its first token comes after its last")
    error = record.error or (_Error(type="Cancelled") if metadata.was_cancelled else None)
    return Request(
        request_id=metadata.x_request_id,
        phase=metadata.phase_name or metadata.benchmark_phase,
        is_warmup=metadata.benchmark_phase == "warmup",
        start_ns=metadata.request_start_ns,
        end_ns=metadata.request_end_ns,
        error_type=_error_type(error) if error else None,
        # A server's reply may hold NUL characters, which Postgres cannot store.
        error_message=error.message.replace("\0", "") if error and error.message else None,
        ttft_ms=ttft.value if ttft else None,
        latency_ms=latency.value if latency else None,
        chunk_gaps_ms=metrics.inter_chunk_latency.value if metrics.inter_chunk_latency else None,
        input_tokens=_count(metrics.input_sequence_length),
        output_tokens=_count(metrics.output_sequence_length),
        cached_tokens=_count(metrics.usage_prompt_cache_read_tokens),
        number=metadata.session_num,
        issued_ns=metadata.credit_issued_ns,
    )


def _error_type(error: _Error) -> str:
    return error.type or (f"HTTP {error.code}" if error.code else "Unknown")


def _count(tokens: _Tokens | None) -> int | None:
    return tokens.value if tokens else None
