"""Adds the tables derived from points: the audit, comparisons, standings and the history."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0007"
down_revision = "0006"

_TEXT, _TEXTS, _NUMBER = sa.Text(), ARRAY(sa.Text()), sa.Double[float]()
_WHOLE, _ID = sa.Integer(), sa.Uuid()


def upgrade() -> None:
    _table("judged", {"subject_id": _ID}, [sa.Column("rules", _WHOLE, nullable=False)])
    _table(
        "audit",
        {"point_id": _ID, "flag": _TEXT},
        [_indexed("subject_id", _ID), *_of(_TEXT, "reason"), *_of(_TEXTS, "bars")],
    )
    _of_arms(
        "estimates",
        {"load": _NUMBER, "figure": _TEXT},
        _of(_NUMBER, "value low high") + _of(_WHOLE, "rounds") + _of(_TEXTS, "barred_by"),
    )
    _of_arms(
        "comparisons",
        {"baseline": _TEXT, "basis": _TEXT, "load": _NUMBER, "figure": _TEXT},
        _of(_NUMBER, "baseline_load value baseline_value ratio ratio_low ratio_high")
        + _of(_NUMBER, "p_adjusted margin_pct")
        + _of(_WHOLE, "rounds")
        + _of(_TEXT, "verdict note")
        + _of(_TEXTS, "flags setup_differences"),
    )
    _of_arms(
        "standings",
        {},
        _of(_TEXT, "standing reason figure isolation isolation_reason")
        + _of(_TEXTS, "caveats")
        + _of(_NUMBER, "load throughput throughput_low throughput_high goodput_tokens_per_s")
        + _of(_NUMBER, "fairness joules_per_token cost_per_million_tokens")
        + _of(_WHOLE, "rounds"),
    )
    _of_arms(
        "frontier",
        {"load": _NUMBER},
        _of(_TEXT, "throughput_figure latency_figure isolation dominated_by")
        + _of(_NUMBER, "throughput latency_ms")
        + _of(sa.Boolean(), "on_frontier"),
    )
    _table(
        "history",
        {"run_id": _ID, "load": _NUMBER, "figure": _TEXT},
        [
            _indexed("series", _TEXT),
            _indexed("subject_id", _ID),
            *_of(_NUMBER, "value usual_value change_pct noise_pct"),
            *_of(_WHOLE, "reference_runs"),
            *_of(_TEXT, "verdict"),
            *_of(_TEXTS, "setup_changes"),
        ],
    )


def _of_arms(name: str, keys: dict[str, Any], columns: list[sa.Column[Any]]) -> None:
    labels = _of(_TEXT, "mode origin device_kind") + _of(_WHOLE, "tenants")
    _table(name, {"study_id": _ID, "scenario": _TEXT, "arm": _TEXT, **keys}, labels + columns)


def _table(name: str, keys: dict[str, Any], columns: list[sa.Column[Any]]) -> None:
    key = [sa.Column(column, kind, primary_key=True) for column, kind in keys.items()]
    op.create_table(name, *key, *columns, schema="store")


def _of(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]


def _indexed(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, index=True)
