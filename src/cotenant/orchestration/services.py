"""Where a task finds the cluster, the warehouse and the artifact store: in Airflow's settings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast
from uuid import UUID

import psycopg
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import Connection, Context, ObjectStoragePath, conf
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret
from kubernetes.config import ConfigException, list_kube_config_contexts
from pydantic import RootModel
from sqlalchemy import Engine

from cotenant.cluster.api import Cluster
from cotenant.cluster.node_choice import located
from cotenant.cluster.private_values import PrivateValues
from cotenant.errors import InputError
from cotenant.orchestration.task_context import VALIDATE_TASK
from cotenant.paths import home_dir
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.identity import warehouse_id
from cotenant.spec.site import SITE_CONN_PREFIX, ChosenNode, Site, site_in_connection
from cotenant.spec.validation import Model
from cotenant.warehouse.artifacts import StorePath
from cotenant.warehouse.connection import WAREHOUSE_CONN_ID, engine_from

# How long a task waits for a service that is away. The node's lease lasts longer.
OUTAGE_S = 120


def catalogue(chosen: Mapping[str, ChosenNode] | None = None) -> Catalogue:
    """Return the catalogue of templates, with the sites that Airflow connections describe.

    Call it only in a task: it may look up a connection, which is not allowed while parsing a DAG.
    `chosen` has the nodes that a study has chosen already, by the names of their sites.
    """

    def locate(site: Site) -> Site:
        _require_one_context(site.kubernetes_conn_id)
        if not site.awaits_node:
            return site
        return located(connect_cluster(site), site, (chosen or {}).get(site.name))

    return Catalogue(site_elsewhere=_connection_site, locate=locate)


def _require_one_context(conn_id: str) -> None:
    """Refuse a connection that follows the current context of a kubeconfig with several.

    Each task reads the file anew, so `kubectl config use-context` would send the rest of a run,
    and its teardown, to another cluster.
    """
    # The first call to the cluster says what is wrong with a connection that cannot be used.
    with suppress(AirflowNotFoundException, ConfigException):
        extra = KubernetesHook(conn_id=conn_id).conn_extras
        if not (path := extra.get("kube_config_path")) or extra.get("cluster_context"):
            return
        names = [each["name"] for each in list_kube_config_contexts(path)[0]]
        if len(names) > 1:
            raise InputError(
                f"the kubeconfig of the connection {conn_id} has {len(names)} contexts. Name one "
                "as `cluster_context` in the connection's extra, so that a change of the "
                "current context cannot move a run to another cluster"
            )


def _connection_site(name: str) -> dict[str, Any] | None:
    try:
        connection = Connection.get(f"{SITE_CONN_PREFIX}{name}")
    except AirflowNotFoundException:
        return None
    return site_in_connection(name, connection.extra_dejson)


def connect_cluster(site: Site, patience_s: float = OUTAGE_S, plan: Model | None = None) -> Cluster:
    """With a `plan`, it sends that plan's private values in place of their marks."""
    connect = KubernetesHook(conn_id=site.kubernetes_conn_id).get_conn
    return Cluster(connect, patience_s, PrivateValues(plan, catalogue, mask_secret))


def private_values_of(context: Context) -> PrivateValues:
    """Of the DAG run's plan, whatever its kind."""
    plan = RootModel[Any](context["ti"].xcom_pull(task_ids=VALIDATE_TASK))
    return PrivateValues(plan, catalogue, mask_secret)


def connect_warehouse() -> Engine:
    return engine_from(PostgresHook(postgres_conn_id=WAREHOUSE_CONN_ID).get_conn, OUTAGE_S)


def open_warehouse() -> psycopg.Connection[Any]:
    """For a page, which cannot wait out an outage."""
    return cast(
        psycopg.Connection[Any], PostgresHook(postgres_conn_id=WAREHOUSE_CONN_ID).get_conn()
    )


def artifact_store() -> StorePath:
    location = conf.get("cotenant", "artifacts", fallback="") or str(home_dir() / "artifacts")
    return cast(StorePath, ObjectStoragePath(location))


def dag_run_uuid(context: Context) -> UUID:
    run = context["dag_run"]
    return warehouse_id(run.dag_id, run.run_id, run.run_after)
