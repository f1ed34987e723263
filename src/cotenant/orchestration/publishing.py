"""The push of a power run to the site's object store, through an Airflow connection."""

from uuid import UUID

from sqlalchemy import Engine

from cotenant.common.errors import InputError
from cotenant.config.site import ModelStore
from cotenant.orchestration.site_connections import address, site_connection, verification
from cotenant.power.publish import Bucket, StoreAccess, push
from cotenant.power.store.tenant_energy import split_after_training


def publish(warehouse: Engine, store: ModelStore | None, job_id: UUID) -> str:
    """Puts the job's models to use, and pushes them. Gives a line for the log. Safe to repeat."""
    split_after_training(warehouse, job_id)
    if store is None:
        return "The site names no power.store, so the models are in the warehouse alone"
    count = push(warehouse, job_id, store, lambda: Bucket(store_access(store), store.bucket))
    return f"Pushed {count} files to s3://{store.bucket}/{store.prefix}"


def store_access(store: ModelStore) -> StoreAccess:
    """With the Amazon provider's names, so that an `aws` connection serves as it is."""
    connection = site_connection(store.conn_id, "power.store.conn_id")
    extra, named = connection.extra_dejson, f"the connection {store.conn_id}"

    def given(name: str, field: str | None = None) -> str | None:
        return str(field or extra.get(name) or "").strip() or None

    endpoint = given("endpoint_url") or address(connection, "https")
    if not endpoint and connection.conn_type != "aws":
        raise InputError(f"{named} needs a host, or endpoint_url in its extra, or the type aws")
    if given("role_arn"):
        raise InputError(f"{named} has a role_arn, and cotenant assumes no role")
    access_key = given("aws_access_key_id", connection.login)
    secret_key = given("aws_secret_access_key", connection.password)
    # Only on request, or a forgotten key would push as whoever the worker happens to be.
    is_ambient = str(extra.get("ambient_credentials")).lower() == "true"
    if not (access_key and secret_key) and (access_key or secret_key or not is_ambient):
        raise InputError(f"{named} needs an access key as login and a secret key as password")
    return StoreAccess(
        endpoint,
        access_key,
        secret_key,
        given("aws_session_token"),
        given("region_name") or StoreAccess.region,
        verification(extra.get("verify")),
    )
