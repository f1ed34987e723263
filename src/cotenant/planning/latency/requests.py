"""The requests that one server gets, their timings, and the interface of a latency model."""

from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.study.verdict.facts import Latencies


class Requests(NamedTuple):
    """The requests that one server gets, in the order of their arrival."""

    arrival_s: NDArray[np.float64]
    # For a kind that generates no tokens, the input is the request's size and the output is 0.
    input_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    # In a closed loop, this many requests arrive at their own times, and each later one arrives
    # when an earlier one ends. None means that every request arrives at its own time.
    concurrency: int | None = None


class Timings(NamedTuple):
    """The times at which each request arrived, got its first token and ended, in seconds.

    A request that generates no tokens has its end as its first token.
    """

    arrival_s: NDArray[np.float64]
    first_token_s: NDArray[np.float64]
    end_s: NDArray[np.float64]

    def latencies(self, output_tokens: NDArray[np.int64]) -> Latencies:
        """Return each request's latencies in ms. A reply of under two tokens has no ITL."""
        gaps = np.where(output_tokens > 1, output_tokens - 1, np.nan)
        return Latencies(
            ttft_ms=1000 * (self.first_token_s - self.arrival_s),
            itl_ms=1000 * (self.end_s - self.first_token_s) / gaps,
            latency_ms=1000 * (self.end_s - self.arrival_s),
        )

    def in_flight(self) -> NDArray[np.int64]:
        """Return how many requests were in flight as each one arrived, counting itself."""
        arrived = np.searchsorted(np.sort(self.arrival_s), self.arrival_s, side="right")
        ended = np.searchsorted(np.sort(self.end_s), self.arrival_s, side="right")
        counts: NDArray[np.int64] = np.maximum(arrived - ended, 1)
        return counts


class Recording(NamedTuple):
    """The requests that one server answered at one load, with their measured timings."""

    requests: Requests
    timings: Timings
    # Warm-up and cool-down requests kept the server busy, but their own timings do not count.
    is_measured: NDArray[np.bool_]


class ServerLimits(NamedTuple):
    """The settings that limit what a server works on at once. None means no known limit."""

    max_sequences: int
    # The most tokens in one step.
    batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    # With prefix caching, a preempted request computes again only what was evicted meanwhile.
    prefix_caching: bool = False


class LatencyModel(Protocol):
    """A model of how long one server takes over its requests."""

    def replay(self, requests: Requests, limits: ServerLimits) -> Timings:
        """Return the timings that these requests would have on a server that starts idle."""

    def slowed(self, factor: float) -> Self:
        """Return the model of a server whose work all takes `factor` times as long."""
