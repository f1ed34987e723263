"""The private table of what has stopped or cut off a DAG run."""

from sqlalchemy import Column, DateTime, Index, Integer, Table, Text, Uuid, func

from cotenant.warehouse.tables import metadata, required

# It has no foreign key, since a DAG run may be stopped before it has any other row.
run_events = Table(
    "run_events",
    metadata,
    Column("subject_id", Uuid, primary_key=True),
    # Airflow's count of how often the DAG run had been cleared by then.
    Column("clear_number", Integer, primary_key=True),
    Column("event", Text, primary_key=True),
    *(required(name, Text) for name in ("dag_id", "dag_run_id")),
    Column("cause", Text),
    required("noted_at", DateTime(timezone=True), server_default=func.now()),
    Index("run_events_dag_run", "dag_id", "dag_run_id"),
)
