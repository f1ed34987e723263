"""Imported results, of which much may be unknown."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_MAY_BE_UNKNOWN = {
    "studies": "dag_run_id",
    "runs": "dag_id dag_run_id site node device model engine prefix_caching load_shares_device "
    "tenants",
    "points": "requests failed_requests",
    "tenant_points": "requests failed_requests share",
}


def upgrade() -> None:
    for table, names in _MAY_BE_UNKNOWN.items():
        for name in names.split():
            op.alter_column(table, name, nullable=True, schema="store")
    for table, column in (
        ("studies", sa.Column("origin", sa.Text(), nullable=False, server_default="measured")),
        ("studies", sa.Column("name", sa.Text())),
        ("studies", sa.Column("credit", sa.Text())),
        ("points", sa.Column("stated_trials", sa.Integer())),
        ("points", sa.Column("stated_cache_hit_pct", sa.Double())),
    ):
        op.add_column(table, column, schema="store")
