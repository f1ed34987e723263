"""Adds power models, their training rows, and their held-out predictions."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

revision = "0011"
down_revision = "0010"

_METER = ("job_id", "energy_source", "component")


def upgrade() -> None:
    op.create_table(
        "power_trainings",
        sa.Column("job_id", sa.Uuid(), sa.ForeignKey("store.node_jobs.job_id"), nullable=False),
        *_required(sa.Text(), "energy_source component digest extractor"),
        *_required(JSONB(), "machine"),
        *_required(ARRAY(sa.Text()), "features third_party notes"),
        *_optional(sa.Text(), "failure isolator isolation_note isolation_failure"),
        *_optional(JSONB(), "idle"),
        _now("extracted_at"),
        sa.PrimaryKeyConstraint(*_METER),
        schema="store",
    )
    op.create_table(
        "power_training_rows",
        *_of_a_meter(),
        *_required(sa.Integer(), "row_number step"),
        *_required(sa.Text(), "kind workload"),
        *_required(sa.Double(), "ended_s power_w"),
        *_required(JSONB(), "features background"),
        *_optional(sa.Double(), "dynamic_power_w"),
        sa.PrimaryKeyConstraint(*_METER, "row_number"),
        schema="store",
    )
    op.create_table(
        "power_models",
        sa.Column("model_id", sa.Uuid(), primary_key=True),
        *_of_a_meter(),
        *_required(sa.Text(), "output feature_group trainer status"),
        *_required(ARRAY(sa.Text()), "features"),
        *_optional(sa.Text(), "gate reason content"),
        *_required(sa.Boolean(), "chosen"),
        *_optional(sa.Boolean(), "extrapolates_wildly"),
        *_optional(sa.Double(), "held_out_mae_w training_mae_w baseline_mae_w"),
        *_optional(sa.Double(), "held_out_mape_pct training_mape_pct"),
        *_optional(sa.Integer(), "workloads clusters"),
        _now("trained_at"),
        sa.Index("power_models_of_a_meter", *_METER),
        schema="store",
    )
    of_a_model = sa.ForeignKey("store.power_models.model_id", ondelete="CASCADE")
    op.create_table(
        "power_predictions",
        sa.Column("model_id", sa.Uuid(), of_a_model, nullable=False),
        *_required(sa.Integer(), "row_number cluster"),
        *_required(sa.Text(), "workload"),
        *_required(sa.Double(), "measured_w predicted_w"),
        sa.PrimaryKeyConstraint("model_id", "row_number"),
        schema="store",
    )


def _of_a_meter() -> list[Any]:
    targets = [f"store.power_trainings.{name}" for name in _METER]
    return [
        *_required(sa.Uuid(), "job_id"),
        *_required(sa.Text(), "energy_source component"),
        sa.ForeignKeyConstraint(_METER, targets, ondelete="CASCADE"),
    ]


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]


def _now(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.DateTime(timezone=True), nullable=False, server_default=sa.func.now())
