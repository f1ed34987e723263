"""Find out which services are running and whether they do their work, for `status`."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import psutil

from cotenant.common.paths import command_name
from cotenant.stack.lifecycle import local_node
from cotenant.stack.postgres import accepts_connections
from cotenant.stack.processes import AIRFLOW_DAEMONS, Daemon, will_be_recovered
from cotenant.stack.services import API_SERVER, POSTGRES, daemon
from cotenant.stack.state import AIRFLOW_ROLE, SUPERUSER, StackState
from cotenant.stack.supervisor.airflow import AirflowChecks
from cotenant.stack.supervisor.node import NodeService
from cotenant.stack.supervisor.service import Service, is_frozen


class ServiceStatus(NamedTuple):
    """One service's row in the output of `status`.

    `problem` says why the service blocks runs, or is None if it does not.
    """

    service: str
    # running, external, stopped, restarting or unhealthy.
    state: str
    address: str | None
    problem: str | None = None


def service_statuses() -> list[ServiceStatus]:
    """Return the status of Postgres, Kubernetes and each of Airflow's services.

    A stack that was stopped by `down`, or never started, is not reported as a problem.
    """
    state, node = StackState.load() or StackState(), local_node()
    is_needed = any(daemon(name).pid() for name in AIRFLOW_DAEMONS)
    status = partial(_status, is_needed=is_needed)

    def why_no_database() -> str | None:
        return None if accepts_connections(state) else "it accepts no connection"

    def why_not_ready() -> str | None:
        return None if node.is_ready() else "its node is not ready"

    def why_not_working(name: str) -> str | None:
        if postgres.state != "running":
            return "it cannot reach Postgres"
        problem = checks.problem(name)
        return problem.cause if problem else None

    postgres = status(
        POSTGRES, daemon(POSTGRES), why_no_database, f"127.0.0.1:{state.postgres_port}"
    )
    with closing(AirflowChecks(_superuser_url(state), state.airflow_url)) as checks:
        return [
            postgres,
            status("kubernetes", node.daemon, why_not_ready, str(node.kubeconfig), kind=NodeService)
            if state.local_node or node.is_running()
            else ServiceStatus("kubernetes", "external", state.kubeconfig),
            *(
                status(
                    f"airflow-{name}",
                    daemon(name),
                    partial(why_not_working, name),
                    state.airflow_url if name == API_SERVER else None,
                )
                for name in AIRFLOW_DAEMONS
            ),
        ]


def _status(
    name: str,
    supervised: Daemon,
    why_unhealthy: Callable[[], str | None],
    address: str | None,
    *,
    is_needed: bool,
    kind: type[Service] = Service,
) -> ServiceStatus:
    """Return whether one service is running, stopped, restarting or unhealthy, and why.

    With `is_needed`, even a service that was stopped cleanly is reported as a problem.
    """
    if will_be_recovered(supervised):
        return ServiceStatus(name, "restarting", address, "its supervisor was killed")
    if supervised.pid() is None:
        why = "it was killed, or the machine was restarted" if supervised.has_died() else None
        why = why or ("Airflow needs it" if is_needed else None)
        return ServiceStatus(name, "stopped", None, why and f"{why}; run: {command_name()} up")
    restarts = supervised.restarts()
    times = f", {restarts.in_a_row} times in a row" * (restarts.in_a_row > 1)
    death = f"it {restarts.last_cause}{times}; see {supervised.log}"
    if supervised.awaits_restart():
        return ServiceStatus(name, "restarting", address, death)
    if problem := _why_not_running(kind, restarts.service_pid) or why_unhealthy():
        earlier = f". Before its last start, {death}" * (restarts.deaths > 0)
        return ServiceStatus(name, "unhealthy", address, problem + earlier)
    return ServiceStatus(name, "running", address)


def _why_not_running(kind: type[Service], pid: int | None) -> str | None:
    """Return a message if the service's process is dead or stopped by a signal, or else None.

    The process table shows that at once, and a heartbeat only after 30 s.
    """
    if pid is None:
        return None
    with suppress(psutil.NoSuchProcess):
        if (main := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            stopped = next(filter(is_frozen, kind.processes(main)), None)
            return f"its process {stopped.pid} has been stopped by a signal" if stopped else None
    return "its process has died"


def _superuser_url(state: StackState) -> str:
    """Return the superuser's URL of Airflow's database, which shows every role's sessions."""
    return f"{state.database_url(SUPERUSER).rpartition('/')[0]}/{AIRFLOW_ROLE}"
