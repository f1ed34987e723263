"""The warehouse for commands that need no Airflow."""

import os

from cotenant.stack.state import ANALYST_ROLE


def warehouse_url(role: str = ANALYST_ROLE) -> str:
    """The one that `COTENANT_WAREHOUSE_URL` names, or else the embedded one, started if need be."""
    if named := os.environ.get("COTENANT_WAREHOUSE_URL"):
        return named
    from cotenant.stack.lifecycle import running_warehouse

    return running_warehouse().database_url(role)
