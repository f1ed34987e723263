"""A real Postgres, started as `cotenant up` starts it."""

import sys
from uuid import uuid4

import pytest

from cotenant.cli.main import main
from cotenant.stack.lifecycle import start_warehouse
from cotenant.stack.postgres import stop_postgres
from cotenant.stack.state import ANALYST_ROLE, WAREHOUSE_ROLE, StackState
from cotenant.warehouse.connection import engine_at
from tests.support.stored_run import StoredAttempt, rows_at


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COTENANT_HOME", str(tmp_path_factory.mktemp("a home")))
        state = StackState(postgres_port=0)
        try:
            start_warehouse(state)
            yield state
        finally:
            stop_postgres()


@pytest.fixture
def engine(state):
    return engine_at(state.database_url(WAREHOUSE_ROLE))


@pytest.fixture
def analyst(state):
    return state.database_url(ANALYST_ROLE)


@pytest.fixture
def rows(analyst):
    return rows_at(analyst)


@pytest.fixture
def attempt(engine):
    return StoredAttempt(engine, uuid4())


@pytest.fixture
def cotenant(monkeypatch, capsys, state):
    """The command, on this module's warehouse. Gives its exit code, output and messages."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["cotenant", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    return call
