"""Restart those supervisors of the embedded stack that have been killed.

A surviving supervisor runs this as `python -m cotenant.stack.supervisor.recovery HOME`. It is a
short-lived process of its own, so that the new supervisor is no descendant of another and does not
end with it.
"""

import contextlib
import os
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from cotenant.stack.airflow.services import airflow_environment
from cotenant.stack.embedded_site import runs_kubeconfig
from cotenant.stack.processes import AIRFLOW_DAEMONS, stack_daemons
from cotenant.stack.state import StackState
from cotenant.stack.supervisor.service import log


def _restart_supervisors(home: Path) -> None:
    os.environ["COTENANT_HOME"] = str(home)
    # Whoever holds the lock is starting or stopping the stack.
    with contextlib.suppress(Timeout), FileLock(home / "stack.lock", timeout=0):
        for daemon in reversed(stack_daemons(home)):
            if launch := daemon.lost_launch():
                log(f"The supervisor of {daemon.name} has died, and is started again.")
                env = _environment(daemon.name)
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, launch.cores)
                daemon.start(launch.command, env, is_supervised=True)


def _environment(name: str) -> dict[str, str]:
    """Rebuild the environment variables that `up` gave to this daemon, which are not stored."""
    if name not in AIRFLOW_DAEMONS:
        return {key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")}
    state = StackState.load() or StackState()
    # The calling supervisor may have been started by a command that named other template folders.
    # The first two folders, the bundled one and the home's, are always there.
    os.environ["COTENANT_TEMPLATES"] = os.pathsep.join(state.template_folders[2:])
    return airflow_environment(state, runs_kubeconfig())


if __name__ == "__main__":
    _restart_supervisors(Path(sys.argv[1]))
