"""Times parsing every DAG, against importing Airflow and the pod operator alone.

Each side is a new process, from its start to its exit. Ours loads the plugins, as the DAG
processor does, and fills Airflow's DagBag from `dags/`.
"""

import argparse
import os
import sys
import tempfile
from functools import partial

from benchmarks.comparison import (
    alternate,
    command_seconds,
    print_figures,
    print_machine,
    print_ratio,
)
from cotenant.common.paths import bundled_dir

IMPORT = """
import airflow
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
"""
PARSE = """
import sys
from airflow.dag_processing.dagbag import DagBag
from airflow.listeners.listener import get_listener_manager

get_listener_manager()
assert "cotenant.orchestration.plugin" in sys.modules
bag = DagBag(load_op_links=False)
assert "compare_modes" in bag.dags and not bag.import_errors, bag.import_errors
"""
# Airflow pays for these imports before it has read any DAG file.
FLOOR = IMPORT + "import airflow.dag_processing.dagbag"
SIDES = {"import alone": IMPORT, "and Airflow's parser": FLOOR, "parse": PARSE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as home:
        env = {key: text for key, text in os.environ.items() if not key.startswith("AIRFLOW")} | {
            "AIRFLOW_HOME": home,
            "COTENANT_HOME": home,
            "AIRFLOW__CORE__DAGS_FOLDER": str(bundled_dir() / "dags"),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(bundled_dir() / "plugins"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        sides = {
            name: partial(command_seconds, [sys.executable, "-c", code], env=env)
            for name, code in SIDES.items()
        }
        # Run once untimed, so that Airflow writes its settings and Python its bytecode.
        sides["parse"]()
        print_machine()
        times = alternate(sides, rounds)
    print_figures(times, "s")
    print_ratio(times["parse"], times["import alone"])


if __name__ == "__main__":
    main()
