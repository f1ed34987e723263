"""Alembic's entry point. `cotenant.warehouse.schema` passes it an open connection."""

from alembic import context

from cotenant.warehouse.tables import SCHEMA, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table_schema=SCHEMA,
    include_schemas=True,
)
with context.begin_transaction():
    context.run_migrations()
