"""Reads the Airflow connections that a site names."""

from typing import cast
from urllib.parse import urlsplit

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from cotenant.common.errors import InputError


def site_connection(conn_id: str, key: str) -> Connection:
    try:
        return cast(Connection, Connection.get(conn_id))
    except AirflowNotFoundException:
        raise InputError(f"the site's {key} names {conn_id}, which is no connection") from None


def address(connection: Connection, scheme: str) -> str | None:
    """As Airflow's HTTP connections have it: the host may be a whole URL."""
    if not (host := (connection.host or "").strip()):
        return None
    schema, path = connection.schema or "", ""
    if schema not in ("http", "https"):
        # Of a connection that was given as a URI, the type is the scheme and this is the path.
        path = f"/{schema}" if schema else ""
        schema = "https" if connection.conn_type == "https" else scheme
    try:
        url = urlsplit(host if "://" in host else f"{schema}://{host}")
        if connection.port and not url.port:
            url = url._replace(netloc=f"{url.netloc}:{connection.port}")
    except ValueError:
        raise InputError(f"the host of the connection {connection.conn_id} is no address") from None
    return url.geturl().rstrip("/") + path


def verification(setting: object) -> bool | str:
    """A switch, which a URI or a form gives as text, or else a file of certificates."""
    if setting is None or setting == "":
        return True
    return {"true": True, "false": False}.get(str(setting).lower(), str(setting))
