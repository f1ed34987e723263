"""Serves the Airflow plugin's report routes to a test client, with per-DAG rights."""

from contextlib import contextmanager

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from cotenant.stack.state import WAREHOUSE_ROLE


@contextmanager
def routes(state, default_dags):
    """Yield a function that GETs a report route.

    Its argument `may` lists the DAGs that the user may read, separated by commas, and defaults to
    `default_dags`.
    """
    from airflow.api_fastapi.app import create_auth_manager, purge_cached_app

    from cotenant.orchestration.plugin import CotenantPlugin

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW__CORE__AUTH_MANAGER", "tests.support.per_dag_auth.PerDagAuthManager")
        patch.setenv("AIRFLOW_CONN_COTENANT_WAREHOUSE", state.database_url(WAREHOUSE_ROLE))
        patch.setattr("airflow.models.DagModel.get_team_name", lambda _: None)
        purge_cached_app()
        create_auth_manager()
        [mounted], server = CotenantPlugin.fastapi_apps, FastAPI()
        server.mount(mounted["url_prefix"], mounted["app"])
        client = TestClient(server, raise_server_exceptions=False)
        yield lambda path, may=default_dags, **headers: client.get(
            f"/cotenant{path}",
            headers=headers | ({"Authorization": f"Bearer {may}"} if may else {}),
        )
        purge_cached_app()
