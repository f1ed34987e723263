"""Adds partial indexes for superseded points and regressions, to find them without a scan."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    for name, table, column, rare in (
        ("points_superseded", "points", "point_id", "superseded"),
        ("history_regressed", "history", "run_id", "verdict = 'regressed'"),
    ):
        op.create_index(name, table, [column], schema="store", postgresql_where=sa.text(rare))
