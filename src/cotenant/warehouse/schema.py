"""Creates and upgrades the schemas: Alembic's migrations for the tables, then the views."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import psycopg
import yaml
from alembic import command
from alembic.config import Config
from psycopg import sql
from sqlalchemy import Connection, Engine

from cotenant.warehouse import formulas
from cotenant.warehouse.connection import Lock, driver_connection

# The files in `views/`, in the order of creation: a view may select from any earlier one.
_VIEW_FILES = (
    *("runs", "points", "capacities", "records", "faults", "imports", "judgements"),
    *("services", "simulations", "node_jobs", "power", "probes"),
)


def _alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "cotenant.warehouse:migrations")
    return config


def is_known_revision(revision: str) -> bool:
    """Tell whether this version of cotenant has the migration `revision`, such as "0014"."""
    versions = files(__package__) / "migrations" / "versions"
    return any(file.name.startswith(f"{revision}_") for file in versions.iterdir())


def upgrade_schema(engine: Engine) -> None:
    """Apply all migrations and redefine all views, in one transaction.

    It is safe to repeat, or to run twice at once. Call `cotenant.exchange.upgrade.migrate` instead,
    which also brings the derived tables up to date.
    """
    with engine.begin() as connection:
        Lock.MIGRATION.hold(connection)
        raw = driver_connection(connection)
        raw.execute("CREATE SCHEMA IF NOT EXISTS store; CREATE SCHEMA IF NOT EXISTS results")
        command.upgrade(_alembic_config(connection), "head")
        for name, view in view_definitions().items():
            _define_view(raw, name, view)


def allow_reading(engine: Engine, role: str) -> None:
    """Let an existing role read the views, and nothing else."""
    with engine.begin() as connection:
        grants = (
            "GRANT USAGE ON SCHEMA results TO {0}; "
            "GRANT SELECT ON ALL TABLES IN SCHEMA results TO {0}"
        )
        driver_connection(connection).execute(sql.SQL(grants).format(sql.Identifier(role)))


@cache
def view_definitions() -> dict[str, Any]:
    """Return each view's definition by name, in the form that `views/shared.yaml` describes."""
    folder = files(__package__) / "views"
    shared = (folder / "shared.yaml").read_text()
    texts = (shared + (folder / f"{name}.yaml").read_text() for name in _VIEW_FILES)
    return {
        name: view | {"columns": _flattened(view["columns"])}
        for text in texts
        for name, view in yaml.safe_load(text)["views"].items()
    }


def _flattened(columns: dict[str, Any]) -> dict[str, str]:
    """Return each column's comment by name, with nested groups of shared columns flattened."""
    groups = (value if isinstance(value, dict) else {key: value} for key, value in columns.items())
    return {name: comment for group in groups for name, comment in group.items()}


def _with_formulas(text: str) -> sql.SQL:
    """Return a view's SQL with each `{{ ... }}` filled in from `formulas`."""
    if "{{" in text:
        text = jinja2.Template(text, undefined=jinja2.StrictUndefined).render(vars(formulas))
    return sql.SQL(text)


def _define_view(raw: psycopg.Connection[Any], name: str, view: dict[str, Any]) -> None:
    """Create or replace a view, with the comments on it and on its columns."""
    # A view is never dropped, because analysts' own views may depend on it. When it is replaced,
    # Postgres allows no change to its columns but a new last one, which is what we promise users.
    target = sql.Identifier("results", name)
    columns = sql.SQL(", ").join(
        sql.SQL("{} AS {}").format(
            _with_formulas(view.get("computed", {}).get(column, f"t.{column}")),
            sql.Identifier(column),
        )
        for column in view["columns"]
    )
    definition = sql.SQL("CREATE OR REPLACE VIEW {} AS SELECT {} FROM {}")
    raw.execute(definition.format(target, columns, _with_formulas(view["from"])))
    raw.execute(sql.SQL("COMMENT ON VIEW {} IS {}").format(target, view["grain"]))
    for column, comment in view["columns"].items():
        described = sql.Identifier("results", name, column)
        raw.execute(sql.SQL("COMMENT ON COLUMN {} IS {}").format(described, comment))
