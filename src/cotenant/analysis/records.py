"""What a load generator observed: the input of every figure."""

from dataclasses import dataclass
from typing import NamedTuple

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
class Phase:
    """The load generator's account of one stretch of load, apart from its records."""

    start_ns: int
    end_ns: int
    # None where the phase ran for a number of requests instead.
    duration_s: float | None = None
    sent: int | None = None
    cancelled: bool = False


@dataclass(frozen=True)
class TenantLoad:
    """One tenant's records for one point."""

    tenant: str
    phase: Phase
    requests: list[Request]
    # The length that every reply should have, where one was asked for.
    asked_output_tokens: int | None = None

    @property
    def measured(self) -> list[Request]:
        return [request for request in self.requests if not request.is_warmup]

    @property
    def successes(self) -> list[Request]:
        """The only requests that count toward a latency or a throughput."""
        return [request for request in self.measured if request.succeeded]
