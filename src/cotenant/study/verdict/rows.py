"""The types of the rows that a `Judgement` gives.

The keys are the columns of the `results` view of the same name, which documents each of them.
They are also the keys of a report's JSON, and their order is that of its CSV.
"""

from typing import Literal, TypedDict
from uuid import UUID

# From the best to the worst, which is the order in which arms are listed.
Standing = Literal[
    "recommended",
    "leads",
    "only_candidate",
    "too_close_to_call",
    "at_least",
    "trails",
    "behind",
    "untested",
    "misses_slo",
    "ruled_out",
    "not_ranked",
    "baseline",
]
Answer = Literal["use", "leads", "only_candidate", "too_close_to_call", "none_meets", "cannot_tell"]
ComparisonVerdict = Literal[
    "better", "worse", "equivalent", "too_close_to_call", "no_interval", "not_ranked"
]
IsolationLevel = Literal["exposed", "untested", "survives_crashes", "isolated"]


class ArmLabels(TypedDict):
    """The columns that identify an arm. Every row about an arm begins with them."""

    scenario: str
    arm: str
    mode: str
    origin: str
    device_kind: str
    tenants: int | None


class AuditRow(TypedDict):
    """One audit flag of one point. `bars` lists the metrics that the flag excludes."""

    point_id: UUID
    flag: str
    reason: str
    bars: list[str]
    service: str | None


class SloVerdictRow(TypedDict):
    """Whether one point met the SLO that it ran with. `met` is None if that cannot be told."""

    point_id: UUID
    met: bool | None
    service: str | None


class EstimateRow(ArmLabels):
    """One metric of an arm at one load, over all rounds, with its 95% interval."""

    load: float
    figure: str
    value: float
    low: float | None
    high: float | None
    rounds: int
    barred_by: list[str]
    service: str | None


class ComparisonRow(ArmLabels):
    """The ratio of one metric of an arm to its baseline's at one load, and the test's verdict."""

    baseline: str
    basis: str
    figure: str
    load: float
    baseline_load: float
    setup_differences: list[str]
    flags: list[str]
    value: float
    baseline_value: float
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    rounds: int
    verdict: ComparisonVerdict
    note: str | None
    p_adjusted: float | None
    margin_pct: float
    service: str | None


class ServiceResultRow(ArmLabels):
    """One latency of a service at one load, against its limit and against the service alone."""

    service: str
    kind: str
    model: str
    copies: int
    load: float
    metric: str
    percentile: float | None
    latency_ms: float | None
    limit_ms: float | None
    met: bool | None
    reason: str | None
    requests: int | None
    rounds: int
    barred_by: list[str]
    baseline: str | None
    alone_latency_ms: float | None
    alone_met: bool | None
    slowdown: float | None
    slowdown_low: float | None
    slowdown_high: float | None
    throughput_figure: str
    throughput: float | None
    alone_throughput: float | None
    throughput_ratio: float | None
    note: str | None


class RankingRow(ArmLabels):
    """An arm's rank and its metrics at the load where it is ranked, without the caveats."""

    standing: Standing
    reason: str
    load: float | None
    figure: str | None
    throughput: float | None
    throughput_low: float | None
    throughput_high: float | None
    rounds: int
    goodput_tokens_per_s: float | None
    fairness: float | None
    joules_per_token: float | None
    cost_per_million_tokens: float | None
    isolation: IsolationLevel
    isolation_reason: str


class CaveatColumns(TypedDict):
    """The sentences of the caveats that apply to a row, and their codes in the same order."""

    caveats: list[str]
    caveat_codes: list[str]


class StandingRow(RankingRow, CaveatColumns):
    """An arm's row of the ranking, with its caveats and the headline of the recommendation."""

    headline: str


class RecommendationRow(CaveatColumns):
    """The recommendation for one scenario, with that scenario's caveats."""

    scenario: str
    answer: Answer
    arms: list[str]
    headline: str
    sentences: list[str]
    models: list[str]


class CaveatRow(TypedDict):
    """One caveat of a study. It applies to all scenarios or arms if it names none."""

    position: int
    code: str
    text: str
    scenario: str | None
    arms: list[str]


class FrontierCandidate(ArmLabels):
    """An arm's throughput, latency and isolation at one load."""

    load: float
    throughput_figure: str
    throughput: float
    latency_figure: str
    latency_ms: float
    isolation: IsolationLevel


class FrontierRow(FrontierCandidate):
    """An arm at one load, and whether it is on the Pareto frontier of its scenario."""

    on_frontier: bool
    dominated_by: str | None


class HistoryEntry(TypedDict):
    """One metric of one run at one load, before it is compared with the earlier runs."""

    run_id: UUID
    series: str
    load: float
    figure: str
    value: float
    method: str | None
    service: str | None
