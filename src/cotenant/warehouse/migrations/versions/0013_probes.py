"""Adds probes, with their logs and values."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0013"
down_revision = "0012"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "probes",
        sa.Column("probe_id", sa.Uuid(), primary_key=True),
        sa.Column("job_id", sa.Uuid(), sa.ForeignKey("store.node_jobs.job_id"), index=True),
        sa.Column("run_id", sa.Uuid(), sa.ForeignKey("store.runs.run_id"), index=True),
        *_columns(sa.Integer(), "attempt", nullable=False),
        *_columns(sa.Text(), "probe", "shape", "site", "device_kind", "status", nullable=False),
        *_columns(postgresql.JSONB(), "options", "addons", "template", "manifests", nullable=False),
        *_columns(sa.Text(), "storage", "manifests_sha256", "failure"),
        sa.Column("started_at", _TIME, nullable=False, server_default=sa.func.now()),
        sa.Column("ended_at", _TIME),
        sa.CheckConstraint("(job_id IS NULL) <> (run_id IS NULL)", name="probes_one_owner"),
        sa.CheckConstraint("status IN ('running', 'succeeded', 'failed')", name="probes_status"),
        schema="store",
    )
    op.create_table(
        "probe_pods",
        sa.Column("probe_id", sa.Uuid(), sa.ForeignKey("store.probes.probe_id"), primary_key=True),
        sa.Column("pod", sa.Text(), primary_key=True),
        *_columns(sa.Text(), "role", nullable=False),
        sa.Column("node", sa.Text(), index=True),
        *_columns(sa.Text(), "image"),
        *_columns(postgresql.JSONB(), "flags"),
        *_columns(_TIME, "started_at", "ended_at"),
        *_columns(sa.Integer(), "exit_code"),
        *_columns(sa.Boolean(), "cut"),
        schema="store",
    )
    op.create_table(
        "probe_log_parts",
        *_of_a_pod("probe_pods"),
        sa.Column("first_line", sa.Integer(), primary_key=True),
        *_columns(sa.Text(), "content", "cursor", nullable=False),
        schema="store",
    )
    op.create_table(
        "probe_sections",
        *_of_a_pod("probe_pods"),
        sa.Column("section", sa.Integer(), primary_key=True),
        *_columns(sa.Text(), "step", "content", nullable=False),
        *_columns(postgresql.JSONB(), "labels", nullable=False),
        *_columns(_TIME, "started_at", "ended_at", nullable=False),
        *_columns(sa.Integer(), "exit_code"),
        schema="store",
    )
    op.create_table(
        "probe_values",
        *_of_a_pod("probe_sections", "section"),
        sa.Column("position", sa.Integer(), primary_key=True),
        *_columns(sa.Text(), "metric", "unit", nullable=False),
        *_columns(sa.Double(), "value", nullable=False),
        *_columns(postgresql.JSONB(), "labels", nullable=False),
        schema="store",
    )


def _of_a_pod(parent: str, *more: str) -> list[Any]:
    key = ["probe_id", "pod", *more]
    return [
        sa.Column("probe_id", sa.Uuid(), primary_key=True),
        sa.Column("pod", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Integer(), primary_key=True) for name in more),
        sa.ForeignKeyConstraint(key, [f"store.{parent}.{name}" for name in key]),
    ]


def _columns(
    kind: sa.types.TypeEngine[Any], *names: str, nullable: bool = True
) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names]
