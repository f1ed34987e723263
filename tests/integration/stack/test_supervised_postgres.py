"""Postgres under its supervisor: killed, and held up by a forgotten transaction."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import psycopg
import pytest

from cotenant.stack.lifecycle import start_warehouse
from cotenant.stack.postgres import accepts_connections
from cotenant.stack.services import POSTGRES, daemon
from cotenant.stack.state import ANALYST_ROLE, SUPERUSER, WAREHOUSE_ROLE
from cotenant.stack.supervisor.postgres import end_idle_blockers
from tests.support.real_stack import eventually
from tests.support.traces import survivors


def connect(state, role, **options):
    return closing(psycopg.connect(state.database_url(role), **options))


def test_a_killed_postmaster_comes_back_with_its_data_despite_a_busy_backend(state):
    with connect(state, WAREHOUSE_ROLE) as database:
        database.execute("CREATE TABLE store.kept AS SELECT 7")
        database.commit()
        # A connection that is busy does not notice that its server has died.
        database.pgconn.send_query(b"SELECT count(*) FROM (SELECT generate_series(1, 1e11)) many")
        postmaster = psutil.Process(daemon(POSTGRES).restarts().service_pid)
        old = [postmaster, *postmaster.children()]
        postmaster.kill()
        eventually(lambda: not survivors(old) and accepts_connections(state), 120, 0.1)
    with connect(state, WAREHOUSE_ROLE) as database:
        assert database.execute("SELECT * FROM store.kept").fetchall() == [(7,)]


def test_an_idle_transaction_is_ended_only_when_it_is_old_and_in_the_way(state):
    with (
        connect(state, SUPERUSER, autocommit=True) as admin,
        connect(state, ANALYST_ROLE) as harmless,
        connect(state, WAREHOUSE_ROLE) as holder,
        connect(state, WAREHOUSE_ROLE) as waiter,
    ):
        harmless.execute("SELECT FROM results.points")
        holder.execute("SELECT pg_advisory_xact_lock(1)")
        assert end_idle_blockers(admin, idle_s=0) == []
        waiter.pgconn.send_query(b"SELECT pg_advisory_xact_lock(1)")
        waits = "SELECT FROM pg_locks WHERE NOT granted"
        eventually(lambda: admin.execute(waits).rowcount, 120, 0.05)
        assert end_idle_blockers(admin, idle_s=3600) == []
        assert end_idle_blockers(admin, idle_s=0) == [(holder.info.backend_pid, WAREHOUSE_ROLE)]
        assert harmless.execute("SELECT 1").fetchone() == (1,)


@pytest.mark.long
def test_a_notebooks_open_transaction_does_not_hold_up_the_migration_at_up(state):
    with ThreadPoolExecutor() as pool, connect(state, ANALYST_ROLE) as notebook:
        notebook.execute("SELECT FROM results.points")
        pool.submit(start_warehouse, state).result(timeout=300)
        assert (
            f"Ended session {notebook.info.backend_pid} of analyst"
            in daemon(POSTGRES).log.read_text()
        )
