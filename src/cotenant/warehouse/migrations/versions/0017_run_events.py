"""Adds the record of what has stopped, cut off or resumed a DAG run."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.create_table(
        "run_events",
        sa.Column("subject_id", sa.Uuid(), primary_key=True),
        sa.Column("clear_number", sa.Integer(), primary_key=True),
        sa.Column("event", sa.Text(), primary_key=True),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("dag_run_id", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text()),
        sa.Column(
            "noted_at", sa.DateTime(timezone=True), nullable=False, server_default=sa.func.now()
        ),
        schema="store",
    )
    op.create_index("run_events_dag_run", "run_events", ["dag_id", "dag_run_id"], schema="store")
