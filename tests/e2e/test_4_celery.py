"""Runs the services of docker-compose.yaml as plain processes, against the embedded node."""

import hashlib
import json
import shutil
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml

from cotenant.planning.params import examples_folder
from tests.support.compose_project import ComposeProject
from tests.support.made_up_simulations import PLACE, figures_in_process, stored_figures
from tests.support.native_compose import NativeCompose
from tests.support.real_stack import SHORT, DagRun, eventually
from tests.support.stored_run import rows_at

WORKERS = ("worker-1", "worker-2")


@pytest.fixture
def project(stack, tmp_path):
    sites = tmp_path / "templates" / "sites"
    sites.mkdir(parents=True)
    site = stack.site | {"kubernetes_conn_id": "cotenant_cluster"}
    (sites / "lab.yaml").write_text(yaml.safe_dump(site))
    project = ComposeProject(tmp_path / "checkout")
    project.configure(stack.home / "node" / "runs.kubeconfig", sites.parent)
    project.add_setting("COTENANT_MODES=cpu_shared,cpu_exclusive")
    return project


@pytest.fixture
def compose(project, tmp_path):
    compose = NativeCompose(project.services(), tmp_path / "native")
    try:
        compose.up()
        yield compose
    finally:
        compose.down()


class UserClient:
    """A client of Airflow's REST API as the admin, and of the warehouse as the analyst."""

    def __init__(self, compose, settings):
        url = f"http://127.0.0.1:{compose.ports['api-server']}"
        login = {"username": "admin", "password": settings["COTENANT_ADMIN_PASSWORD"]}
        token = httpx.post(f"{url}/auth/token", json=login, timeout=60, trust_env=False).json()
        headers = {"Authorization": f"Bearer {token['access_token']}"}
        self.http = httpx.Client(
            base_url=f"{url}/api/v2", headers=headers, timeout=60, trust_env=False
        )
        password, port = settings["COTENANT_ANALYST_PASSWORD"], compose.ports["postgres"]
        self.analyst_url = f"postgresql://analyst:{password}@127.0.0.1:{port}/cotenant"
        self.rows = rows_at(self.analyst_url)

    def trigger(self, dag_id, **conf):
        answer = self.http.post(
            f"/dags/{dag_id}/dagRuns", json={"logical_date": None, "conf": conf}
        )
        return DagRun(self, dag_id, answer.raise_for_status().json()["dag_run_id"])


@pytest.mark.long
def test_two_celery_workers_share_a_run_with_the_compose_files_settings(stack, project, compose):
    smoke = project.call("deploy/smoke.sh", path=compose.docker_stand_in()).stdout.splitlines()
    assert (
        "bench_cpu_exclusive bench_cpu_shared burst_sweep compare_modes janitor measure_endpoints "
        "node_probe "
        "placement_sweep power_model size_fleet"
    ) in smoke
    assert "ok: both workers answer" in smoke

    user = UserClient(compose, project.settings())
    run = user.trigger("bench_cpu_shared", site="lab", **SHORT)
    assert run.ending() == "success", [row["failure"] for row in run.stored()]
    assert stack.leftovers() == []

    # Without containers the workers share a host name, so only their logs show who ran a task.
    tasks = {task["id"] for task in run.get("/taskInstances")["task_instances"]}
    logs = [compose.daemon(worker).log.read_text() for worker in WORKERS]
    first, second = ({task for task in tasks if task in log} for log in logs)
    assert first
    assert second
    assert first ^ second == tasks
    assert "has completed a request" in run.log("wait_until_ready")

    [stored], [point] = run.stored(), run.stored("points")
    assert (stored["status"], stored["verified"], point["rankable"]) == ("succeeded", True, True)
    assert point["tokens_per_s"] > 0
    files = run.stored("artifacts")
    assert "plan.json" in {file["name"] for file in files}
    for file in files:
        assert Path(file["uri"]).is_relative_to(compose.folder / "volumes" / "artifacts")
        assert hashlib.sha256(Path(file["uri"]).read_bytes()).hexdigest() == file["sha256"]

    # Every `docker compose up` reruns these two services, which must leave the data intact.
    compose.complete("create-databases")
    compose.complete("warehouse-migrate")
    query = "SELECT tokens_per_s FROM results.points"
    answer = compose.run("worker-1", "cotenant", "sql", query, "--format", "json")
    assert json.loads(answer.stdout) == [{"tokens_per_s": pytest.approx(point["tokens_per_s"])}]

    with pytest.raises(psycopg.OperationalError, match="permission denied"):
        psycopg.connect(user.analyst_url, dbname="airflow")
    with psycopg.connect(user.analyst_url, autocommit=True) as analyst:
        analyst.execute("SET default_transaction_read_only = off")
        for write in ("DELETE FROM store.runs", "CREATE TEMP TABLE t ()", "SELECT lo_create(0)"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                analyst.execute(write)
    assert compose.listening_addresses() == {("127.0.0.1", port) for port in compose.ports.values()}


@pytest.mark.long
def test_two_celery_workers_share_a_sweep_whose_files_only_its_first_task_sees(
    project, compose, tmp_path
):
    inputs = tmp_path / "templates" / "inputs"
    shutil.copytree(examples_folder(), inputs)
    checked = compose.run("api-server", "python", "-m", "cotenant.stack.compose_checks", "dags")
    assert "placement_sweep" in checked.stdout, checked.stderr
    user, grid = UserClient(compose, project.settings()), PLACE | {"repeats": 6}
    run = user.trigger("placement_sweep", nodes="nodes.csv", pods=["pods.csv"], batches=12, **grid)
    eventually(lambda: user.rows("SELECT FROM results.simulations"), limit_s=120, pause_s=0.1)
    shutil.rmtree(inputs)
    assert run.ending() == "success"
    assert stored_figures(user, run.run_id) == figures_in_process("placement_sweep", grid)
    batches = {
        task["id"] for task in run.get("/taskInstances/simulate/listMapped")["task_instances"]
    }
    logs = [compose.daemon(worker).log.read_text() for worker in WORKERS]
    first, second = ({task for task in batches if task in log} for log in logs)
    assert (bool(first), bool(second), len(first ^ second)) == (True, True, 12)
