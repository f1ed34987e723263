"""What a study expects to cost."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("studies", sa.Column("estimated_device_s", sa.Double()), schema="store")
