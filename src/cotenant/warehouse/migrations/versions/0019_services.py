"""Adds each tenant's service, kind and SLO, the services of fault trials, and new rates."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    for table in ("points", "tenant_points"):
        for name in ("requests_per_s", "inputs_per_s", "steps_per_s", "real_time_factor"):
            op.add_column(table, sa.Column(name, sa.Double()), schema="store")
    for name in ("service", "kind"):
        op.add_column("tenant_points", sa.Column(name, sa.Text()), schema="store")
    op.add_column("fault_trials", sa.Column("offender_service", sa.Text()), schema="store")
    op.add_column("fault_neighbours", sa.Column("service", sa.Text()), schema="store")
    for name in ("slo_ttft_ms", "slo_itl_ms", "slo_latency_ms", "slo_percentile"):
        op.add_column("tenant_points", sa.Column(name, sa.Double()), schema="store")
