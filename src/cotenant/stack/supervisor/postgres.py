"""The health check of the embedded Postgres."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import psycopg
from psycopg import pq

from cotenant.stack.processes import Daemon
from cotenant.stack.state import SUPERUSER, StackState
from cotenant.stack.supervisor.service import Problem, Service, log

_SILENCE_LIMIT_S = 30
_IDLE_BLOCKER_LIMIT_S = 30
_END_IDLE_BLOCKERS = """
    SELECT pid, usename, pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE state LIKE 'idle in transaction%%' AND state_change < now() - %s * interval '1 s'
        AND pid IN (
            SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks WHERE NOT granted
        )
"""


class PostgresService(Service):
    """Tells a supervisor how to start and check Postgres, which is healthy while it answers pings.

    The check also ends sessions whose idle transaction blocks another session.
    """

    def __init__(self, daemon: Daemon, command: list[str]) -> None:
        super().__init__(daemon, command)
        os.environ["COTENANT_HOME"] = str(daemon.folder.parent)

    def prepare(self) -> list[str]:
        # No server of this home runs, so a lock file was left by a crash. Its pid may be anyone's
        # by now.
        data = Path(self.command[self.command.index("-D") + 1])
        (data / "postmaster.pid").unlink(missing_ok=True)
        return self.command

    def problem(self) -> Problem | None:
        """Return a problem if Postgres does not answer a ping, or else None.

        The ping needs no login, so a server that is recovering from a crash answers too. This also
        ends idle sessions that block others.
        """
        [port] = (each.partition("=")[2] for each in self.command if each.startswith("--port="))
        address = f"host=127.0.0.1 port={port} user=postgres connect_timeout=5 sslmode=disable"
        if pq.PGconn.ping(address.encode()) == pq.Ping.NO_RESPONSE:
            return Problem("it does not answer", _SILENCE_LIMIT_S)
        # Log in only while a backend shows that it waits, since a login costs time on measured
        # cores.
        if self._has_waiting_backend():
            with suppress(psycopg.OperationalError):
                self._free_locks()
        return None

    def _has_waiting_backend(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            backends = psutil.Process(self.daemon.restarts().service_pid).children()
            return any(" ".join(each.cmdline()).strip().endswith(" waiting") for each in backends)
        return False

    def _free_locks(self) -> None:
        if state := StackState.load():
            with psycopg.connect(state.database_url(SUPERUSER), connect_timeout=5) as admin:
                for pid, role in end_idle_blockers(admin):
                    log(f"Ended session {pid} of {role}, whose idle transaction held a lock.")


def end_idle_blockers(
    admin: psycopg.Connection[Any], idle_s: float = _IDLE_BLOCKER_LIMIT_S
) -> list[tuple[int, str]]:
    """End each Postgres session that blocks another and has idled in a transaction for `idle_s`.

    Return the PID and role of each. A notebook's forgotten transaction would otherwise hold up a
    migration or a task for good. One that blocks nobody stays, since a long export idles between
    its reads too.
    """
    return [(pid, role) for pid, role, _ in admin.execute(_END_IDLE_BLOCKERS, [idle_s])]
