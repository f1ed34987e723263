"""Process 1's duties: it starts the node's daemons, reaps orphans and notices a death."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from cotenant.errors import CotenantError


class Supervisor:
    def __init__(self, logs: Path, env: Mapping[str, str]) -> None:
        self._logs = logs
        self._env = env
        self._daemons: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, command: Sequence[str]) -> None:
        name = command[0]
        self._logs.mkdir(exist_ok=True)
        with self._log(name).open("wb") as log:
            daemon = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        self._daemons[daemon.pid] = (name, daemon)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Has no time limit, because whoever started the node keeps one."""
        while not is_ready():
            for name, daemon in self._daemons.values():
                if daemon.poll() is not None:
                    raise self._death(name, daemon.returncode)
            time.sleep(0.1)

    def watch(self) -> NoReturn:
        """Fails when any daemon ends: half a node would only spoil measurements."""
        while True:
            pid, status = os.wait()
            if pid in self._daemons:
                raise self._death(self._daemons[pid][0], os.waitstatus_to_exitcode(status))

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _death(self, name: str, code: int) -> CotenantError:
        lines = self._log(name).read_text(errors="replace").splitlines()[-8:]
        tail = "\n".join(line[:400] for line in lines)
        return CotenantError(f"{name} exited with {code}. The end of {self._log(name)}:\n{tail}")
