"""One of Airflow's services under its keeper, on the embedded stack or in Compose."""

import contextlib
import os

import psycopg

from cotenant.stack.processes import Daemon
from cotenant.stack.supervisor.airflow import AirflowChecks
from cotenant.stack.supervisor.service import KeptService, Problem


class KeptAirflowService(KeptService):
    def __init__(self, daemon: Daemon, command: list[str]) -> None:
        super().__init__(daemon, command)
        self._checks = AirflowChecks.from_environment(os.environ)

    def can_start(self) -> bool:
        """Wait for Postgres, so that its outage does not lengthen the pause between starts."""
        return self._checks.has_database()

    def prepare(self) -> list[str]:
        # If this fails, Airflow finds out by itself when the job's heartbeat is 30 s old.
        with contextlib.suppress(psycopg.Error):
            self._checks.close_dead_jobs(self.daemon.name)
        return self.command

    def problem(self) -> Problem | None:
        return self._checks.problem(self.daemon.name)
