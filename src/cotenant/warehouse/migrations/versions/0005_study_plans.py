"""Adds a study's estimated device time, and its searches for the highest tenant count."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("studies", sa.Column("estimated_device_s", sa.Double()), schema="store")
    op.add_column("studies", sa.Column("searches", JSONB()), schema="store")
