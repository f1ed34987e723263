"""The warehouse's private tables, which only its owner may touch."""

import psycopg
from sqlalchemy import Engine

from cotenant.common.errors import CotenantError, InputError
from cotenant.warehouse.connection import checked_address, engine_at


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
