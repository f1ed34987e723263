import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cotenant.common.paths import bundled_dir


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    settings = {
        # Airflow's database is then a SQLite file there, which nothing has opened yet.
        "AIRFLOW_HOME": str(tmp_path_factory.mktemp("airflow")),
        "AIRFLOW__CORE__DAGS_FOLDER": str(bundled_dir() / "dags"),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(bundled_dir() / "plugins"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    program = [sys.executable, Path(__file__).with_name("parse_watched.py")]
    done = subprocess.run(program, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_parsing_opens_no_socket_no_database_and_no_process(seen):
    parsing = seen["parsing"]
    assert {"bench_hami", "compare_modes", "node_probe", "power_model"} < set(parsing["dags"])
    assert "cotenant.orchestration.plugin" in parsing["modules"]
    assert (parsing["errors"], parsing["events"]) == ({}, [])


def test_the_watch_sees_a_variable_that_is_read_and_a_connection(seen):
    assert {"sqlite3.connect", "socket.connect"} <= set(seen["on_purpose"]["events"])


def test_parsing_imports_none_of_the_heavy_libraries_that_only_some_tasks_need(seen):
    heavy = {"boto3", "numba", "pandas", "pyarrow", "sklearn", "vl_convert", "xgboost"}
    assert not heavy & set(seen["parsing"]["modules"])


def test_only_the_scheduler_warms_up_before_it_forks_its_workers(seen):
    assert "cotenant.orchestration.preload" not in seen["parsing"]["modules"]
    assert "cotenant.orchestration.preload" in seen["scheduler"]["modules"]
