"""What is stored of a study, or of a lone run: the input of every judgement.

The figures by which arms are compared, named as the columns of `results.points`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from cotenant.config.params import DEFAULT_MARGIN_PCT


class Latencies(NamedTuple):
    """Of one tenant's measured requests. A failed one is infinite, and an unknown value NaN."""

    ttft_ms: NDArray[np.float64]
    itl_ms: NDArray[np.float64]


@dataclass(frozen=True)
class Point:
    point_id: UUID
    load: float
    # Its row of `results.points`. What is absent is not known.
    row: Mapping[str, Any]
    # By tenant. Empty for a summary, which has no records.
    latencies: Mapping[str, Latencies] = field(default_factory=dict)

    def get(self, column: str) -> Any:
        return self.row.get(column)


class FaultCell(NamedTuple):
    """A row of `results.faults`."""

    fault: str
    verdict: str


@dataclass(frozen=True)
class Run:
    run_id: UUID
    arm: str
    mode: str
    round: int
    origin: str
    device_kind: str
    tenants: int | None
    settings: Mapping[str, Any]
    # Hardware, software and place, as observed.
    setup: Mapping[str, Any]
    points: Sequence[Point]
    faults: Sequence[FaultCell] = ()
    deviations: Sequence[str] | None = None
    status: str = "succeeded"
    failure: str | None = None
    # Requests of its trace that were too long to be sent.
    trace_left_out: int = 0

    @property
    def models(self) -> list[str]:
        """Every model that its tenants serve."""
        named = self.settings.get("models") or [self.settings.get("model")]
        return [str(name) for name in dict.fromkeys(named) if name]


@dataclass(frozen=True)
class Study:
    settings: Mapping[str, Any]
    runs: Sequence[Run]
    status: str = "succeeded"
    failure: str | None = None
    # "run" for a run that is judged alone.
    kind: str = "study"
    # The arms that could not run on the site, each with the reason.
    skipped_arms: Mapping[str, str] = field(default_factory=dict)
    # For one run of a study: the rows of `results.audit` that only its peers can reveal.
    flags_from_peers: Sequence[Mapping[str, Any]] = ()

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.models))

    @property
    def margin_pct(self) -> float:
        return float(self.settings.get("margin_pct") or DEFAULT_MARGIN_PCT)

    @property
    def arm_names(self) -> list[str]:
        """In the order in which they were listed, and then in that of their runs."""
        listed = self.settings.get("arms") or self.settings.get("modes") or []
        return list(dict.fromkeys([*listed, *(run.arm for run in self.runs)]))

    @property
    def absent_arms(self) -> list[str]:
        """Those that were to run and have not. A search lists counts that it need not run."""
        ran = {run.arm for run in self.runs}
        listed = [] if self.settings.get("max_tenants") else self.arm_names
        return [name for name in listed if name not in ran]


class Figure(NamedTuple):
    label: str
    more_is_better: bool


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
# The soundest first. One kind is never compared with another.
THROUGHPUTS = ("tokens_per_s", "tokens_per_s_span", "tokens_per_s_summed")
# For each, the records that it comes from, and its rank among them.
PERCENTILES = {
    f"{name}_p{rank}_ms": (f"{name}_ms", rank) for name in ("ttft", "itl") for rank in (50, 99)
}
TAILS: tuple[str, ...] = ("ttft_p99_ms", "itl_p99_ms")
