"""Migrates a warehouse that the user names. No message from here holds its password."""

import re
from collections.abc import Sequence

import psycopg
from alembic.util import CommandError
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction
from sqlalchemy.exc import DBAPIError

from cotenant.errors import CotenantError, InputError
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.schema import allow_reading, migrate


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


def checked_address(url: str) -> str:
    malformed = InputError(
        "the URL must read postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any special "
        "character in the password percent-encoded (@ as %40, / as %2F, % as %25)"
    )
    # Airflow's users are used to SQLAlchemy's spelling, with the driver's name.
    plain, found = re.subn(r"^postgres(ql)?(\+\w+)?://", "postgresql://", url.strip())
    try:
        parts = {key: str(value) for key, value in conninfo_to_dict(plain).items()}
    except (psycopg.Error, UnicodeError):
        raise malformed from None  # libpq's own message quotes the URL.
    # A bare @ or / shifts a part of the password into these, which a failure to connect prints.
    host, port, database = (parts.get(key, "") for key in ("host", "port", "dbname"))
    if not (found and database and re.fullmatch(r"[\d,]*", port)) or "@" in host + database:
        raise malformed
    return make_conninfo(**{"connect_timeout": "10"} | parts)
