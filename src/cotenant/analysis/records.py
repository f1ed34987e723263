"""What a load generator observed: the input of every figure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from cotenant.analysis.request_table import RequestTable

NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000


class Request(NamedTuple):
    """One request. Times are Unix nanoseconds; what was not observed is None."""

    request_id: str
    phase: str
    is_warmup: bool
    start_ns: int
    end_ns: int
    error_type: str | None = None
    error_message: str | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None
    chunk_gaps_ms: list[float] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # Its place in its phase, from 0, and when the load generator decided to send it.
    number: int | None = None
    issued_ns: int | None = None

    @property
    def succeeded(self) -> bool:
        return self.error_type is None

    @property
    def itl_ms(self) -> float | None:
        """The request's mean time between tokens."""
        if self.ttft_ms is None or self.latency_ms is None or (self.output_tokens or 0) < 2:
            return None
        return (self.latency_ms - self.ttft_ms) / ((self.output_tokens or 0) - 1)

    @property
    def last_token_ns(self) -> int:
        if self.latency_ms is None:
            return self.end_ns
        return self.start_ns + round(self.latency_ms * NS_PER_MS)


@dataclass(frozen=True)
class GeneratorAccount:
    """What one tenant's load generator measured of itself during a phase."""

    # The requests that it was to keep in flight; None in an open loop.
    concurrency: int | None = None
    workers: int = 1
    # Of the scheduler's periods, those in which the load pod hit its CPU limit.
    throttled_pct: float | None = None
    # The lists are by each request's number, and hold None for a request without a first token.
    # How long the first token may have waited to be read.
    read_lag_ms: list[float | None] = field(default_factory=list)
    # By how much the recorded TTFT may be too long, because later tokens hid the first one's stamp.
    ttft_error_ms: list[float | None] = field(default_factory=list)
    # How long the worker waited for a CPU, to send the request and to read its first token.
    run_queue_wait_ms: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Phase:
    """The load generator's account of one stretch of load, apart from its records."""

    start_ns: int
    end_ns: int
    # None where the phase ran for a number of requests instead.
    duration_s: float | None = None
    sent: int | None = None
    cancelled: bool = False
    # Of one core, by the load generator's busiest process.
    busy_pct: float | None = None
    # An open loop's schedule, by each request's number: when it was due, and its reply's length.
    due_ns: list[int] | None = None
    asked_tokens: list[int] | None = None
    # None for imported records, and for those that version 0.1 measured.
    generator: GeneratorAccount | None = None

    @property
    def is_open(self) -> bool:
        return self.due_ns is not None


@dataclass(frozen=True)
class TenantLoad:
    """One tenant's records for one point."""

    tenant: str
    phase: Phase
    requests: Sequence[Request]
    # The length that every reply should have, where one was asked for.
    asked_output_tokens: int | None = None

    @cached_property
    def measured(self) -> "RequestTable":
        from cotenant.analysis.request_table import RequestTable

        requests = self.requests
        table = requests if isinstance(requests, RequestTable) else RequestTable.of(requests)
        return table.take(~table.is_warmup)

    @cached_property
    def successes(self) -> "RequestTable":
        """The only requests that count toward a latency or a throughput."""
        return self.measured.take(self.measured.succeeded)

    @property
    def offered(self) -> int:
        """How many requests it should have served, with a record or without."""
        return max(len(self.measured), self.phase.sent or 0, len(self.phase.due_ns or []))

    def due_ns(self, request: Request) -> int | None:
        return _scheduled(self.phase.due_ns, request) or request.issued_ns

    def asked_tokens(self, request: Request) -> int | None:
        return _scheduled(self.phase.asked_tokens, request) or self.asked_output_tokens


def _scheduled(values: list[int] | None, request: Request) -> int | None:
    number = request.number
    return values[number] if values and number is not None and 0 <= number < len(values) else None
