"""Runs a service, and starts it again when it dies or hangs, since a study runs overnight.

Run as `python -m cotenant.stack.keeper NAME FOLDER COMMAND...`, where the name and the folder are
those of the service's `Daemon`.
"""

import contextlib
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil

from cotenant.stack import revival
from cotenant.stack.processes import Daemon, Restarts
from cotenant.stack.supervisor.service import KeptService, Problem, is_busy, is_frozen, log

_TICK_S = 0.25
_CHECK_EVERY_S = 5.0
_FROZEN_LIMIT_S = 12.0
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
# After a life of this length, the next pause is the shortest again.
_STABLE_S = 60.0
# A service that is at work, or waits for a core or the disk, gets this many times the time.
_PATIENCE_WHILE_BUSY = 10
_AIRFLOW = "cotenant.stack.kept_airflow:KeptAirflowService"
# Imported by name, so that each keeper loads only its own service's libraries.
_KINDS = {
    "postgres": "cotenant.stack.kept_postgres:KeptPostgres",
    "node": "cotenant.stack.node.kept_node:KeptNode",
    **dict.fromkeys(("api-server", "scheduler", "dag-processor", "triggerer"), _AIRFLOW),
}


class _ToldToStop(BaseException):
    """Carries the signal that the keeper got, which it passes on to its service."""


def pause_after(deaths_in_a_row: int) -> float:
    """Return the seconds to wait before the next start, which double with each early death."""
    return float(min(_FIRST_PAUSE_S * 2 ** min(deaths_in_a_row - 1, 16), _LONGEST_PAUSE_S))


class Keeper:
    def __init__(self, daemon: Daemon, service: KeptService) -> None:
        self._daemon, self._service = daemon, service
        self._frozen_since: dict[psutil.Process, float] = {}

    def keep(self) -> None:
        """Run the service again and again, until a signal comes or its folder is deleted."""
        restarts = Restarts()
        while self._daemon.folder.is_dir():
            started = time.monotonic()
            try:
                cause = self._run_once(restarts)
            except Exception as error:  # noqa: BLE001 - a full disk, say, may be mended later.
                cause = f"could not be started: {error}"
            restarts = restarts.after_death(cause, time.monotonic() - started > _STABLE_S)
            self._daemon.note_restarts(restarts)
            pause_s = pause_after(restarts.in_a_row)
            log(f"{self._daemon.name} {cause}. It starts again in {pause_s:g} s.")
            with contextlib.suppress(Exception):  # The next start tries again, and reports it.
                self._daemon.end_all_but_caller()
            self._pause(pause_s)

    def _run_once(self, restarts: Restarts) -> str:
        """Start the service, and return what ended it."""
        self._daemon.end_all_but_caller()
        while not self._service.can_start():
            self._pause(1)
        # The open log, which it inherits, marks it and its forks as this daemon's.
        child = subprocess.Popen(self._service.prepare(), close_fds=False)
        try:
            self._daemon.note_restarts(restarts._replace(service_pid=child.pid))
            return self._watch(child)
        except _ToldToStop as stop:
            child.send_signal(stop.args[0])
            child.wait()
            raise
        finally:
            child.kill()
            child.wait()

    def _watch(self, child: subprocess.Popen[bytes]) -> str:
        process = psutil.Process(child.pid)
        last: Problem | None = None
        lasted_s, checked = 0.0, time.monotonic()
        while (status := _wait(child, _CHECK_EVERY_S)) is None:
            problem, now = self._check(process), time.monotonic()
            if problem and last and problem.restart_after_s == last.restart_after_s:
                is_at_work = any(map(is_busy, self._service.own_processes(process)))
                lasted_s += (now - checked) / (_PATIENCE_WHILE_BUSY if is_at_work else 1)
                if problem.restart_after_s is not None and lasted_s >= problem.restart_after_s:
                    return f"was ended, because {problem.cause}"
            else:
                lasted_s = 0
            last, checked = problem, now
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def _check(self, process: psutil.Process) -> Problem | None:
        try:
            revival.revive_if_needed(self._daemon)
            self._continue_frozen(process)
            return self._service.problem()
        except Exception as error:  # noqa: BLE001 - a check that fails must not end the service.
            log(f"{self._daemon.name} could not be checked: {error!r}")
            return None

    def _continue_frozen(self, process: psutil.Process) -> None:
        """Send SIGCONT to whatever has stayed stopped, which loses less work than a restart."""
        now = time.monotonic()
        frozen = filter(is_frozen, self._service.own_processes(process))
        self._frozen_since = {each: self._frozen_since.get(each, now) for each in frozen}
        for each, since in self._frozen_since.items():
            if now - since >= _FROZEN_LIMIT_S:
                log(f"Process {each.pid} was stopped by a signal, and is continued.")
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.resume()

    def _pause(self, seconds: float) -> None:
        for _ in range(int(seconds // _CHECK_EVERY_S)):
            time.sleep(_CHECK_EVERY_S)
            revival.revive_if_needed(self._daemon)
        time.sleep(seconds % _CHECK_EVERY_S)
        revival.revive_if_needed(self._daemon)


def _wait(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Return the exit status, or None after that time. `wait` would wake up five times as often."""
    deadline = time.monotonic() + seconds
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(_TICK_S)
    return child.returncode


def _stop(number: int, _: object) -> None:
    raise _ToldToStop(number)


def main(name: str, folder: str, *command: str) -> None:
    daemon, kind = Daemon(name, Path(folder)), KeptService
    daemon.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(_ToldToStop):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, _stop)
        if name in _KINDS:
            module, _, attribute = _KINDS[name].partition(":")
            kind = getattr(import_module(module), attribute)
        Keeper(daemon, kind(daemon, list(command))).keep()


if __name__ == "__main__":
    main(*sys.argv[1:])
