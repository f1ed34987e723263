"""The input of every judgement: what is stored of a study or a lone run, as plain objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from cotenant.config.params import DEFAULT_MARGIN_PCT


class Figure(NamedTuple):
    """How a metric is labelled, and whether a higher value is better."""

    label: str
    more_is_better: bool


# The metrics by which arms are compared, named as the columns of `results.points`.
FIGURES = {
    "tokens_per_s": Figure("tokens/s", True),
    "tokens_per_s_span": Figure("tokens/s over the span", True),
    "tokens_per_s_summed": Figure("tokens/s summed", True),
    "goodput_tokens_per_s": Figure("goodput, tokens/s", True),
    "ttft_p50_ms": Figure("TTFT p50, ms", False),
    "ttft_p99_ms": Figure("TTFT p99, ms", False),
    "itl_p50_ms": Figure("ITL p50, ms", False),
    "itl_p99_ms": Figure("ITL p99, ms", False),
    "joules_per_token": Figure("joules per token", False),
}
# The kinds of throughput, the most reliable first. One kind is never compared with another.
THROUGHPUTS = ("tokens_per_s", "tokens_per_s_span", "tokens_per_s_summed")
# For each percentile metric: its field of `Latencies`, and its percentile.
PERCENTILES = {
    f"{name}_p{rank}_ms": (f"{name}_ms", rank) for name in ("ttft", "itl") for rank in (50, 99)
}
TAILS: tuple[str, ...] = ("ttft_p99_ms", "itl_p99_ms")


class Latencies(NamedTuple):
    """The TTFT, ITL and whole latency of each of one tenant's measured requests, in ms.

    A failed request has infinite latencies, and an unknown latency is NaN.
    """

    ttft_ms: NDArray[np.float64]
    itl_ms: NDArray[np.float64]
    latency_ms: NDArray[np.float64]


@dataclass(frozen=True)
class PointFacts:
    """One load level of a run, measured once on one device.

    `load` is the device's concurrency in a closed loop, and otherwise its requests per second.
    """

    point_id: UUID
    load: float
    # Its row of `results.points`. A missing column is an unknown value.
    row: Mapping[str, Any]
    # The requests of each tenant. It is empty for an imported summary, which has no records.
    latencies: Mapping[str, Latencies] = field(default_factory=dict)

    def get(self, column: str) -> Any:
        return self.row.get(column)


class FaultCell(NamedTuple):
    """The worst verdict of a run's trials of one fault, from `results.faults`."""

    fault: str
    verdict: str


@dataclass(frozen=True)
class RunFacts:
    """The stored results of one run, which is one deployment of an arm in one round."""

    run_id: UUID
    arm: str
    mode: str
    round: int
    origin: str
    device_kind: str
    tenants: int | None
    settings: Mapping[str, Any]
    # The hardware, software and location that were observed.
    setup: Mapping[str, Any]
    points: Sequence[PointFacts]
    faults: Sequence[FaultCell] = ()
    deviations: Sequence[str] | None = None
    status: str = "succeeded"
    failure: str | None = None
    # Requests of its trace that were too long to be sent.
    trace_left_out: int = 0

    @property
    def models(self) -> list[str]:
        """The names of all the models that the run's tenants serve."""
        named = self.settings.get("models") or [self.settings.get("model")]
        return [str(name) for name in dict.fromkeys(named) if name]


@dataclass(frozen=True)
class StudyFacts:
    """The stored results of a study. A lone run is held as a study of one run."""

    settings: Mapping[str, Any]
    runs: Sequence[RunFacts]
    status: str = "succeeded"
    failure: str | None = None
    # It is "run" for a run that is judged alone.
    kind: str = "study"
    # The arms that could not run on the site, each with the reason.
    skipped_arms: Mapping[str, str] = field(default_factory=dict)
    # If one run of a study is judged alone: its rows of `results.audit` that came from comparing
    # it with the study's other runs.
    flags_from_peers: Sequence[Mapping[str, Any]] = ()

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.models))

    @property
    def margin_pct(self) -> float:
        """The difference, in percent, below which two arms count as equivalent."""
        return float(self.settings.get("margin_pct") or DEFAULT_MARGIN_PCT)

    @property
    def arm_names(self) -> list[str]:
        """The arms in the order that the study lists them, followed by any others that ran."""
        listed = self.settings.get("arms") or self.settings.get("modes") or []
        return list(dict.fromkeys([*listed, *(run.arm for run in self.runs)]))

    @property
    def absent_arms(self) -> list[str]:
        """The arms that were planned and have no run.

        It is empty in a search for the most tenants, which plans counts that it may never need.
        """
        ran = {run.arm for run in self.runs}
        listed = [] if self.settings.get("max_tenants") else self.arm_names
        return [name for name in listed if name not in ran]
