"""Adds fault trials, and their effects on the offender's neighbours."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column(
        "runs",
        sa.Column("planned_fault_trials", sa.Integer(), nullable=False, server_default="0"),
        schema="store",
    )
    op.create_table(
        "fault_trials",
        sa.Column("trial_id", sa.Uuid(), primary_key=True),
        *_columns(sa.Uuid(), "run_id", nullable=False),
        *_columns(sa.Integer(), "attempt", "trial", nullable=False),
        *_columns(sa.Text(), "fault", "victim", "verdict", nullable=False),
        sa.Column("superseded", sa.Boolean(), nullable=False, server_default=sa.text("false")),
        *_columns(sa.Boolean(), "fired", nullable=False),
        *_columns(sa.Text(), "reason", "proof", "device", "no_canary"),
        *_columns(sa.BigInteger(), "injected_ns", "watched_until_ns"),
        sa.ForeignKeyConstraint(
            ["run_id", "attempt"], ["store.attempts.run_id", "store.attempts.attempt"]
        ),
        schema="store",
    )
    op.create_index(
        "fault_trials_one_current_per_case",
        "fault_trials",
        ["run_id", "fault", "victim", "trial"],
        unique=True,
        schema="store",
        postgresql_where=sa.text("NOT superseded"),
    )
    op.create_table(
        "fault_neighbours",
        sa.Column(
            "trial_id", sa.Uuid(), sa.ForeignKey("store.fault_trials.trial_id"), primary_key=True
        ),
        sa.Column("neighbour", sa.Text(), primary_key=True),
        *_columns(sa.Text(), "role", "device", "effect", nullable=False),
        *_columns(sa.Boolean(), "survived", nullable=False),
        *_columns(sa.Text(), "error"),
        *_columns(sa.BigInteger(), "error_code", "exit_code"),
        *_columns(sa.Integer(), "requests", "failed_requests", "wrong_outputs"),
        *_columns(sa.Double(), "longest_stall_ms", "baseline_stall_ms", "slowdown", "recovery_s"),
        *_columns(postgresql.ARRAY(sa.Integer()), "xids"),
        schema="store",
    )


def _columns(
    kind: sa.types.TypeEngine[Any], *names: str, nullable: bool = True
) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names]
