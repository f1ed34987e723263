"""Postgres under its keeper."""

from pathlib import Path

from psycopg import pq

from cotenant.stack.kept_service import KeptService, Problem

_SILENCE_LIMIT_S = 30


class KeptPostgres(KeptService):
    def prepare(self) -> list[str]:
        # No server of this home runs, so a lock file is a crash's. Its pid may be anyone's by now.
        data = Path(self.command[self.command.index("-D") + 1])
        (data / "postmaster.pid").unlink(missing_ok=True)
        return self.command

    def problem(self) -> Problem | None:
        """Ask without logging in. A server that is recovering from a crash answers too."""
        [port] = (each.partition("=")[2] for each in self.command if each.startswith("--port="))
        address = f"host=127.0.0.1 port={port} user=postgres connect_timeout=5 sslmode=disable"
        if pq.PGconn.ping(address.encode()) == pq.Ping.NO_RESPONSE:
            return Problem("it does not answer", _SILENCE_LIMIT_S)
        return None
