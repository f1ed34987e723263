"""The private tables of fault trials."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

from cotenant.warehouse.tables import metadata, of_an_attempt, required

fault_trials = Table(
    "fault_trials",
    metadata,
    Column("trial_id", Uuid, primary_key=True),
    *of_an_attempt(),
    *(required(name, Text) for name in ("fault", "victim", "verdict")),
    required("trial", Integer),
    # A later attempt tried it again. The row stays, but no view shows it.
    required("superseded", Boolean, server_default=text("false")),
    Column("fired", Boolean),
    *(Column(name, Text) for name in ("reason", "proof", "device", "no_canary")),
    *(Column(name, BigInteger) for name in ("injected_ns", "watched_until_ns")),
    Index(
        "fault_trials_one_current_per_case",
        *("run_id", "fault", "victim", "trial"),
        unique=True,
        postgresql_where=text("NOT superseded"),
    ),
)

fault_neighbours = Table(
    "fault_neighbours",
    metadata,
    Column("trial_id", Uuid, ForeignKey("fault_trials.trial_id"), primary_key=True),
    Column("neighbour", Text, primary_key=True),
    required("role", Text),
    *(Column(name, Text) for name in ("device", "effect")),
    required("survived", Boolean),
    Column("error", Text),
    *(Column(name, BigInteger) for name in ("error_code", "exit_code")),
    *(Column(name, Integer) for name in ("requests", "failed_requests", "wrong_outputs")),
    *(Column(name, Double) for name in ("longest_stall_ms", "baseline_stall_ms")),
    *(Column(name, Double) for name in ("slowdown", "recovery_s")),
    Column("xids", ARRAY(Integer)),
)
