"""A site's Prometheus, through its Airflow connection."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from cotenant.common.errors import InputError
from cotenant.config.site import PrometheusMeters
from cotenant.orchestration.site_connections import address, site_connection, verification
from cotenant.power.record.prometheus import Prometheus, PrometheusReader

_PATIENCE_S = 60


@contextmanager
def prometheus_reader(
    queries: PrometheusMeters, node: str, gpu_uuid: str | None, retry_timeout_s: float = _PATIENCE_S
) -> Iterator[PrometheusReader]:
    connection = site_connection(queries.conn_id, "power.prometheus.conn_id")
    extra = connection.extra_dejson
    if not (url := address(connection, "http")):
        raise InputError(f"the connection {queries.conn_id} has no host")
    if not isinstance(headers := extra.get("headers", {}), dict):
        raise InputError(f"the headers of the connection {queries.conn_id} are not a mapping")
    server = Prometheus(
        url,
        connection.login,
        connection.password,
        {name: str(value) for name, value in headers.items()},
        verification(extra.get("verify")),
        retry_timeout_s,
    )
    with closing(server):
        yield PrometheusReader(server, queries, node, gpu_uuid)
