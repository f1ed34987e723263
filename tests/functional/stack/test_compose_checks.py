"""Each check fails when it should. tests/deploy/test_on_docker.py shows that they pass."""

import json
import socket
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from cotenant.config.catalogue import Catalogue
from cotenant.stack import compose_checks
from cotenant.stack.compose_checks import main
from cotenant.study.plan.build import dag_ids

API_URL = "AIRFLOW__CORE__EXECUTION_API_SERVER_URL"
NOW, BEFORE_THE_START = datetime.now(UTC).isoformat(), "2001-01-01T00:00:00Z"


def parsed(names, moment):
    return [{"dag_id": name, "last_parsed_time": moment} for name in names]


def import_error(moment):
    return {"stack_trace": "unknown mode 'x'", "timestamp": moment}


@pytest.fixture
def airflow_answers(monkeypatch):
    answers = {"token": {"access_token": "t"}, "importErrors": {"import_errors": []}}

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = answers.get(urlsplit(self.path).path.rpartition("/")[2])
            self.send_response(200 if answer else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Api) as server:
        monkeypatch.setenv(API_URL, f"http://127.0.0.1:{server.server_port}/execution/")
        monkeypatch.setenv("COTENANT_ADMIN_PASSWORD", "p")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield answers
        server.shutdown()


def test_an_api_server_that_is_down_is_named(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv(API_URL, f"http://{address}/execution/")
        with pytest.raises(SystemExit, match=f"Cannot reach .* {address}"):
            main("healthy", "scheduler")


def test_a_refused_login_is_shown(airflow_answers):
    del airflow_answers["token"]
    with pytest.raises(SystemExit, match="/auth/token with 401 Unauthorized"):
        main("dags")


def test_a_component_without_a_heartbeat_is_not_healthy(airflow_answers):
    airflow_answers["health"] = {"triggerer": {"status": None}}
    with pytest.raises(SystemExit, match="triggerer as not started"):
        main("healthy", "triggerer")


def test_an_import_error_is_shown(airflow_answers):
    airflow_answers["importErrors"] = {"import_errors": [import_error(NOW)]}
    with pytest.raises(SystemExit, match="unknown mode 'x'"):
        main("dags")


@pytest.mark.parametrize("absent", ["janitor", "node_probe", "power_model"])
def test_every_dag_is_awaited(airflow_answers, monkeypatch, absent):
    monkeypatch.setattr(compose_checks, "_PARSE_LIMIT_S", 0.5)
    loaded = set(dag_ids(Catalogue())) - {absent}
    airflow_answers["dags"] = {"dags": parsed(loaded, NOW)}
    with pytest.raises(SystemExit, match="had not loaded the DAGs"):
        main("dags")


def test_the_dags_of_the_previous_version_do_not_pass(airflow_answers, monkeypatch):
    monkeypatch.setattr(compose_checks, "_PARSE_LIMIT_S", 0.5)
    airflow_answers["dags"] = {"dags": parsed(dag_ids(Catalogue()), BEFORE_THE_START)}
    with pytest.raises(SystemExit, match="had not loaded the DAGs"):
        main("dags")


def test_the_previous_versions_dags_and_errors_are_not_shown(airflow_answers, capsys):
    names = dag_ids(Catalogue())
    airflow_answers["importErrors"] = {"import_errors": [import_error(BEFORE_THE_START)]}
    airflow_answers["dags"] = {"dags": parsed(names, NOW) + parsed(["gone"], BEFORE_THE_START)}
    main("dags")
    assert capsys.readouterr().out.split() == sorted(names)


def test_silent_workers_are_named(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CELERY__BROKER_URL", "memory://")
    monkeypatch.setattr(compose_checks, "_PING_LIMIT_S", 0.01)
    with pytest.raises(SystemExit, match="No answer from celery@a, celery@b"):
        main("workers", "a", "b")


def test_a_missing_mount_is_named(monkeypatch, tmp_path):
    cluster = {"extra": {"kube_config_path": __file__}}
    monkeypatch.setenv("AIRFLOW_CONN_COTENANT_CLUSTER", json.dumps(cluster))
    monkeypatch.setenv("COTENANT_TEMPLATES", str(tmp_path))
    monkeypatch.setenv("AIRFLOW__LOGGING__BASE_LOG_FOLDER", str(tmp_path))
    monkeypatch.setenv("AIRFLOW__COTENANT__ARTIFACTS", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match=r"cannot write .*absent"):
        main("mounts")


def test_a_context_that_the_kubeconfig_lacks_is_named(monkeypatch, tmp_path):
    (tmp_path / "config").write_text("contexts: [{name: lab}, {name: production}]")
    extra = {"kube_config_path": str(tmp_path / "config"), "cluster_context": "labs"}
    monkeypatch.setenv("AIRFLOW_CONN_COTENANT_CLUSTER", json.dumps({"extra": extra}))
    with pytest.raises(SystemExit, match=r"no context 'labs'\. It has: lab, production"):
        main("context")
