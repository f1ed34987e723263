"""Searches everything that the earlier tests' runs have stored for secrets."""

import json
import re

import psycopg
import pytest
from psycopg import sql

from tests.support.real_stack import NIMBLE, PLANTED

PLACEHOLDER = b"<withheld:workload/nimble/env/HF_TOKEN>"
RUNS_WITH_SECRET = "SELECT run_id FROM results.runs WHERE model = 'nimble' AND stored_points > 0"


@pytest.fixture(scope="module")
def run_id(stack):
    if not stack.rows(RUNS_WITH_SECRET):  # This file is being run alone.
        stack.trigger("bench_cpu_exclusive", **NIMBLE).ending()
    return stack.rows(f"{RUNS_WITH_SECRET} ORDER BY started_at")[0]["run_id"]


@pytest.fixture(scope="module")
def state(stack):
    return json.loads((stack.home / "stack.json").read_text())


@pytest.fixture(scope="module")
def find_secrets(stack, state, run_id):
    """Return a function that lists the keys of a {name: bytes} dict whose content has a secret."""
    generated = [
        *(value for name, value in state.items() if re.search("(password|secret|key)$", name)),
        *state["database_passwords"].values(),
        *(
            value[-60:]
            for file in stack.home.glob("**/*kubeconfig*")
            if file.is_file()
            for value in re.findall(r"(?:token|client-key-data)\W+([\w.+/=-]+)", file.read_text())
        ),
    ]
    assert len(generated) >= 9
    # Postgres prints bytes in hexadecimal.
    spellings = [
        s for each in (PLANTED, *generated) for s in (each.encode(), each.encode().hex().encode())
    ]
    return lambda places: [
        name for name, content in places.items() if any(each in content for each in spellings)
    ]


def files_in(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {str(path): path.read_bytes() for path in paths}


def tables_in(state, database):
    login = {"user": "postgres", "password": state["database_passwords"]["postgres"]}
    listing = "SELECT schemaname, relname FROM pg_stat_user_tables"
    found = {}
    with psycopg.connect(
        host="127.0.0.1", port=state["postgres_port"], dbname=database, **login
    ) as connection:
        for schema, name in connection.execute(listing).fetchall():
            whole = sql.SQL("COPY (TABLE {}) TO STDOUT").format(sql.Identifier(schema, name))
            with connection.cursor().copy(whole) as rows:
                found[name] = b"".join(map(bytes, rows))
    return found


def test_no_log_holds_a_secret(stack, find_secrets):
    logs = files_in(stack.home / "logs", stack.home / "airflow/logs")
    assert any("task_id=deploy_tenants" in name for name in logs)
    assert find_secrets(logs) == []


def test_no_xcom_or_other_airflow_table_holds_a_secret(state, find_secrets):
    tables = tables_in(state, "airflow")
    assert any(
        PLACEHOLDER in content for name, content in tables.items() if name.startswith("xcom")
    )
    assert find_secrets(tables) == []


def test_neither_the_warehouse_nor_a_raw_file_holds_a_secret(stack, state, find_secrets):
    stored = files_in(stack.home / "artifacts") | tables_in(state, "cotenant")
    assert any(
        PLACEHOLDER in content for name, content in stored.items() if "manifests/tenant" in name
    )
    assert find_secrets(stored) == []


def test_no_bundle_holds_a_secret(stack, run_id, find_secrets, tmp_path):
    stack.command("export", run_id, "--out", tmp_path)
    files = files_in(tmp_path)
    assert b"HF_TOKEN" in files[str(tmp_path / "templates/workloads/nimble.yaml")]
    assert find_secrets(files) == []
