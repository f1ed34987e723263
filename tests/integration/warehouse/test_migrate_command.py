"""`cotenant migrate`, on a database that the stack has not set up."""

import sys
from uuid import uuid4

import psycopg
import pytest

from cotenant.cli.main import main
from cotenant.stack.state import ANALYST_ROLE, SUPERUSER, WAREHOUSE_ROLE
from cotenant.warehouse.schema import view_definitions
from tests.support.stored_run import rows_at

PASSWORD = "s3cretw0rd"


@pytest.fixture
def migrate(monkeypatch, capsys, state):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["cotenant", "migrate", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        messages = "".join(capsys.readouterr())
        assert not any(
            secret in messages for secret in (PASSWORD, *state.database_passwords.values())
        )
        return ended.value.code, messages

    return call


@pytest.fixture
def url_as(state):
    name = f"own_{uuid4().hex}"
    with psycopg.connect(state.database_url(SUPERUSER), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} OWNER {WAREHOUSE_ROLE}")
    return lambda role: f"{state.database_url(role).rpartition('/')[0]}/{name}"


def test_migrate_creates_the_views_lets_a_role_read_them_and_can_be_repeated(
    migrate, url_as, monkeypatch
):
    owner, rows = url_as(WAREHOUSE_ROLE), rows_at(url_as(ANALYST_ROLE))
    readable = "SELECT table_name FROM information_schema.tables WHERE table_schema = ANY(%s)"
    assert migrate("--url", owner.replace("postgresql:", "postgresql+psycopg2:"))[0] == 0
    assert rows(readable, ["results", "store"]) == []
    monkeypatch.setenv("COTENANT_WAREHOUSE_URL", owner)
    assert migrate("--reader", ANALYST_ROLE)[0] == 0
    found = {row["table_name"] for row in rows(readable, ["results", "store"])}
    assert found == set(view_definitions())


@pytest.mark.parametrize("role", ["nobody", "public"])
def test_an_unknown_reader_is_refused_before_anything_changes(migrate, url_as, role):
    code, messages = migrate("--url", url_as(WAREHOUSE_ROLE), "--reader", role)
    assert (code, f"no role '{role}'" in messages) == (2, True)
    assert rows_at(url_as(WAREHOUSE_ROLE))("SELECT to_regnamespace('store') AS s") == [{"s": None}]


@pytest.mark.parametrize("role", [ANALYST_ROLE, "airflow"])
def test_a_role_that_does_not_own_the_database_is_told_so(migrate, url_as, role):
    code, messages = migrate("--url", url_as(role))
    assert (code, "connect as its owner" in messages) == (2, True)


def test_a_warehouse_from_a_newer_version_is_left_alone(migrate, url_as):
    migrate("--url", url_as(WAREHOUSE_ROLE))
    with psycopg.connect(url_as(WAREHOUSE_ROLE)) as owner:
        owner.execute("UPDATE store.alembic_version SET version_num = '9999'")
    code, messages = migrate("--url", url_as(WAREHOUSE_ROLE))
    assert (code, "newer cotenant" in messages) == (1, True)


def test_a_wrong_password_is_reported_and_not_shown(migrate, state):
    url = f"postgresql://cotenant:{PASSWORD}@127.0.0.1:{state.postgres_port}/cotenant"
    code, messages = migrate("--url", url)
    assert (code, "password authentication failed" in messages) == (1, True)


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:{password}@{server}/db",
        "postgresql://me:{password}@{server}",
        "postgresql://me:x@{password}@{server}/db",
        "postgresql://127.0.0.1:{password}/x@{server}/db",
        "postgresql://me:%zz{password}@{server}/db",
        "postgresql://me:{password}@{server}/db?unknown=1",
    ],
)
def test_a_malformed_url_is_refused_and_not_shown(migrate, state, url):
    server = f"127.0.0.1:{state.postgres_port}"
    code, messages = migrate("--url", url.format(password=PASSWORD, server=server))
    assert (code, "the URL must read" in messages) == (2, True)


@pytest.mark.parametrize("arguments", [[], [f"postgresql://me:{PASSWORD}@127.0.0.1/db"]])
def test_without_a_url_the_error_names_the_option_and_the_variable(migrate, arguments):
    code, messages = migrate(*arguments)
    assert (code, "--url" in messages and "COTENANT_WAREHOUSE_URL" in messages) == (2, True)
