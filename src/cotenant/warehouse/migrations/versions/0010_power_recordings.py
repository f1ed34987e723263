"""Adds the steps and samples that power runs record."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "power_recordings",
        _job(),
        *_required(sa.Text(), "machine_id node_type device_kind device_name"),
        sa.Column("power_limit_w", sa.Double()),
        *_required(JSONB(), "details flags"),
        *_required(sa.Boolean(), "complete"),
        *_required(sa.Integer(), "batches"),
        schema="store",
    )
    op.create_table(
        "power_runs",
        _job(),
        sa.Column("recording_id", sa.Uuid(), _recording(), nullable=False),
        schema="store",
    )
    op.create_table(
        "power_steps",
        *_key("step"),
        *_required(sa.Text(), "kind load"),
        sa.Column("level", sa.Double()),
        sa.Column("locked_core_mhz", sa.Integer()),
        *_required(sa.Double(), "start_s end_s"),
        sa.Column("work", sa.Double()),
        sa.Column("work_unit", sa.Text()),
        schema="store",
    )
    op.create_table(
        "power_series",
        *_key("series"),
        *_required(sa.Text(), "name"),
        *_required(sa.Boolean(), "is_counter third_party"),
        sa.Column("source", sa.Text()),
        sa.Column("scope", sa.Text()),
        schema="store",
    )
    op.create_table(
        "power_samples",
        sa.Column("job_id", sa.Uuid(), primary_key=True),
        sa.Column("series", sa.Integer(), primary_key=True),
        sa.Column("time_s", sa.Double(), primary_key=True),
        *_required(sa.Double(), "value"),
        schema="store",
    )


def _job() -> sa.Column[Any]:
    return sa.Column("job_id", sa.Uuid(), sa.ForeignKey("store.node_jobs.job_id"), primary_key=True)


def _recording() -> sa.ForeignKey:
    return sa.ForeignKey("store.power_recordings.job_id")


def _key(number: str) -> list[sa.Column[Any]]:
    return [
        sa.Column("job_id", sa.Uuid(), _recording(), primary_key=True),
        sa.Column(number, sa.Integer(), primary_key=True),
    ]


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]
