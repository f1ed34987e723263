"""Airflow's way into the local node: the same least rights as on anyone's cluster."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml
from kubernetes import client
from kubernetes.config import new_client_from_config

from cotenant.common.errors import CotenantError
from cotenant.common.paths import home_dir
from cotenant.config.site import Site
from cotenant.kube.client import Cluster
from cotenant.kube.lease import LEASE_NAMESPACE
from cotenant.kube.rbac import SERVICE_ACCOUNT, rbac_objects
from cotenant.stack.state import write_private

_TOKEN_LIFE_S = 10 * 365 * 24 * 3600


def runs_kubeconfig() -> Path:
    return home_dir() / "node" / "runs.kubeconfig"


def grant_access(admin_kubeconfig: Path, sites: Sequence[Site], target: Path) -> None:
    """Applies the sites' RBAC, and writes a kubeconfig that has those rights alone."""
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
    if not cluster.has_namespace(name):
        cluster.create_namespace(name)
    deadline = time.monotonic() + 60
    while not cluster.has_service_account(name):
        if time.monotonic() > deadline:
            raise CotenantError(f"Kubernetes gave the namespace {name} no service account")
        time.sleep(0.2)
