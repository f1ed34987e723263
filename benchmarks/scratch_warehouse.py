"""Starts the embedded Postgres, with its usual settings, in a home that is removed afterwards."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator

import psycopg

from cotenant.stack.lifecycle import start_warehouse
from cotenant.stack.postgres import stop_postgres
from cotenant.stack.state import StackState


@contextlib.contextmanager
def scratch_warehouse() -> Iterator[StackState]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory(prefix="cotenant-bench-") as home:
        os.environ["COTENANT_HOME"] = home
        os.environ.pop("COTENANT_WAREHOUSE_URL", None)
        state = StackState(postgres_port=0)
        try:
            start_warehouse(state)
            yield state
        finally:
            stop_postgres()


def execute(url: str, *statements: str) -> None:
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement.encode())
