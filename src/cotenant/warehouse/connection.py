"""Connections to the warehouse."""

from collections.abc import Callable
from typing import Any

import psycopg
from sqlalchemy import Engine, NullPool, create_engine

WAREHOUSE_CONN_ID = "cotenant_warehouse"


def engine_from(connect: Callable[[], Any]) -> Engine:
    """No pool: minutes may pass between writes, and a fresh connection cannot be stale."""
    return create_engine("postgresql+psycopg://", creator=connect, poolclass=NullPool)


def engine_at(url: str) -> Engine:
    return engine_from(lambda: psycopg.connect(url))
