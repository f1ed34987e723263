"""Airflow's command line, quicker to start: `python -m cotenant.stack.airflow_main ARGUMENTS`."""

import gc
import sys
from importlib import import_module

# By default Python looks for garbage after every 700 new objects, and Airflow's imports make
# millions, none of them garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    airflow = import_module("airflow.__main__")
    if sys.argv[1] == "dag-processor":
        # It forks for each DAG file, and every fork would import this anew.
        import_module("cotenant.orchestration.builders")
    airflow.main()


if __name__ == "__main__":
    main()
