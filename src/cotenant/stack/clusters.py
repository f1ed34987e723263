"""How a command reaches a site's cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from kubernetes.config import list_kube_config_contexts, new_client_from_config

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.paths import own_command
from cotenant.common.yaml_input import parse_mapping, read_limited
from cotenant.config.site import CLUSTER_CONN_ID, Site
from cotenant.kube.client import Cluster
from cotenant.stack.connections import connection_extra
from cotenant.stack.embedded_access import runs_kubeconfig
from cotenant.stack.embedded_site import KUBERNETES_CONN_ID


def cluster_of(site: Site, kubeconfig: Path | None = None) -> Cluster:
    """As the site's connection would, unless a kubeconfig is given."""
    conn_id = site.kubernetes_conn_id
    if kubeconfig:
        return cluster_at(kubeconfig)
    if conn_id == KUBERNETES_CONN_ID:
        if not runs_kubeconfig().exists():
            raise CotenantError(f"The local node has not been started: {own_command()} up")
        return cluster_at(runs_kubeconfig())
    extra = connection_extra(conn_id) or {}
    if path := extra.get("kube_config_path"):
        return cluster_at(Path(path), extra.get("cluster_context"))
    first = f", or first run: {own_command()} up --kubeconfig FILE" * (conn_id == CLUSTER_CONN_ID)
    raise InputError(
        f"no kubeconfig is known for the connection {conn_id}. Give --kubeconfig{first}"
    )


def current_context(kubeconfig: Path) -> str:
    """Return the name of the context that kubectl would use now."""
    with _reading(kubeconfig):
        return str(list_kube_config_contexts(str(kubeconfig))[1]["name"])


@cache
def cluster_at(kubeconfig: Path, context: str | None = None) -> Cluster:
    """Fails at once on a file that is no kubeconfig, or a cluster that does not answer."""
    context = context or current_context(kubeconfig)
    connect = partial(new_client_from_config, str(kubeconfig), context, persist_config=False)
    with _reading(kubeconfig):
        connect()
    cluster = Cluster(connect)
    cluster.versions()
    return cluster


@contextmanager
def _reading(kubeconfig: Path) -> Iterator[None]:
    parse_mapping(read_limited(kubeconfig), str(kubeconfig))
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the client raises all kinds on a malformed file.
        raise InputError(f"{kubeconfig} is not a usable kubeconfig: {error}") from None
