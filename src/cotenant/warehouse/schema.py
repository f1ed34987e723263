"""Brings a database up to date: migrations for the tables, then the views over them.

Migrates a warehouse that the user names. No message from here holds its password.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import psycopg
import yaml
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from psycopg import sql
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from cotenant.common.errors import CotenantError, InputError
from cotenant.study.store.judging import judge_outdated
from cotenant.warehouse.bulk import driver_connection
from cotenant.warehouse.connection import Lock, checked_address, engine_at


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


def migrate(engine: Engine) -> None:
    upgrade_schema(engine)
    judge_outdated(engine)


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


def migrate_external(url: str, readers: Sequence[str]) -> str:
    """Returns the database's name."""
    address = checked_address(url)
    try:
        connection = psycopg.connect(address)
    except psycopg.Error as error:
        raise CotenantError(f"Cannot reach the warehouse: {error}") from None
    with connection:
        database, user = connection.info.dbname, connection.info.user
        roles = {row[0] for row in connection.execute("SELECT rolname FROM pg_roles")}
    if absent := [role for role in readers if role not in roles]:
        raise InputError(f"there is no role {absent[0]!r}; make it with CREATE ROLE first")
    engine = engine_at(address)
    try:
        migrate(engine)
        for role in readers:
            allow_reading(engine, role)
    except CommandError as error:
        raise CotenantError(f"Was {database} migrated by a newer cotenant? {error}") from None
    except (psycopg.Error, DBAPIError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        if isinstance(cause, InsufficientPrivilege | ReadOnlySqlTransaction):
            raise InputError(
                f"the role {user} cannot change {database}; connect as its owner ({cause})"
            ) from None
        raise CotenantError(f"Could not migrate {database}: {cause}") from None
    return database
