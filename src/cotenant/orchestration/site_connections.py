"""Reads the Airflow connections that a site names: its Prometheus, and its store for models."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import cast
from urllib.parse import urlsplit

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from cotenant.common.errors import InputError
from cotenant.config.site import ModelStore, PrometheusMeters
from cotenant.power.params import StoreAccess
from cotenant.power.record.prometheus import Prometheus, PrometheusReader

_PROMETHEUS_OUTAGE_S = 60


@contextmanager
def prometheus_reader(
    queries: PrometheusMeters,
    node: str,
    gpu_uuid: str | None,
    retry_timeout_s: float = _PROMETHEUS_OUTAGE_S,
) -> Iterator[PrometheusReader]:
    """Yield a reader of a site's queries, through the Airflow connection that the site names."""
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
