"""Where a task finds the cluster, the warehouse and the artifact store: in Airflow's settings."""

from typing import cast
from uuid import UUID

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import Context, ObjectStoragePath, conf
from sqlalchemy import Engine

from cotenant.cluster.api import Cluster
from cotenant.paths import home_dir
from cotenant.spec.identity import warehouse_id
from cotenant.spec.site import Site
from cotenant.warehouse.artifacts import StorePath
from cotenant.warehouse.connection import WAREHOUSE_CONN_ID, engine_from


def connect_cluster(site: Site) -> Cluster:
    return Cluster(KubernetesHook(conn_id=site.kubernetes_conn_id).get_conn)


def connect_warehouse() -> Engine:
    return engine_from(PostgresHook(postgres_conn_id=WAREHOUSE_CONN_ID).get_conn)


def artifact_store() -> StorePath:
    location = conf.get("cotenant", "artifacts", fallback="") or str(home_dir() / "artifacts")
    return cast(StorePath, ObjectStoragePath(location))


def dag_run_uuid(context: Context) -> UUID:
    run = context["dag_run"]
    return warehouse_id(run.dag_id, run.run_id, run.run_after)
