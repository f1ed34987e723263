"""The private tables. They change only through a migration; analysts use the views."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    Uuid,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

SCHEMA = "store"
metadata = MetaData(schema=SCHEMA)
_Time = DateTime(timezone=True)


def required(name: str, kind: Any, *constraints: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False, **options)


def life_cycle(table: str) -> list[Any]:
    return [
        required("status", Text),
        CheckConstraint(
            "status IN ('running', 'succeeded', 'failed', 'stopped')", name=f"{table}_status"
        ),
        Column("failure", Text),
        required("started_at", _Time, server_default=func.now()),
        Column("ended_at", _Time),
    ]


def of_an_attempt(*, in_key: bool = False) -> list[Any]:
    return [
        required("run_id", Uuid, primary_key=in_key),
        required("attempt", Integer, primary_key=in_key),
        ForeignKeyConstraint(["run_id", "attempt"], ["attempts.run_id", "attempts.attempt"]),
    ]


def _figures() -> list[Column[Any]]:
    rates = ("window_tokens", "tokens_per_s", "tokens_per_s_summed", "tokens_per_s_span")
    latencies = (f"{name}_p{rank}_ms" for name in ("ttft", "itl", "latency") for rank in (50, 99))
    return [
        *(Column(name, Integer) for name in ("requests", "failed_requests")),
        *(Column(name, Double) for name in ("goodput_tokens_per_s", "slo_attainment_pct")),
        *(Column(f"{kind}_tokens", BigInteger) for kind in ("input", "output", "cached")),
        *(Column(name, Double) for name in (*rates, *latencies)),
    ]


studies = Table(
    "studies",
    metadata,
    Column("study_id", Uuid, primary_key=True),
    Column("dag_run_id", Text),
    required("settings", JSONB),
    *life_cycle("studies"),
    Column("skipped_arms", JSONB),
    required("origin", Text, server_default="measured"),
    *(Column(name, Text) for name in ("name", "credit")),
    Column("estimated_device_s", Double),
    # The params that were given. A grid or a search cannot be told from the runs that it made.
    Column("conf", JSONB),
    # Each search for the most tenants, by name. Its slots are added as it chooses its runs.
    Column("searches", JSONB),
)

# The runs that a study means to start. A run finds its study here, by its place in Airflow.
study_slots = Table(
    "study_slots",
    metadata,
    Column("study_id", Uuid, ForeignKey("studies.study_id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    required("round", Integer),
    required("arm", Text),
    required("dag_id", Text),
    required("dag_run_id", Text),
    UniqueConstraint("dag_id", "dag_run_id"),
)

runs = Table(
    "runs",
    metadata,
    Column("run_id", Uuid, primary_key=True),
    Column("study_id", Uuid, ForeignKey("studies.study_id"), index=True),
    Column("round", Integer),
    required("arm", Text),
    required("attempt", Integer),
    *(required(name, Text) for name in ("mode", "origin", "device_kind")),
    # An imported run may lack any of these.
    *(Column(name, Text) for name in ("dag_id", "dag_run_id", "site", "node", "device")),
    *(Column(name, Text) for name in ("model", "model_revision", "engine")),
    *(Column(name, Boolean) for name in ("prefix_caching", "load_shares_device")),
    Column("tenants", Integer),
    Column("usable_cores", Double),
    required("planned_points", Integer),
    required("settings", JSONB),
    *life_cycle("runs"),
    Column("gpus", Integer),
    Column("execution", Text),
    Column("deviations", ARRAY(Text)),
    required("planned_fault_trials", Integer, server_default="0"),
    Column("trace_left_out", Integer),
)

attempts = Table(
    "attempts",
    metadata,
    Column("run_id", Uuid, ForeignKey("runs.run_id"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    required("verified", Boolean, server_default=text("false")),
    required("versions", JSONB),
    required("fingerprints", JSONB),
    Column("failure", Text),
    required("started_at", _Time, server_default=func.now()),
    Column("ended_at", _Time),
    Column("load_node", Text),
    Column("clock_offset_ms", Double),
    Column("clock_uncertainty_ms", Double),
)

tenants = Table(
    "tenants",
    metadata,
    *of_an_attempt(in_key=True),
    Column("tenant", Text, primary_key=True),
    Column("pod_uid", Text),
    Column("device", Text),
    Column("gpu_memory_seen_mib", Integer),
    Column("sms", Integer),
    Column("kv_cache_tokens", BigInteger),
)

points = Table(
    "points",
    metadata,
    Column("point_id", Uuid, primary_key=True),
    *of_an_attempt(),
    required("device", Text),
    required("trial", Integer),
    required("arrival", Text, server_default="closed"),
    # Requests in flight in a closed loop, and otherwise requests per second.
    required("load", Double),
    Column("concurrency", Integer),
    # A later attempt measured this level again. The row stays, but no view shows it.
    required("superseded", Boolean, server_default=text("false")),
    required("digest", Text),
    required("flags", JSONB),
    Column("window_start_ns", BigInteger),
    Column("window_end_ns", BigInteger),
    Column("start_spread_ms", Double),
    Column("edge_error_pct", Double),
    *_figures(),
    Column("gpu_uuid", Text),
    Column("energy_method", Text),
    *(Column(name, Double) for name in ("energy_j", "energy_coverage_pct", "power_mean_w")),
    *(Column(name, Double) for name in ("joules_per_token", "fairness", "overlap_pct")),
    *(Column(name, Double) for name in ("generator_busy_pct", "send_lag_p99_ms")),
    Column("slo_met", Boolean),
    # Stated by an imported summary, which has no records to count them from.
    Column("stated_trials", Integer),
    Column("stated_cache_hit_pct", Double),
    *(Column(f"stated_worst_{name}_p99_ms", Double) for name in ("ttft", "itl")),
    *(Column(name, Double) for name in ("concurrency_reached", "rate_reached_per_s")),
    *(Column(name, Double) for name in ("read_lag_p99_ms", "run_queue_wait_p99_ms")),
    Column("generator_throttled_pct", Double),
    Index(
        "points_one_current_per_level",
        *("run_id", "device", "trial", "load"),
        unique=True,
        postgresql_where=text("NOT superseded"),
    ),
    Index("points_superseded", "point_id", postgresql_where=text("superseded")),
)

tenant_points = Table(
    "tenant_points",
    metadata,
    Column("point_id", Uuid, ForeignKey("points.point_id"), primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("share", Double),
    Column("concurrency", Integer),
    Column("request_rate_per_s", Double),
    Column("model", Text),
    Column("granted_cores", ARRAY(Integer)),
    Column("cpu_limit_cores", Double),
    Column("memory_limit_mib", Integer),
    Column("threads", Integer),
    *_figures(),
    *(Column(name, Text) for name in ("compute_share", "memory_share")),
    *(Column(name, Integer) for name in ("gpu_memory_mib", "compute_limit_pct")),
    *(Column(name, Integer) for name in ("gpu_memory_seen_mib", "sms")),
    Column("kv_cache_tokens", BigInteger),
    *(Column(f"prefix_cache_{kind}_tokens", BigInteger) for kind in ("hit", "query")),
)

# The two large tables have no foreign keys, whose checks would run for every copied row.
requests = Table(
    "requests",
    metadata,
    Column("run_id", Uuid, primary_key=True),
    Column("request_id", Text, primary_key=True),
    required("attempt", Integer),
    Column("point_id", Uuid, index=True),
    required("tenant", Text),
    required("is_warmup", Boolean),
    required("start_ns", BigInteger),
    required("end_ns", BigInteger),
    Column("error_type", Text),
    Column("error_message", Text),
    *(Column(name, Double) for name in ("ttft_ms", "itl_ms", "latency_ms")),
    Column("chunk_gaps_ms", ARRAY(Double)),
    *(Column(f"{kind}_tokens", Integer) for kind in ("input", "output", "cached")),
)

SAMPLE_METRICS = ("utilization_pct", "other_cpu_cores", "cpu_used_cores", "memory_used_mib")
GPU_SAMPLE_METRICS = (
    "memory_utilization_pct",
    "gpu_memory_used_mib",
    "sm_utilization_pct",
    "power_w",
    "energy_j",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "temperature_c",
)
device_samples = Table(
    "device_samples",
    metadata,
    Column("run_id", Uuid, primary_key=True),
    Column("device", Text, primary_key=True),
    # Empty for the whole device, since a key cannot hold NULL.
    Column("tenant", Text, primary_key=True),
    Column("sampled_at", _Time, primary_key=True),
    required("attempt", Integer),
    *(Column(name, Double) for name in SAMPLE_METRICS),
    Column("missing", JSONB),
    *(Column(name, Double) for name in GPU_SAMPLE_METRICS),
    Column("clock_event_mask", BigInteger),
    Column("details", JSONB),
)

evidence = Table(
    "evidence",
    metadata,
    *of_an_attempt(in_key=True),
    *(Column(name, Text, primary_key=True) for name in ("stage", "tenant", "check_name")),
    *(required(name, Text) for name in ("verdict", "expected", "observed", "raw")),
    required("observed_at", _Time, server_default=func.now()),
)

artifacts = Table(
    "artifacts",
    metadata,
    *of_an_attempt(in_key=True),
    Column("name", Text, primary_key=True),
    required("kind", Text),
    required("uri", Text),
    required("size_bytes", BigInteger),
    required("sha256", Text),
    required("stored_at", _Time, server_default=func.now()),
)
