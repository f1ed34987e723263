"""The private tables that say where results came from, if not from this warehouse's own runs."""

from sqlalchemy import Column, DateTime, ForeignKeyConstraint, Integer, Table, Text, Uuid, func
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from cotenant.warehouse.tables import metadata, required

imports = Table(
    "imports",
    metadata,
    # A study, or a lone run that came in a bundle.
    Column("subject_id", Uuid, primary_key=True),
    Column("source", Text, primary_key=True),
    required("kind", Text),
    # Of what was read, so that a file which was only saved anew is still the same.
    required("digest", Text),
    # All that it takes to read it in the same way again.
    required("options", JSONB),
    required("unused_columns", ARRAY(Text)),
    required("imported_at", DateTime(timezone=True), server_default=func.now()),
)

imported_rows = Table(
    "imported_rows",
    metadata,
    Column("subject_id", Uuid, primary_key=True),
    Column("source", Text, primary_key=True),
    Column("line", Integer, primary_key=True),
    ForeignKeyConstraint(["subject_id", "source"], ["imports.subject_id", "imports.source"]),
    required("run_id", Uuid),
    Column("point_id", Uuid),
    Column("trial_ids", ARRAY(Uuid)),
    required("cells", JSONB),
)
