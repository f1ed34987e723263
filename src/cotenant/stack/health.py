"""What is running, for `status`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cotenant.stack.airflow_api import AirflowApi
from cotenant.stack.lifecycle import local_node
from cotenant.stack.local_doctor import Diagnosis as Diagnosis  # Released from here.
from cotenant.stack.local_doctor import diagnose as diagnose  # Released from here.
from cotenant.stack.postgres import accepts_connections
from cotenant.stack.services import AIRFLOW_SERVICES, API_SERVER, POSTGRES, daemon
from cotenant.stack.state import StackState


class ServiceStatus(NamedTuple):
    service: str
    state: str
    address: str | None


def service_statuses() -> list[ServiceStatus]:
    state, node = StackState.load() or StackState(), local_node()
    api = AirflowApi(state)

    def status(
        name: str, running: bool, is_healthy: Callable[[], bool], address: str | None
    ) -> ServiceStatus:
        if not running:
            return ServiceStatus(name, "stopped", None)
        return ServiceStatus(name, "running" if is_healthy() else "unhealthy", address)

    return [
        status(
            POSTGRES,
            bool(daemon(POSTGRES).pid()),
            partial(accepts_connections, state),
            f"127.0.0.1:{state.postgres_port}",
        ),
        status("kubernetes", node.is_running(), node.is_ready, str(node.kubeconfig))
        if state.local_node or node.is_running()
        else ServiceStatus("kubernetes", "external", state.kubeconfig),
        *(
            status(
                f"airflow-{name}",
                bool(daemon(name).pid()),
                partial(api.is_healthy, name),
                api.url if name == API_SERVER else None,
            )
            for name in AIRFLOW_SERVICES
        ),
    ]
