"""Turns Airflow's settings and connections into the clients that a task needs.

They reach the cluster, the warehouse, the artifact store, and a site's Prometheus and model store.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, cast
from urllib.parse import urlsplit
from uuid import UUID

import psycopg
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import Connection, Context, ObjectStoragePath, Variable, conf, get_current_context
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret
from kubernetes.config import ConfigException, list_kube_config_contexts
from sqlalchemy import Engine

from cotenant.common.errors import InputError
from cotenant.common.paths import home_dir
from cotenant.common.validation import Model
from cotenant.config.catalogue import Catalogue
from cotenant.config.identity import warehouse_id
from cotenant.config.site import (
    SITE_CONN_PREFIX,
    ModelStore,
    PrometheusMeters,
    Site,
    site_in_connection,
)
from cotenant.jobs.frozen_files import frozen_files_of
from cotenant.kube.client import Cluster
from cotenant.kube.node.choice import locate_site
from cotenant.kube.private_values import PrivateValues
from cotenant.power.params import StoreAccess
from cotenant.power.record.prometheus import Prometheus, PrometheusReader
from cotenant.warehouse.artifacts import StorePath
from cotenant.warehouse.connection import WAREHOUSE_CONN_ID, engine_from

# How long a task waits out an outage. The node's lease lasts longer.
OUTAGE_S = 120

_PROMETHEUS_OUTAGE_S = 60


def catalogue() -> Catalogue:
    """Return the catalogue of templates, with the sites that Airflow connections describe.

    Call it only in a task: it may look up a connection, which is not allowed while parsing a DAG.
    """

    def locate(site: Site) -> Site:
        require_one_context(site.kubernetes_conn_id)
        if not site.awaits_node:
            return site
        return locate_site(connect_cluster(site), site)

    return Catalogue(site_elsewhere=_connection_site, locate=locate)


def require_one_context(conn_id: str) -> None:
    """Raise an error if a connection names no context, and its kubeconfig has several.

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
    """Return the site that an Airflow connection describes, or None if there is no such site."""
    try:
        connection = Connection.get(f"{SITE_CONN_PREFIX}{name}")
    except AirflowNotFoundException:
        return None
    return site_in_connection(name, connection.extra_dejson)


def connect_cluster(
    site: Site, retry_timeout_s: float = OUTAGE_S, plan: Model | None = None
) -> Cluster:
    """Return a client of a site's cluster, which retries an outage for `retry_timeout_s`.

    Given a `plan`, the client fills in that plan's redacted values, such as credentials, in the
    manifests that it sends.
    """
    connect = KubernetesHook(conn_id=site.kubernetes_conn_id).get_conn
    return Cluster(
        connect, retry_timeout_s, PrivateValues(plan, catalogue, mask_secret, _frozen_values)
    )


def cluster_of_connection(conn_id: str) -> Cluster:
    """Return a client for reading a cluster outside a task. It does not wait out an outage."""
    return Cluster(KubernetesHook(conn_id=conn_id).get_conn, 0)


def save_private_values(owner_id: UUID, values: Mapping[str, str]) -> None:
    """Save a study's or a job's redacted values, such as credentials, in an encrypted Variable."""
    # Airflow's UI and API hide a Variable whose name has `secret`, unless its value is JSON.
    encoded = base64.b64encode(json.dumps(dict(values)).encode()).decode()
    description = "A resume needs these values of its templates. It is deleted on success."
    mask_secret(encoded)  # At the level DEBUG, Airflow logs the request that sets a Variable.
    Variable.set(_variable_name(owner_id), encoded, description)


def delete_private_values(owner_id: UUID) -> None:
    Variable.delete(_variable_name(owner_id))


def _frozen_values() -> dict[str, str]:
    """Return the credentials and other redacted values saved for this DAG run or its study."""
    try:
        context = get_current_context()
    except RuntimeError:  # Outside a task, only the templates' files can be read.
        return {}
    run = context["dag_run"]
    files = frozen_files_of(connect_warehouse(), dag_run_uuid(context), run.dag_id, run.run_id)
    encoded = Variable.get(_variable_name(files.owner_id), default=None)
    return dict(json.loads(base64.b64decode(encoded))) if encoded else {}


def _variable_name(owner_id: UUID) -> str:
    return f"cotenant_secrets_{owner_id}"


def connect_warehouse() -> Engine:
    """Return an engine for the warehouse that waits out a short outage."""
    return engine_from(PostgresHook(postgres_conn_id=WAREHOUSE_CONN_ID).get_conn, OUTAGE_S)


