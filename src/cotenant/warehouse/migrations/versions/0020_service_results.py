"""Adds the service to the keys of the judgements, and each service's result against its SLO."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0020"
down_revision = "0019"

_TEXT, _NUMBER = sa.Text(), sa.Double[float]()
_KEYS = {
    "audit": "point_id flag",
    "slo_verdicts": "point_id",
    "estimates": "study_id scenario arm load figure",
    "comparisons": "study_id scenario arm baseline basis load figure",
    "history": "run_id load figure",
}


def upgrade() -> None:
    for table, key in _KEYS.items():
        service = sa.Column("service", _TEXT, nullable=False, server_default="")
        op.add_column(table, service, schema="store")
        op.drop_constraint(f"{table}_pkey", table, schema="store")
        op.create_primary_key(f"{table}_pkey", table, [*key.split(), "service"], schema="store")
    op.create_table(
        "service_results",
        sa.Column("subject_id", sa.Uuid(), primary_key=True),
        *_columns(_TEXT, "scenario arm service metric", primary_key=True),
        sa.Column("load", _NUMBER, primary_key=True),
        *_columns(
            _TEXT, "mode origin device_kind kind model reason baseline throughput_figure note"
        ),
        *_columns(sa.Integer(), "tenants copies requests rounds"),
        *_columns(_NUMBER, "percentile latency_ms limit_ms alone_latency_ms"),
        *_columns(_NUMBER, "slowdown slowdown_low slowdown_high"),
        *_columns(_NUMBER, "throughput alone_throughput throughput_ratio"),
        *_columns(sa.Boolean(), "met alone_met"),
        sa.Column("barred_by", ARRAY(_TEXT)),
        schema="store",
    )


def _columns(kind: Any, names: str, primary_key: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, primary_key=primary_key) for name in names.split()]
