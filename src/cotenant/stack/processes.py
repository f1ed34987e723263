"""Starting, watching and stopping the stack's processes."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from cotenant.errors import CotenantError
from cotenant.stack.ports import free_port as free_port  # Released from here.
from cotenant.stack.private_files import write_private as write_private  # Released from here.

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Daemon:
    """A process that outlives the command that started it. Its pid and log are in `folder`."""

    name: str
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    @property
    def _pid_file(self) -> Path:
        return self.folder / f"{self.name}.pid"

    def start(
        self, command: Command, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
    ) -> None:
        self.stop()
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            child = subprocess.Popen(
                command,
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The log marks the daemon's forks as its own, even if they redirect their output.
                pass_fds=[*pass_fds, log.fileno()],
                start_new_session=True,
            )
        identity = {"pid": child.pid, "boot": _boot_id(), "started": _start_ticks(child.pid)}
        self._pid_file.write_text(json.dumps(identity))

    def pid(self) -> int | None:
        """The process id while the daemon is alive."""
        leader = self._session_id()
        return leader if leader is not None and _is_alive(leader) else None

    def wait_until(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not is_ready():
            if self.pid() is None:
                raise self._failure("stopped while starting")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout_s:.0f} s")
            time.sleep(0.25)

    def stop(self, first_signal: int = signal.SIGTERM, grace_s: float = 5) -> None:
        """Ends the daemon and all that it started, even if the daemon itself has died."""
        # Listed first: once a parent is gone, its children can no longer be traced to it.
        family = self._family()
        if pid := self.pid():
            os.kill(pid, first_signal)
            _wait_for_exit(family, grace_s)
        family |= self._family()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if not _wait_for_exit(family, 10):
            raise self._failure("could not be stopped")
        self._pid_file.unlink(missing_ok=True)

    def _session_id(self) -> int | None:
        """The recorded pid, unless a reboot or another process has since taken that number."""
        try:
            recorded = json.loads(self._pid_file.read_text())
            pid, boot, started = int(recorded["pid"]), recorded["boot"], recorded["started"]
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
            return None
        return pid if boot == _boot_id() and _start_ticks(pid) in (started, None) else None

    def _family(self) -> set[psutil.Process]:
        """Those that write to its log, those in its session, and the descendants of both."""
        log, session = str(self.log.resolve()), self._session_id()
        pids = psutil.pids()
        # Postgres gives each connection a session of its own.
        members = {pid for pid in pids if _open_file(Path(f"/proc/{pid}/fd/2")) == log}
        in_session = {pid for pid in pids if session and _session_of(pid) == session}
        # The number of a session that has ended may since have gone to somebody else's.
        if session in in_session or any(log in _open_files(pid) for pid in in_session):
            members |= in_session
        family: set[psutil.Process] = set()
        for pid in members:
            with contextlib.suppress(psutil.Error):
                member = psutil.Process(pid)
                family |= {member, *member.children(recursive=True)}
        return family

    def _failure(self, what: str) -> CotenantError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        return CotenantError(f"{self.name} {what}. The end of {self.log}:\n{tail}")


def run_checked(
    command: Command, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    """Runs a command to its end and returns its output; a failure carries the output's end."""
    try:
        done = subprocess.run(
            command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    except FileNotFoundError as error:
        raise CotenantError(f"{command[0]} is needed, but is not installed") from error
    if done.returncode != 0:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-15:])
        raise CotenantError(f"{Path(command[0]).name} exited with {done.returncode}:\n{tail}")
    return done.stdout


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _open_file(descriptor: Path) -> str | None:
    try:
        return str(descriptor.readlink())
    except OSError:
        return None


def _open_files(pid: int) -> set[str | None]:
    try:
        return {_open_file(descriptor) for descriptor in Path(f"/proc/{pid}/fd").iterdir()}
    except OSError:
        return set()


def _stat_fields(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def _start_ticks(pid: int) -> str | None:
    # Ticks since boot, because psutil's start time moves when the clock is set.
    fields = _stat_fields(pid)
    return fields[19] if fields else None


def _is_alive(pid: int) -> bool:
    fields = _stat_fields(pid)
    return bool(fields) and fields[0] != "Z"


def _wait_for_exit(processes: set[psutil.Process], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while any(process.is_running() and _is_alive(process.pid) for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
