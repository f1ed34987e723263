"""Brings a database up to date: migrations for the tables, then the views over them.

Migrates a warehouse that the user names. No message from here holds its password.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import psycopg
import yaml
from alembic import command
from alembic.config import Config
from psycopg import sql
from sqlalchemy import Connection, Engine

from cotenant.warehouse.bulk import driver_connection
from cotenant.warehouse.connection import Lock


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "cotenant.warehouse:migrations")
    return config


def is_known_revision(revision: str) -> bool:
    versions = files(__package__) / "migrations" / "versions"
    return any(file.name.startswith(f"{revision}_") for file in versions.iterdir())


def upgrade_schema(engine: Engine) -> None:
    with engine.begin() as connection:
        Lock.MIGRATION.hold(connection)
        raw = driver_connection(connection)
        raw.execute("CREATE SCHEMA IF NOT EXISTS store; CREATE SCHEMA IF NOT EXISTS results")
        command.upgrade(alembic_config(connection), "head")
        for name, view in view_definitions().items():
            _define_view(raw, name, view)


def allow_reading(engine: Engine, role: str) -> None:
    """Lets an existing role read the views, and nothing else."""
    with engine.begin() as connection:
        grants = (
            "GRANT USAGE ON SCHEMA results TO {0}; "
            "GRANT SELECT ON ALL TABLES IN SCHEMA results TO {0}"
        )
        driver_connection(connection).execute(sql.SQL(grants).format(sql.Identifier(role)))


@cache
def view_definitions() -> dict[str, Any]:
    folder = files(__package__) / "views"
    shared = (folder / "shared.yaml").read_text()
    numbered = sorted(file.name for file in folder.iterdir() if file.name[0].isdigit())
    return {
        name: view | {"columns": _flattened(view["columns"])}
        for file in numbered
        for name, view in yaml.safe_load(shared + (folder / file).read_text())["views"].items()
    }


def _flattened(columns: dict[str, Any]) -> dict[str, str]:
    groups = (value if isinstance(value, dict) else {key: value} for key, value in columns.items())
    return {name: comment for group in groups for name, comment in group.items()}


def _define_view(raw: psycopg.Connection[Any], name: str, view: dict[str, Any]) -> None:
    # Replaced, never dropped: analysts' own views may depend on it. Postgres then refuses any
    # change but a new last column, which is the promise that the views make.
    target = sql.Identifier("results", name)
    columns = sql.SQL(", ").join(
        sql.SQL("{} AS {}").format(
            sql.SQL(view.get("computed", {}).get(column, f"t.{column}")), sql.Identifier(column)
        )
        for column in view["columns"]
    )
    definition = sql.SQL("CREATE OR REPLACE VIEW {} AS SELECT {} FROM {}")
    raw.execute(definition.format(target, columns, sql.SQL(view["from"])))
    raw.execute(sql.SQL("COMMENT ON VIEW {} IS {}").format(target, view["grain"]))
    for column, comment in view["columns"].items():
        described = sql.Identifier("results", name, column)
        raw.execute(sql.SQL("COMMENT ON COLUMN {} IS {}").format(described, comment))
