"""Connections to the warehouse, and patience with one that is restarting.

Postgres's advisory locks, listed in one place so that no two share a number.
"""

import re
from collections.abc import Callable
from enum import IntEnum, unique
from typing import Any

import psycopg
import tenacity
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import Connection, Engine, NullPool, create_engine, func, select
from sqlalchemy.exc import OperationalError

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.retry import with_retry

WAREHOUSE_CONN_ID = "cotenant_warehouse"

# For a write that is safe to repeat, and that holds a result which would otherwise be lost.
retry_on_disconnect = tenacity.retry(
    retry=tenacity.retry_if_exception_type((OperationalError, psycopg.OperationalError)),
    stop=tenacity.stop_after_attempt(2),
    reraise=True,
)


def engine_from(connect: Callable[[], Any], retry_timeout_s: float = 0) -> Engine:
    """No pool: minutes may pass between writes, and a fresh connection cannot be stale."""

    # Without parameters: SQLAlchemy looks at a creator's signature, and would pass it a record.
    def connect_patiently() -> Any:
        return with_retry(connect, psycopg.OperationalError, retry_timeout_s)()

    return create_engine("postgresql+psycopg://", creator=connect_patiently, poolclass=NullPool)


def engine_at(url: str) -> Engine:
    return engine_from(lambda: psycopg.connect(url))


@unique
class Lock(IntEnum):
    MIGRATION = 0xC07E
    JUDGING = 0xC07F
    IMPORT = 0xC080
    SPLITTING = 0xC081

    def hold(self, connection: Connection) -> None:
        """Until its transaction ends."""
        connection.execute(select(func.pg_advisory_xact_lock(self.value)))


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


def owners_engine(url: str) -> Engine:
    address = checked_address(url)
    try:
        with psycopg.connect(address) as connection:
            connection.execute("SELECT FROM store.simulations LIMIT 0")
    except psycopg.errors.InsufficientPrivilege:
        raise InputError("this needs the warehouse's owner in COTENANT_WAREHOUSE_URL") from None
    except psycopg.errors.UndefinedTable:
        raise CotenantError(
            "The warehouse is of an earlier version. Upgrade it with `migrate`, or if it is the "
            "embedded one with `down` and `up`."
        ) from None
    except psycopg.Error as error:
        raise CotenantError(f"Cannot reach the warehouse: {error}") from None
    return engine_at(address)
