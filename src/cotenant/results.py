"""The public Python interface to the warehouse, which returns pandas frames.

It reads the embedded warehouse, unless `url` or `COTENANT_WAREHOUSE_URL` names another.
"""

from collections.abc import Mapping, Sequence
from uuid import UUID

import pandas as pd

from cotenant.common.validation import match_name
from cotenant.stack.services import analyst_url
from cotenant.warehouse.reading import ask
from cotenant.warehouse.schema import view_definitions

__all__ = ["query", "view"]


def query(
    sql: str,
    params: Sequence[object] | Mapping[str, object] | None = None,
    *,
    url: str | None = None,
) -> pd.DataFrame:
    """Run a read-only SQL query and return its rows. Write `%s` or `%(name)s` for each param."""
    columns, rows = ask(url or analyst_url(), sql, params)
    as_text = [[str(value) if isinstance(value, UUID) else value for value in row] for row in rows]
    return pd.DataFrame(as_text, columns=columns)


def view(name: str, *, url: str | None = None, **equal_to: object) -> pd.DataFrame:
    """Return the rows of a view of the schema `results` whose columns equal the given values.

    For example, `view("points", mode="cpu_quota")`. A value of None matches NULL.
    """
    views = view_definitions()
    name = match_name("view", name, views)
    columns = [match_name("column", column, views[name]["columns"]) for column in equal_to]
    conditions = [
        f"{column} IS NULL" if value is None else f"{column} = %s"
        for column, value in zip(columns, equal_to.values(), strict=True)
    ]
    values = [value for value in equal_to.values() if value is not None]
    return query(
        f"SELECT * FROM results.{name} WHERE {' AND '.join(conditions) or 'true'}", values, url=url
    )
