"""The warehouse for commands that need no Airflow."""

import os
from uuid import UUID

from cotenant.exchange.importers import published
from cotenant.stack.lifecycle import running_warehouse
from cotenant.stack.state import ANALYST_ROLE, WAREHOUSE_ROLE
from cotenant.warehouse.connection import owners_engine
from cotenant.warehouse.reading import find_subject


def warehouse_url(role: str = ANALYST_ROLE) -> str:
    """The one that `COTENANT_WAREHOUSE_URL` names, or else the embedded one, started if need be."""
    if named := os.environ.get("COTENANT_WAREHOUSE_URL"):
        return named
    return running_warehouse().database_url(role)


def find_or_import(url: str, subject: str | None) -> UUID:
    """A published study is imported when it is named."""
    if subject in published.names():
        return published.import_published(owners_engine(warehouse_url(WAREHOUSE_ROLE)), subject)
    return find_subject(url, subject)
