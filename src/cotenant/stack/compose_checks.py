"""The checks that docker-compose.yaml and deploy/smoke.sh run inside a container.

They read the container's environment. Six health checks run all the time, so each check imports
only what it needs: Airflow's own check commands take seconds of CPU, and even httpx takes most of a
second.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cotenant.common.errors import CotenantError

# This is longer than the 120 s that docker-compose.yaml leaves between two parses of a file.
_PARSE_LIMIT_S = 180
_PING_LIMIT_S = 5


def healthy(component: str) -> None:
    """Fail unless Airflow's health endpoint reports this component as healthy."""
    status = _call_api("/api/v2/monitor/health")[component]["status"]
    if status != "healthy":
        raise CotenantError(f"Airflow reports its {component} as {status or 'not started'}")


def scheduling() -> None:
    """Fail if work is not being scheduled, which the scheduler's heartbeat does not show."""
    from cotenant.stack.supervisor.airflow import AirflowChecks

    healthy("scheduler")
    with closing(AirflowChecks.from_environment(os.environ)) as checks:
        if problem := checks.problem("scheduler"):
            raise CotenantError(f"The scheduler is not working: {problem.cause}")


def workers(*names: str) -> None:
    """Fail unless each of these Celery workers answers a ping."""
    from celery import Celery

    nodes = {f"celery@{name}" for name in names}
    with Celery(broker=os.environ["AIRFLOW__CELERY__BROKER_URL"]) as app:
        replies = app.control.ping(list(nodes), timeout=_PING_LIMIT_S)
    if silent := nodes.difference(*replies):
        raise CotenantError(f"No answer from {', '.join(sorted(silent))}")


def dags() -> None:
    """Wait until Airflow has loaded our DAGs, and print their ids. Fail on an import error.

    This wait is needed because the DAG processor is healthy before it has read a file.

    Only what was parsed since this container started counts. After an upgrade, Airflow's database
    still holds the DAGs and the import errors of the previous version.
    """
    import psutil

    from cotenant.common.retry import wait_until
    from cotenant.config.identity import OTHER_DAG_IDS, STUDY_DAG_ID, bench_dag_id

    started = datetime.fromtimestamp(psutil.Process(1).create_time(), UTC)

    def is_new(moment: str | None) -> bool:
        return moment is not None and datetime.fromisoformat(moment) >= started

    login = {"username": "admin", "password": os.environ["COTENANT_ADMIN_PASSWORD"]}
    token = _call_api("/auth/token", body=login)["access_token"]

    def loaded_dags() -> list[str] | None:
        errors = _call_api("/api/v2/importErrors", token)["import_errors"]
        if traces := [error["stack_trace"] for error in errors if is_new(error["timestamp"])]:
            raise CotenantError("\n".join(traces))
        listed = _call_api("/api/v2/dags?limit=100", token)["dags"]
        found = [dag["dag_id"] for dag in listed if is_new(dag["last_parsed_time"])]
        has_a_mode = any(name.startswith(bench_dag_id("")) for name in found)
        return found if has_a_mode and {STUDY_DAG_ID, *OTHER_DAG_IDS} <= set(found) else None

    if not (dag_ids := wait_until(loaded_dags, _PARSE_LIMIT_S, poll_s=1)):
        raise CotenantError(f"Airflow had not loaded the DAGs after {_PARSE_LIMIT_S} s")
    print(*sorted(dag_ids))


def views() -> None:
    """Fail unless the read-only role `analyst` can query every view of the warehouse."""
    from cotenant.warehouse.reading import ask
    from cotenant.warehouse.schema import view_definitions

    for view in view_definitions():
        ask(os.environ["COTENANT_WAREHOUSE_URL"], f"SELECT * FROM results.{view} LIMIT 1")


def mounts() -> None:
    """Fail unless the container's user can read or write each mounted path as needed."""
    cluster = json.loads(os.environ["AIRFLOW_CONN_COTENANT_CLUSTER"])
    for path, verb, access in (
        (cluster["extra"]["kube_config_path"], "read", os.R_OK),
        (os.environ["COTENANT_TEMPLATES"], "read", os.R_OK | os.X_OK),
        (os.environ["AIRFLOW__COTENANT__ARTIFACTS"], "write", os.W_OK | os.X_OK),
        (os.environ["AIRFLOW__LOGGING__BASE_LOG_FOLDER"], "write", os.W_OK | os.X_OK),
    ):
        if not os.access(path, access):
            raise CotenantError(f"User {os.getuid()} (COTENANT_UID in .env) cannot {verb} {path}")


def context() -> None:
    """Fail unless the kubeconfig has the context that Airflow's cluster connection names.

    The cluster is not contacted.
    """
    from cotenant.common.input_files import parse_mapping, read_limited

    cluster = json.loads(os.environ["AIRFLOW_CONN_COTENANT_CLUSTER"])["extra"]
    kubeconfig = parse_mapping(read_limited(Path(cluster["kube_config_path"])), "the kubeconfig")
    names = [str(each.get("name")) for each in kubeconfig.get("contexts") or []]
    if cluster["cluster_context"] not in names:
        raise CotenantError(
            f"The kubeconfig has no context {cluster['cluster_context']!r}. It has: "
            f"{', '.join(names) or 'none'}. Give one to deploy/configure.sh as its third argument."
        )


def _call_api(path: str, token: str | None = None, body: dict[str, str] | None = None) -> Any:
    """Return the API server's answer to a GET, or to a POST of `body`."""
    # This is the address that the workers call, so that a wrong one shows here.
    server = urlsplit(os.environ["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"]).netloc
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    try:
        with closing(HTTPConnection(server, timeout=20)) as api:
            api.request(
                "POST" if body else "GET", path, json.dumps(body) if body else None, headers
            )
            answer = api.getresponse()
            content = answer.read()
    except (OSError, HTTPException) as error:
        raise CotenantError(f"Cannot reach Airflow's API server at {server}: {error}") from None
    if answer.status >= 300:
        raise CotenantError(f"Airflow answered {path} with {answer.status} {answer.reason}")
    return json.loads(content)


def main(name: str, *arguments: str) -> None:
    """Run the check of this name, and exit with its message if it fails."""
    checks: list[Callable[..., None]] = [healthy, scheduling, workers, dags, views, mounts, context]
    try:
        {check.__name__: check for check in checks}[name](*arguments)
    except CotenantError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
