"""Fixtures that give each test module a real Postgres, started as `cotenant up` starts it."""

import subprocess
from contextlib import contextmanager
from uuid import uuid4

import pytest

from cotenant.stack.lifecycle import start_warehouse
from cotenant.stack.postgres import stop_postgres
from cotenant.stack.state import ANALYST_ROLE, WAREHOUSE_ROLE, StackState
from cotenant.warehouse.connection import engine_at
from tests.support.stored_run import StoredAttempt, rows_at


@contextmanager
def warehouse_in(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COTENANT_HOME", str(home))
        state = StackState.load() or StackState()
        state.postgres_port = 0
        try:
            start_warehouse(state)
            yield state
        finally:
            stop_postgres()


@pytest.fixture(scope="session")
def unused_home(tmp_path_factory):
    """A home with an empty warehouse. Copying it is quicker than migrating one for each module."""
    with warehouse_in(home := tmp_path_factory.mktemp("unused")):
        pass
    return home


@pytest.fixture(scope="module")
def state(unused_home, tmp_path_factory):
    home = tmp_path_factory.mktemp("a home")
    # Unlike shutil, cp keeps the owner: under root, the data belongs to the user `nobody`.
    subprocess.run(["cp", "-a", f"{unused_home}/.", home], check=True)
    with warehouse_in(home) as state:
        yield state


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
def command_warehouse(state):
    """Start the warehouse that `cotenant` uses. Tests that need none override this fixture."""


@pytest.fixture
def cotenant(cotenant, command_warehouse):
    """The command, on this module's warehouse."""
    return cotenant
