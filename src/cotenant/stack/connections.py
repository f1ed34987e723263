"""Read Airflow's connections from a command, which runs outside Airflow."""

import json
import os
from collections.abc import Callable
from typing import Any

from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import CLUSTER_CONN_ID, SITE_CONN_PREFIX, Site, site_in_connection
from cotenant.stack.services import API_SERVER, daemon
from cotenant.stack.state import StackState

# Airflow's API puts this in place of a value whose key sounds secret.
_MASKED = "***"


def catalogue_with_connections(locate: Callable[[Site], Site] = lambda site: site) -> Catalogue:
    """Return a template catalogue that also finds the sites defined in Airflow's connections.

    `locate` fills in the node of a site that chooses its node by labels.
    """

    def site_elsewhere(name: str) -> dict[str, Any] | None:
        extra = connection_extra(f"{SITE_CONN_PREFIX}{name}")
        return None if extra is None else site_in_connection(name, extra)

    return Catalogue(site_elsewhere=site_elsewhere, locate=locate, reads_any_folder=True)


def connection_extra(conn_id: str) -> dict[str, Any] | None:
    """Return a connection's `extra` field, or None if there is no such connection.

    It comes from the environment, as in a Compose container, or else from the running Airflow.
    """
    state = StackState.load()
    try:
        if text := os.environ.get(f"AIRFLOW_CONN_{conn_id.upper()}"):
            extra = json.loads(text).get("extra")
        elif conn_id == CLUSTER_CONN_ID and state and state.kubeconfig:
            extra = state.cluster_extra
        elif state and daemon(API_SERVER).pid():
            # Imported here, so that `render` loads httpx only while Airflow is running.
            from cotenant.stack.airflow.api import AirflowApi

            if (connection := AirflowApi(state).connection(conn_id)) is None:
                return None
            extra = connection["extra"]
        else:
            return None
        return dict(_unmasked(json.loads(extra) if isinstance(extra, str) else extra or {}))
    except (ValueError, AttributeError, TypeError):
        raise InputError(f"the connection {conn_id} is not JSON with a mapping as extra") from None


def _unmasked(value: Any) -> Any:
    """Return the value without the entries that Airflow has masked as secret."""
    if not isinstance(value, dict):
        return value
    return {key: _unmasked(inner) for key, inner in value.items() if inner != _MASKED}
