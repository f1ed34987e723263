"""Adds the recommendation, its caveats, and whether each point met its SLO."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0018"
down_revision = "0017"

_TEXT, _TEXTS = sa.Text(), ARRAY(sa.Text())


def upgrade() -> None:
    op.create_table(
        "slo_verdicts",
        sa.Column("point_id", sa.Uuid(), primary_key=True),
        sa.Column("subject_id", sa.Uuid(), nullable=False, index=True),
        sa.Column("met", sa.Boolean()),
        schema="store",
    )
    op.create_table(
        "recommendations",
        sa.Column("subject_id", sa.Uuid(), primary_key=True),
        sa.Column("scenario", _TEXT, primary_key=True),
        *_columns(_TEXT, "answer headline"),
        *_columns(_TEXTS, "arms sentences models caveats caveat_codes"),
        schema="store",
    )
    op.create_table(
        "caveats",
        sa.Column("subject_id", sa.Uuid(), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        *_columns(_TEXT, "code text scenario"),
        sa.Column("arms", _TEXTS),
        schema="store",
    )
    op.add_column("standings", sa.Column("headline", _TEXT), schema="store")
    op.add_column("standings", sa.Column("caveat_codes", _TEXTS), schema="store")
    op.add_column("history", sa.Column("method", _TEXT), schema="store")


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]
