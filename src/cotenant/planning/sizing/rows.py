"""The types of the rows that `plan size` gives. Their keys are stored, and are keys of its JSON.

A key that ends in `_low` or `_high` is one end of the range of the key without that ending. A
value that the measurements do not give is None.
"""

from typing import Literal, TypedDict

# From the best to the worst. A fleet gets the worst verdict that any of its groups has.
FitVerdict = Literal["fits", "risky", "not_measured", "misses_slo"]


class FleetSettings(TypedDict):
    """The columns that identify a fleet's sharing configuration."""

    arm: str
    mode: str
    # Tenants on each device. None if the fleet mixes several configurations.
    tenants: int | None
    device: str
    device_kind: str
    # The origin of the measurements: measured or imported.
    basis: str


class FleetAmounts(TypedDict):
    """The devices, cost, energy and headroom of a fleet.

    `gpus` is the count to buy, which allows for differences between deployments.
    """

    gpus: float | None
    gpus_low: float | None
    gpus_high: float | None
    gpus_at_most: float | None
    replicas: float | None
    cost_per_hour: float | None
    cost_per_hour_low: float | None
    cost_per_hour_high: float | None
    cost_per_million_tokens: float | None
    energy_kwh_per_day: float | None
    energy_kwh_per_day_low: float | None
    energy_kwh_per_day_high: float | None
    headroom_pct: float | None
    headroom_pct_low: float | None
    headroom_pct_high: float | None
    headroom_is_lower_bound: bool | None


class FleetFigures(FleetAmounts):
    """One fleet's sizing: whether it meets the SLO, its devices and cost, and the runs used."""

    verdict: FitVerdict
    tau_minutes: float | None
    reason: str
    caveats: list[str]
    gap_runs: list[str]
    run_ids: list[str]
    credit: str | None
    gpus_likely: float | None
    confidence_pct: float | None
    margin_pct: float | None
    best_of_mode: bool
    recommended: bool


class Predictions(TypedDict, total=False):
    """The loads and latencies predicted for one replica. Empty if no devices could be counted."""

    capacity_per_replica: float | None
    capacity_per_replica_low: float | None
    capacity_per_replica_high: float | None
    safe_load_per_replica: float
    load_per_replica: float
    ttft_p50_ms: float | None
    ttft_p50_ms_low: float | None
    ttft_p50_ms_high: float | None
    ttft_tail_ms: float | None
    ttft_tail_ms_low: float | None
    ttft_tail_ms_high: float | None
    itl_p50_ms: float | None
    itl_p50_ms_low: float | None
    itl_p50_ms_high: float | None


class GroupRow(Predictions):
    """The demand, devices and replicas of one group of models with the same requests and SLO."""

    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    burstiness: float | None
    slo_ttft_ms: float
    slo_itl_ms: float
    slo_percentile: float
    models: int
    total_load: float
    arm: str
    verdict: FitVerdict
    gpus: float | None
    replicas: int | None


class FleetRow(FleetSettings, FleetFigures):
    """One fleet as a report shows it, with a row for each group of models."""

    groups: list[GroupRow]
