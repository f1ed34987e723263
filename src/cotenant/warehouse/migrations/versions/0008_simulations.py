"""Adds simulations, in tables that are separate from all measurements."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, JSON

revision = "0008"
down_revision = "0007"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "simulations",
        sa.Column("simulation_id", sa.Uuid(), primary_key=True),
        *_required(sa.Text(), "kind device_kind status"),
        sa.CheckConstraint(
            "status IN ('running', 'succeeded', 'failed')", name="simulations_status"
        ),
        sa.Column("failure", sa.Text()),
        sa.Column("started_at", _TIME, server_default=sa.func.now(), nullable=False),
        sa.Column("ended_at", _TIME),
        *_required(JSON(), "settings behaviours"),
        *_required(ARRAY(sa.Text()), "notes"),
        sa.Column("stranded", JSON()),
        *_required(ARRAY(sa.Uuid()), "run_ids"),
        *_required(sa.Integer(), "planned_cases"),
        sa.Column("dag_id", sa.Text()),
        sa.Column("dag_run_id", sa.Text()),
        schema="store",
    )
    op.create_table(
        "simulation_inputs",
        *_key("position"),
        *_required(sa.Text(), "param name sha256"),
        *_required(sa.BigInteger(), "size_bytes"),
        sa.Column("content", sa.LargeBinary()),
        schema="store",
    )
    op.create_table(
        "simulation_cases",
        *_key("case_number"),
        *_required(sa.Text(), "kind device_kind"),
        *_required(JSON(), "settings figures curve"),
        schema="store",
    )


def _key(number: str) -> list[sa.Column[Any]]:
    parent = sa.ForeignKey("store.simulations.simulation_id")
    return [
        sa.Column("simulation_id", sa.Uuid(), parent, primary_key=True),
        sa.Column(number, sa.Integer(), primary_key=True),
    ]


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]
