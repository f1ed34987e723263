"""Adds each tenant's estimated share of energy, and the files pushed to an object store."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    point = sa.ForeignKey("store.points.point_id", ondelete="CASCADE")
    model = sa.ForeignKey("store.power_models.model_id", ondelete="CASCADE")
    op.create_table(
        "energy_splits",
        sa.Column("point_id", sa.Uuid(), point, primary_key=True),
        *_columns(sa.Double(), "energy_j unattributed_j", nullable=False),
        *_columns(sa.Double(), "idle_j model_mae_w predicted_w"),
        *_columns(JSONB(), "tenant_j", nullable=False),
        sa.Column("model_id", sa.Uuid(), model, index=True),
        sa.Column("model_job_id", sa.Uuid()),
        *_columns(sa.Text(), "reason model_trainer model_node_type model_caveat"),
        schema="store",
    )
    op.create_table(
        "power_pushes",
        sa.Column("job_id", sa.Uuid(), sa.ForeignKey("store.node_jobs.job_id"), primary_key=True),
        *_columns(sa.Text(), "conn_id uri", primary_key=True),
        *_columns(sa.Text(), "kind sha256", nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("pushed_at", sa.DateTime(timezone=True)),
        sa.Column("failure", sa.Text()),
        schema="store",
    )


def _columns(kind: Any, names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, **options) for name in names.split()]
