"""Creates extra databases in the tests' Postgres."""

from uuid import uuid4

import psycopg

from cotenant.stack.state import SUPERUSER, WAREHOUSE_ROLE


def new_database(state):
    """Create an empty database next to the warehouse, and return its owner's URL."""
    name = f"other_{uuid4().hex}"
    with psycopg.connect(state.database_url(SUPERUSER), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} OWNER {WAREHOUSE_ROLE}")
    return f"{state.database_url(WAREHOUSE_ROLE).rpartition('/')[0]}/{name}"
