"""Adds the status `stopped`, and the readings by which a point is excluded."""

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
