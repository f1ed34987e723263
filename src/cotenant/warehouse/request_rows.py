"""The rows of requests."""

from collections.abc import Iterator, Sequence
from uuid import UUID

from sqlalchemy import Connection

from cotenant.analysis.records import TenantLoad
from cotenant.warehouse import tables
from cotenant.warehouse.bulk import copy_rows


def copy_requests(
    connection: Connection,
    run_id: UUID,
    attempt: int,
    point_id: UUID | None,
    loads: Sequence[TenantLoad],
) -> None:
    copy_rows(connection, tables.requests, request_rows(run_id, attempt, point_id, loads))


def request_rows(
    run_id: UUID, attempt: int, point_id: UUID | None, loads: Sequence[TenantLoad]
) -> Iterator[tuple[object, ...]]:
    """In the order of the table's columns."""
    return (
        (
            run_id,
            request.request_id,
            attempt,
            point_id,
            load.tenant,
            request.is_warmup,
            request.start_ns,
            request.end_ns,
            request.error_type,
            request.error_message,
            request.ttft_ms,
            request.itl_ms,
            request.latency_ms,
            request.chunk_gaps_ms,
            request.input_tokens,
            request.output_tokens,
            request.cached_tokens,
        )
        for load in loads
        for request in load.requests
    )
