"""Access to Kubernetes clusters: a client for commands, and Airflow's rights on the node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import yaml
from kubernetes import client
from kubernetes.config import list_kube_config_contexts, new_client_from_config

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.input_files import parse_mapping, read_limited
from cotenant.common.paths import command_name
from cotenant.common.retry import wait_until
from cotenant.config.site import CLUSTER_CONN_ID, Site
from cotenant.kube.client import Cluster
from cotenant.kube.lease import LEASE_NAMESPACE
from cotenant.kube.rbac import SERVICE_ACCOUNT, rbac_objects
from cotenant.stack.connections import connection_extra
from cotenant.stack.embedded_site import KUBERNETES_CONN_ID, runs_kubeconfig
from cotenant.stack.state import write_private

_TOKEN_LIFE_S = 10 * 365 * 24 * 3600


def cluster_of(site: Site, kubeconfig: Path | None = None) -> Cluster:
    """Return a client of the site's cluster, from `kubeconfig` or the site's Airflow connection."""
    conn_id = site.kubernetes_conn_id
    if kubeconfig:
        return cluster_at(kubeconfig)
    if conn_id == KUBERNETES_CONN_ID:
        if not runs_kubeconfig().exists():
            raise CotenantError(f"The local node has not been started: {command_name()} up")
        return cluster_at(runs_kubeconfig())
    extra = connection_extra(conn_id) or {}
    if path := extra.get("kube_config_path"):
        return cluster_at(Path(path), extra.get("cluster_context"))
    first = f", or first run: {command_name()} up --kubeconfig FILE" * (conn_id == CLUSTER_CONN_ID)
    raise InputError(
        f"no kubeconfig is known for the connection {conn_id}. Give --kubeconfig{first}"
    )


def current_context(kubeconfig: Path) -> str:
    """Return the name of the context that kubectl would use now."""
    with _reading(kubeconfig):
        return str(list_kube_config_contexts(str(kubeconfig))[1]["name"])


@cache
def cluster_at(kubeconfig: Path, context: str | None = None) -> Cluster:
    """Return a client of a kubeconfig's cluster, by default that of its current context.

    It fails at once on a file that is no kubeconfig, or on a cluster that does not answer.
    """
    context = context or current_context(kubeconfig)
    connect = partial(new_client_from_config, str(kubeconfig), context, persist_config=False)
    with _reading(kubeconfig):
        connect()
    cluster = Cluster(connect)
    cluster.versions()
    return cluster


@contextmanager
def _reading(kubeconfig: Path) -> Iterator[None]:
    """Check that a kubeconfig is YAML, and turn any error in the block into an InputError."""
    parse_mapping(read_limited(kubeconfig), str(kubeconfig))
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the client raises all kinds on a malformed file.
        raise InputError(f"{kubeconfig} is not a usable kubeconfig: {error}") from None


def grant_access(admin_kubeconfig: Path, sites: Sequence[Site], target: Path) -> None:
    """Apply the sites' RBAC, and write to `target` a kubeconfig that has only those rights.

    Airflow thus has the same least rights on the embedded node as on a user's cluster.
    """
    api = new_client_from_config(str(admin_kubeconfig))
    cluster, core, custom = (
        Cluster(lambda: api),
        client.CoreV1Api(api),
        client.CustomObjectsApi(api),
    )
    for each in (each for site in sites for each in rbac_objects(site)):
        name, namespace = each["metadata"]["name"], each["metadata"].get("namespace")
        group, plural = each["apiVersion"].split("/"), f"{each['kind'].lower()}s"
        if each["kind"] == "Namespace":
            _ensure_namespace(cluster, name)
        elif each["kind"] == "ServiceAccount":
            with suppress(client.exceptions.ConflictException):
                core.create_namespaced_service_account(namespace, each)
        # Replacing a role that does not exist creates it.
        elif namespace:
            custom.replace_namespaced_custom_object(*group, namespace, plural, name, each)
        else:
            custom.replace_cluster_custom_object(*group, plural, name, each)

    request = {"spec": {"audiences": [], "expirationSeconds": _TOKEN_LIFE_S}}
    issued = core.create_namespaced_service_account_token(SERVICE_ACCOUNT, LEASE_NAMESPACE, request)
    config = yaml.safe_load(admin_kubeconfig.read_text())
    config["users"] = [{"name": SERVICE_ACCOUNT, "user": {"token": issued.status.token}}]
    config["contexts"][0]["context"]["user"] = SERVICE_ACCOUNT
    write_private(target, yaml.safe_dump(config))


def _ensure_namespace(cluster: Cluster, name: str) -> None:
    """Create the namespace if it is missing, and wait for its default service account."""
    if not cluster.has_namespace(name):
        cluster.create_namespace(name)
    if not wait_until(lambda: cluster.has_service_account(name), timeout_s=60, poll_s=0.2):
        raise CotenantError(f"Kubernetes gave the namespace {name} no service account")
