"""The private tables of what is derived from points. Each can be made again at any time."""

from typing import Any

from sqlalchemy import Boolean, Column, Double, Index, Integer, Table, Text, Uuid, text
from sqlalchemy.dialects.postgresql import ARRAY

from cotenant.warehouse.tables import metadata, required


def _of_an_arm(**more_keys: Any) -> list[Column[Any]]:
    keys = {"study_id": Uuid, "scenario": Text, "arm": Text, **more_keys}
    return [
        *(Column(name, kind, primary_key=True) for name, kind in keys.items()),
        *_columns(Text, "mode origin device_kind"),
        Column("tenants", Integer),
    ]


def _columns(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


# The studies and lone runs whose rows below are there, and by which edition of the rules.
judged = Table(
    "judged", metadata, Column("subject_id", Uuid, primary_key=True), required("rules", Integer)
)

audit = Table(
    "audit",
    metadata,
    Column("point_id", Uuid, primary_key=True),
    Column("flag", Text, primary_key=True),
    required("subject_id", Uuid, index=True),
    Column("reason", Text),
    Column("bars", ARRAY(Text)),
)

# For the points that ran with an SLO. `met` is NULL where a point proves nothing.
slo_verdicts = Table(
    "slo_verdicts",
    metadata,
    Column("point_id", Uuid, primary_key=True),
    required("subject_id", Uuid, index=True),
    Column("met", Boolean),
)

recommendations = Table(
    "recommendations",
    metadata,
    Column("subject_id", Uuid, primary_key=True),
    Column("scenario", Text, primary_key=True),
    *_columns(Text, "answer headline"),
    *_columns(ARRAY(Text), "arms sentences models caveats caveat_codes"),
)

caveats = Table(
    "caveats",
    metadata,
    Column("subject_id", Uuid, primary_key=True),
    Column("position", Integer, primary_key=True),
    *_columns(Text, "code text scenario"),
    Column("arms", ARRAY(Text)),
)

estimates = Table(
    "estimates",
    metadata,
    *_of_an_arm(load=Double, figure=Text),
    *_columns(Double, "value low high"),
    Column("rounds", Integer),
    Column("barred_by", ARRAY(Text)),
)

comparisons = Table(
    "comparisons",
    metadata,
    *_of_an_arm(baseline=Text, basis=Text, load=Double, figure=Text),
    *_columns(Double, "baseline_load value baseline_value ratio ratio_low ratio_high"),
    *_columns(Double, "p_adjusted margin_pct"),
    Column("rounds", Integer),
    *_columns(Text, "verdict note"),
    *_columns(ARRAY(Text), "flags setup_differences"),
)

standings = Table(
    "standings",
    metadata,
    *_of_an_arm(),
    *_columns(Text, "standing reason figure isolation isolation_reason"),
    Column("caveats", ARRAY(Text)),
    *_columns(Double, "load throughput throughput_low throughput_high goodput_tokens_per_s"),
    *_columns(Double, "fairness joules_per_token cost_per_million_tokens"),
    Column("rounds", Integer),
    Column("headline", Text),
    Column("caveat_codes", ARRAY(Text)),
)

frontier = Table(
    "frontier",
    metadata,
    *_of_an_arm(load=Double),
    *_columns(Text, "throughput_figure latency_figure isolation dominated_by"),
    *_columns(Double, "throughput latency_ms"),
    Column("on_frontier", Boolean),
)

history = Table(
    "history",
    metadata,
    Column("run_id", Uuid, primary_key=True),
    Column("load", Double, primary_key=True),
    Column("figure", Text, primary_key=True),
    required("series", Text, index=True),
    required("subject_id", Uuid, index=True),
    *_columns(Double, "value usual_value change_pct noise_pct"),
    Column("reference_runs", Integer),
    Column("verdict", Text),
    Column("setup_changes", ARRAY(Text)),
    Column("method", Text),
    Index("history_regressed", "run_id", postgresql_where=text("verdict = 'regressed'")),
)
