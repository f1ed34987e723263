"""Adds imported results, and allows NULL in the columns that an import may not know."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0006"
down_revision = "0005"

_MAY_BE_UNKNOWN = {
    "studies": "dag_run_id",
    "runs": "dag_id dag_run_id site node device model engine prefix_caching load_shares_device "
    "tenants",
    "points": "requests failed_requests",
    "tenant_points": "requests failed_requests share",
    "fault_trials": "fired",
    "fault_neighbours": "device effect",
}


def upgrade() -> None:
    for table, names in _MAY_BE_UNKNOWN.items():
        for name in names.split():
            op.alter_column(table, name, nullable=True, schema="store")
    for table, column in (
        ("studies", sa.Column("origin", sa.Text(), nullable=False, server_default="measured")),
        ("studies", sa.Column("name", sa.Text())),
        ("studies", sa.Column("credit", sa.Text())),
        ("studies", sa.Column("conf", postgresql.JSONB())),
        ("points", sa.Column("stated_trials", sa.Integer())),
        ("points", sa.Column("stated_cache_hit_pct", sa.Double())),
        ("points", sa.Column("stated_worst_ttft_p99_ms", sa.Double())),
        ("points", sa.Column("stated_worst_itl_p99_ms", sa.Double())),
    ):
        op.add_column(table, column, schema="store")
    op.create_table(
        "imports",
        sa.Column("subject_id", sa.Uuid(), primary_key=True),
        sa.Column("source", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("options", postgresql.JSONB(), nullable=False),
        sa.Column("unused_columns", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column(
            "imported_at", sa.DateTime(timezone=True), server_default=sa.func.now(), nullable=False
        ),
        schema="store",
    )
    op.create_table(
        "imported_rows",
        sa.Column("subject_id", sa.Uuid(), primary_key=True),
        sa.Column("source", sa.Text(), primary_key=True),
        sa.Column("line", sa.Integer(), primary_key=True),
        sa.Column("run_id", sa.Uuid(), nullable=False),
        sa.Column("point_id", sa.Uuid()),
        sa.Column("trial_ids", postgresql.ARRAY(sa.Uuid())),
        sa.Column("cells", postgresql.JSONB(), nullable=False),
        sa.ForeignKeyConstraint(
            ["subject_id", "source"], ["store.imports.subject_id", "store.imports.source"]
        ),
        schema="store",
    )
