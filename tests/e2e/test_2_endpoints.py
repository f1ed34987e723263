"""Runs `measure_endpoints` on the real Airflow, against stub servers that a site lists."""

import json
from functools import partial

import psutil
import pytest
import yaml

from tests.support.real_stack import eventually
from tests.support.running_servers import running_server

KEY = "sk-canary-0123456789abcdef"


@pytest.fixture
def servers(stack):
    """Yield the two servers of the site `served`, of which the second needs a key."""
    connection = {"connection_id": "served_key", "conn_type": "generic", "password": KEY}
    stack.http.post("/connections", json=connection).raise_for_status()
    path = stack.home / "templates/sites/served.yaml"
    with running_server(reply_s=0.5) as plain, running_server(reply_s=0.5, key=KEY) as guarded:
        endpoints = {"plain": plain.url, "guarded": {"url": guarded.url, "conn_id": "served_key"}}
        path.write_text(yaml.safe_dump(stack.site | {"endpoints": endpoints}))
        yield plain, guarded
    path.unlink()
    stack.http.delete("/connections/served_key")


def test_named_endpoints_are_measured_with_the_key_of_a_connection(stack, servers):
    sets = ["endpoints=plain, guarded", "concurrency=2", "duration_s=4", "output_tokens=8"]
    words = [word for each in sets for word in ("--set", each)]
    done = stack.command("run", "measure_endpoints", *words, "--wait", "--format", "json")
    assert len(json.loads(done.stdout)) == 1
    [run] = stack.rows("SELECT * FROM results.runs WHERE dag_id = 'measure_endpoints'")
    assert (run["status"], run["mode"], run["site"]) == ("succeeded", "external", "served")
    assert [set(each.keys) for each in servers] == [{None}, {f"Bearer {KEY}"}]
    files = (
        file for name in ("logs", "artifacts", "airflow") for file in (stack.home / name).rglob("*")
    )
    assert [file for file in files if file.is_file() and KEY.encode() in file.read_bytes()] == []


@pytest.mark.long
def test_a_url_is_refused_and_a_stopped_run_keeps_its_points(stack, servers):
    refused = stack.trigger("measure_endpoints", endpoints=[servers[0].url])
    assert (refused.ending(), servers[0].keys) == ("failed", [])
    run = stack.trigger("measure_endpoints", endpoints="plain", duration_s=3, trials=20)
    eventually(lambda: run.stored("points"))
    [outcome] = json.loads(stack.command("stop", "--format", "json").stdout)
    assert outcome["status"] == run.stored()[0]["status"] == "stopped"
    processes = partial(psutil.process_iter, ["cmdline"])
    eventually(lambda: not any("local_agent.py" in str(each.info) for each in processes()))
