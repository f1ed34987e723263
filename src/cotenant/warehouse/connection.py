"""Connections to the warehouse, and patience with one that is restarting.

Postgres's advisory locks, listed in one place so that no two share a number.
"""

from collections.abc import Callable
from enum import IntEnum, unique
from typing import Any

import psycopg
import tenacity
from sqlalchemy import Connection, Engine, NullPool, create_engine, func, select
from sqlalchemy.exc import OperationalError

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
