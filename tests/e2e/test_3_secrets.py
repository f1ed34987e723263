"""No secret is in anything that the earlier tests' runs have left behind."""

import json
import re

import psycopg
import pytest
from psycopg import sql

from tests.support.real_stack import NIMBLE, PLANTED

MARK = b"<withheld:workload/nimble/env/HF_TOKEN>"
WITH_PLANTED = "SELECT run_id FROM results.runs WHERE model = 'nimble' AND stored_points > 0"


@pytest.fixture(scope="module")
def run_id(stack):
    if not stack.rows(WITH_PLANTED):  # Only when this file is run alone.
        stack.trigger("bench_cpu_exclusive", **NIMBLE).ending()
    return stack.rows(f"{WITH_PLANTED} ORDER BY started_at")[0]["run_id"]


@pytest.fixture(scope="module")
def state(stack):
    return json.loads((stack.home / "stack.json").read_text())


@pytest.fixture(scope="module")
def holding_a_secret(stack, state, run_id):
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


def test_no_log_holds_one(stack, holding_a_secret):
    logs = files_in(stack.home / "logs", stack.home / "airflow/logs")
    assert any("task_id=deploy_tenants" in name for name in logs)
    assert holding_a_secret(logs) == []


def test_neither_an_xcom_nor_another_table_of_airflows_holds_one(state, holding_a_secret):
    tables = tables_in(state, "airflow")
    assert any(MARK in content for name, content in tables.items() if name.startswith("xcom"))
    assert holding_a_secret(tables) == []


def test_neither_the_warehouse_nor_a_raw_file_holds_one(stack, state, holding_a_secret):
    stored = files_in(stack.home / "artifacts") | tables_in(state, "cotenant")
    assert any(MARK in content for name, content in stored.items() if "manifests/tenant" in name)
    assert holding_a_secret(stored) == []


def test_no_bundle_holds_one(stack, run_id, holding_a_secret, tmp_path):
    stack.command("export", run_id, "--out", tmp_path)
    files = files_in(tmp_path)
    assert b"HF_TOKEN" in files[str(tmp_path / "templates/workloads/nimble.yaml")]
    assert holding_a_secret(files) == []
