"""Adds the copies of plans, traces and pod programs that are taken when a DAG run starts."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.create_table(
        "frozen_contents",
        sa.Column("sha256", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
        schema="store",
    )
    op.create_table(
        "frozen_files",
        sa.Column("owner_id", sa.Uuid, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("sha256", sa.Text, sa.ForeignKey("store.frozen_contents.sha256"), nullable=False),
        schema="store",
    )
