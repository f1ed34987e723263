"""What is stored of a study, or of a lone run: the input of every judgement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from cotenant.spec.study_params import DEFAULT_MARGIN_PCT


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