def open_warehouse() -> psycopg.Connection[Any]:
    """Open one connection to the warehouse, failing at once in an outage, as a web page needs."""
    return cast(
        psycopg.Connection[Any], PostgresHook(postgres_conn_id=WAREHOUSE_CONN_ID).get_conn()
    )


def artifact_store() -> StorePath:
    """Return the folder or bucket for runs' raw files, from `[cotenant] artifacts`."""
    location = conf.get("cotenant", "artifacts", fallback="") or str(home_dir() / "artifacts")
    return cast(StorePath, ObjectStoragePath(location))


def dag_run_uuid(context: Context) -> UUID:
    """Return the id that the current DAG run's study, job or sweep has in the warehouse."""
    run = context["dag_run"]
    return warehouse_id(run.dag_id, run.run_id, run.run_after)


@contextmanager
def prometheus_reader(
    queries: PrometheusMeters,
    node: str,
    gpu_uuid: str | None,
    retry_timeout_s: float = _PROMETHEUS_OUTAGE_S,
) -> Iterator[PrometheusReader]:
    """Yield a reader that runs a site's power queries on the Prometheus that the site names."""
    connection = _connection(queries.conn_id, "power.prometheus.conn_id")
    extra = connection.extra_dejson
    if not (url := _url_of(connection, "http")):
        raise InputError(f"the connection {queries.conn_id} has no host")
    if not isinstance(headers := extra.get("headers", {}), dict):
        raise InputError(f"the headers of the connection {queries.conn_id} are not a mapping")
    server = Prometheus(
        url,
        connection.login,
        connection.password,
        {name: str(value) for name, value in headers.items()},
        _tls_verification(extra.get("verify")),
        retry_timeout_s,
    )
    with closing(server):
        yield PrometheusReader(server, queries, node, gpu_uuid)


def store_access(store: ModelStore) -> StoreAccess:
    """Return the endpoint and credentials of a site's model store, from its Airflow connection.

    The keys in the extra are those of the Amazon provider, so an `aws` connection works unchanged.
    """
    connection = _connection(store.conn_id, "power.store.conn_id")
    extra, named = connection.extra_dejson, f"the connection {store.conn_id}"

    def given(name: str, field: str | None = None) -> str | None:
        return str(field or extra.get(name) or "").strip() or None

    endpoint = given("endpoint_url") or _url_of(connection, "https")
    if not endpoint and connection.conn_type != "aws":
        raise InputError(f"{named} needs a host, or endpoint_url in its extra, or the type aws")
    if given("role_arn"):
        raise InputError(f"{named} has a role_arn, and cotenant assumes no role")
    access_key = given("aws_access_key_id", connection.login)
    secret_key = given("aws_secret_access_key", connection.password)
    # The worker's own credentials are used only on request, lest a forgotten key push with them.
    is_ambient = str(extra.get("ambient_credentials")).lower() == "true"
    if not (access_key and secret_key) and (access_key or secret_key or not is_ambient):
        raise InputError(f"{named} needs an access key as login and a secret key as password")
    return StoreAccess(
        endpoint,
        access_key,
        secret_key,
        given("aws_session_token"),
        given("region_name") or StoreAccess.region,
        _tls_verification(extra.get("verify")),
    )


def _connection(conn_id: str, key: str) -> Connection:
    """Return an Airflow connection. `key` is the site's setting that names it, for the error."""
    try:
        return cast(Connection, Connection.get(conn_id))
    except AirflowNotFoundException:
        raise InputError(f"the site's {key} names {conn_id}, which is no connection") from None


def _url_of(connection: Connection, scheme: str) -> str | None:
    """Return a connection's URL, or None if it has no host. The host may itself be a whole URL."""
    if not (host := (connection.host or "").strip()):
        return None
    schema, path = connection.schema or "", ""
    if schema not in ("http", "https"):
        # If a connection was given as a URI, its type is the scheme and its schema is the path.
        path = f"/{schema}" if schema else ""
        schema = "https" if connection.conn_type == "https" else scheme
    try:
        url = urlsplit(host if "://" in host else f"{schema}://{host}")
        if connection.port and not url.port:
            url = url._replace(netloc=f"{url.netloc}:{connection.port}")
    except ValueError:
        raise InputError(f"the host of the connection {connection.conn_id} is no address") from None
    return url.geturl().rstrip("/") + path


def _tls_verification(setting: object) -> bool | str:
    """Parse a connection's `verify`: true or false, perhaps as text, or a file of certificates."""
    if setting is None or setting == "":
        return True
    return {"true": True, "false": False}.get(str(setting).lower(), str(setting))
