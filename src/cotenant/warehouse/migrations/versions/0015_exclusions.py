"""Adds the status `stopped`, and the load readings that can exclude a point from rankings."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    for table in ("studies", "runs", "simulations", "node_jobs", "probes"):
        op.drop_constraint(f"{table}_status", table, schema="store")
        op.create_check_constraint(
            f"{table}_status",
            table,
            "status IN ('running', 'succeeded', 'failed', 'stopped')",
            schema="store",
        )
    for column in (
        "concurrency_reached",
        "rate_reached_per_s",
        "read_lag_p99_ms",
        "run_queue_wait_p99_ms",
        "generator_throttled_pct",
    ):
        op.add_column("points", sa.Column(column, sa.Double()), schema="store")
    op.add_column("runs", sa.Column("trace_left_out", sa.Integer()), schema="store")
