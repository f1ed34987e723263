"""Parses the DAGs as Airflow's DAG processor does, and prints what that touched and imported.

This is a separate program, since the tests' own process has already imported everything.
"""

import importlib
import json
import socket
import sys

import psycopg
import urllib3  # noqa: F401 - its import binds a socket to test for IPv6, so it precedes the hook.
from airflow.dag_processing.dagbag import DagBag
from airflow.listeners.listener import get_listener_manager
from airflow.models import Variable

WATCHED = ("socket.", "sqlite3.connect", "subprocess.Popen", "os.system", "os.posix_spawn")
events = []


def watch(event, _arguments):
    if event.startswith(WATCHED):
        events.append(event)


def snapshot(**more):
    seen = {"events": sorted(set(events)), "modules": sorted(sys.modules), **more}
    events.clear()
    return seen


# libpq opens its sockets unseen by Python.
psycopg.connect = psycopg.Connection.connect = lambda *_, **__: events.append("psycopg.connect")
sys.addaudithook(watch)
get_listener_manager()
bag = DagBag(load_op_links=False)
parsing = snapshot(dags=bag.dag_ids, errors=bag.import_errors)

Variable.get("unset", None)  # noqa: AIR311 - the SDK's asks a supervisor, and there is none.
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
on_purpose = snapshot()

sys.argv[1:] = ["scheduler"]
importlib.reload(sys.modules["cotenant.orchestration.plugin"])
print(json.dumps({"parsing": parsing, "on_purpose": on_purpose, "scheduler": snapshot()}))
