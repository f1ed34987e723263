"""Starts a keeper again that was itself killed. The keepers of a home do that for one another.

The start is left to a short-lived process, `python -m cotenant.stack.revival HOME`, so that the
new keeper is no descendant of another and does not end with it.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from cotenant.stack.processes import Daemon
from cotenant.stack.supervisor.service import log

# Airflow's first, since they have the environment that `up` gave to Airflow.
_AIRFLOW = ("api-server", "scheduler", "dag-processor", "triggerer")
_REVIVAL_LIMIT_S = 60


def revive_if_needed(caller: Daemon) -> None:
    """Start the dead keepers of the caller's home, if the caller is the first that is alive."""
    home = caller.folder.parent
    if not (home / "stack.json").exists():
        return
    daemons = _daemons(home)
    first = next((each for each in daemons if each.pid()), None)
    if first == caller and any(each.lost_launch() for each in daemons):
        with contextlib.suppress(OSError):
            subprocess.run([sys.executable, "-P", "-m", __name__, home], check=False)


def will_be_revived(daemon: Daemon) -> bool:
    """Return whether its keeper was killed, and another is alive to start that again."""
    return bool(daemon.lost_launch()) and any(map(Daemon.pid, _daemons(daemon.folder.parent)))


def await_revival(daemon: Daemon) -> None:
    if will_be_revived(daemon):
        deadline = time.monotonic() + _REVIVAL_LIMIT_S
        while not daemon.pid() and time.monotonic() < deadline:
            time.sleep(0.25)


def _daemons(home: Path) -> list[Daemon]:
    return [
        *(Daemon(name, home / "logs") for name in _AIRFLOW),
        Daemon("node", home / "node"),
        Daemon("postgres", home / "logs"),
        Daemon("gpu-processes", home / "node"),
    ]


def _revive(home: Path) -> None:
    from filelock import FileLock, Timeout

    os.environ["COTENANT_HOME"] = str(home)
    # Whoever holds the lock is starting or stopping the stack.
    with contextlib.suppress(Timeout), FileLock(home / "stack.lock", timeout=0):
        for daemon in reversed(_daemons(home)):
            if launch := daemon.lost_launch():
                log(f"The keeper of {daemon.name} has died, and is started again.")
                env = _environment(daemon.name)
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, launch.cores)
                daemon.start(launch.command, env, is_kept=True)


def _environment(name: str) -> dict[str, str]:
    if name not in _AIRFLOW:
        return {key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")}
    from cotenant.stack.airflow.services import airflow_environment
    from cotenant.stack.embedded_site import runs_kubeconfig
    from cotenant.stack.state import StackState

    state = StackState.load() or StackState()
    # The caller may be of a command that named other folders. The first two are always there.
    os.environ["COTENANT_TEMPLATES"] = os.pathsep.join(state.template_folders[2:])
    return airflow_environment(state, runs_kubeconfig())


if __name__ == "__main__":
    _revive(Path(sys.argv[1]))
