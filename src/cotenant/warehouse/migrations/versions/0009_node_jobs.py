"""Adds node jobs: power runs and probes, which hold a node but measure no sharing mode."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0009"
down_revision = "0008"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "node_jobs",
        sa.Column("job_id", sa.Uuid(), primary_key=True),
        *_texts("kind dag_id dag_run_id site node device_kind status"),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("settings", JSONB(), nullable=False),
        sa.CheckConstraint("status IN ('running', 'succeeded', 'failed')", name="node_jobs_status"),
        *(sa.Column(name, sa.Text()) for name in ("failure", "step_failure")),
        sa.Column("started_at", _TIME, nullable=False, server_default=sa.func.now()),
        *(sa.Column(name, _TIME) for name in ("released_at", "ended_at")),
        schema="store",
    )
    op.create_table(
        "node_job_files",
        sa.Column("job_id", sa.Uuid(), sa.ForeignKey("store.node_jobs.job_id"), primary_key=True),
        sa.Column("attempt", sa.Integer(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        *_texts("kind sha256 content"),
        sa.Column("stored_at", _TIME, nullable=False, server_default=sa.func.now()),
        schema="store",
    )


def _texts(names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.Text(), nullable=False) for name in names.split()]
