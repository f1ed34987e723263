"""Where a task finds the cluster, the warehouse and the artifact store: in Airflow's settings."""

from typing import Any, cast
from uuid import UUID

import psycopg
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import Connection, Context, ObjectStoragePath, conf
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret
from pydantic import RootModel
from sqlalchemy import Engine

from cotenant.cluster.api import Cluster
from cotenant.cluster.private_values import PrivateValues
from cotenant.orchestration.task_context import VALIDATE_TASK
from cotenant.paths import home_dir
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.identity import warehouse_id
from cotenant.spec.site import SITE_CONN_PREFIX, Site, site_in_connection
from cotenant.spec.validation import Model
from cotenant.warehouse.artifacts import StorePath
from cotenant.warehouse.connection import WAREHOUSE_CONN_ID, engine_from

# How long a task waits for a service that is away. The node's lease lasts longer.
OUTAGE_S = 120


def catalogue() -> Catalogue:
    """For tasks alone, since it may look up a connection, which parsing a DAG must not."""
    return Catalogue(site_elsewhere=_connection_site)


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
