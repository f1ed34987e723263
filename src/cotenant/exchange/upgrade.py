"""Upgrades a warehouse's schema, then recomputes the verdicts made under older rules."""

from collections.abc import Sequence

import psycopg
from alembic.util import CommandError
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from cotenant.common.errors import CotenantError, InputError
from cotenant.study.store.judging import judge_outdated
from cotenant.warehouse.connection import checked_address, engine_at
from cotenant.warehouse.schema import allow_reading, upgrade_schema


def migrate(engine: Engine) -> None:
    """Bring a warehouse up to date. It is safe to repeat, or to run twice at once."""
    upgrade_schema(engine)
    judge_outdated(engine)


def migrate_external(url: str, readers: Sequence[str]) -> str:
    """Upgrade the warehouse at a user's URL, and return the database's name.

    Each role in `readers` may then read the views. No error shows the URL's password.
    """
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
