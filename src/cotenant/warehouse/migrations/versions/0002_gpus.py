"""Adds GPU telemetry, energy, each tenant's granted resources, and a study's skipped arms."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _add("studies", postgresql.JSONB(), "skipped_arms")
    _add("runs", sa.Integer(), "gpus")
    _add("runs", sa.Text(), "execution")
    _add("runs", postgresql.ARRAY(sa.Text()), "deviations")
    _add("attempts", sa.Text(), "load_node")
    _add("attempts", sa.Double(), "clock_offset_ms", "clock_uncertainty_ms")
    _add("points", sa.Text(), "gpu_uuid", "energy_method")
    _add("points", sa.Double(), "energy_j", "energy_coverage_pct", "power_mean_w")
    _add("points", sa.Double(), "joules_per_token")
    _add("tenant_points", sa.Text(), "compute_share", "memory_share")
    _add("tenant_points", sa.Integer(), "gpu_memory_mib", "compute_limit_pct")
    _add("tenant_points", sa.Integer(), "gpu_memory_seen_mib", "sms")
    _add("tenant_points", sa.BigInteger(), "kv_cache_tokens")
    _add("tenant_points", sa.BigInteger(), "prefix_cache_hit_tokens", "prefix_cache_query_tokens")
    _add("device_samples", sa.Double(), "memory_utilization_pct", "gpu_memory_used_mib")
    _add("device_samples", sa.Double(), "sm_utilization_pct", "power_w", "energy_j")
    _add("device_samples", sa.Double(), "sm_clock_mhz", "memory_clock_mhz", "temperature_c")
    _add("device_samples", sa.BigInteger(), "clock_event_mask")
    _add("device_samples", postgresql.JSONB(), "details")
    op.create_table(
        "tenants",
        sa.Column("run_id", sa.Uuid(), primary_key=True),
        sa.Column("attempt", sa.Integer(), primary_key=True),
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("pod_uid", sa.Text()),
        sa.Column("device", sa.Text()),
        sa.Column("gpu_memory_seen_mib", sa.Integer()),
        sa.Column("sms", sa.Integer()),
        sa.Column("kv_cache_tokens", sa.BigInteger()),
        sa.ForeignKeyConstraint(
            ["run_id", "attempt"], ["store.attempts.run_id", "store.attempts.attempt"]
        ),
        schema="store",
    )


def _add(table: str, kind: sa.types.TypeEngine[Any], *names: str) -> None:
    for name in names:
        op.add_column(table, sa.Column(name, kind), schema="store")
