"""Adds open-loop points, their SLO metrics, and the load generator's own readings."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("points", "tenant_points"):
        op.alter_column(table, "concurrency", nullable=True, schema="store")
        _add(table, sa.Double, "goodput_tokens_per_s", "slo_attainment_pct")
    _add("tenant_points", sa.Double, "request_rate_per_s")
    _add("tenant_points", sa.Text, "model")
    _add("points", sa.Double, "load", "fairness", "overlap_pct")
    _add("points", sa.Double, "generator_busy_pct", "send_lag_p99_ms")
    _add("points", sa.Boolean, "slo_met")
    arrival = sa.Column("arrival", sa.Text(), nullable=False, server_default="closed")
    op.add_column("points", arrival, schema="store")
    op.execute("UPDATE store.points SET load = concurrency")
    op.alter_column("points", "load", nullable=False, schema="store")
    op.drop_index("points_one_current_per_level", schema="store")
    op.create_index(
        "points_one_current_per_level",
        "points",
        ["run_id", "device", "trial", "load"],
        unique=True,
        schema="store",
        postgresql_where=sa.text("NOT superseded"),
    )


def _add(table: str, kind: type[sa.types.TypeEngine[Any]], *names: str) -> None:
    for name in names:
        op.add_column(table, sa.Column(name, kind()), schema="store")
