"""Airflow's command line, quicker to start: `python -m cotenant.stack.airflow_main ARGUMENTS`."""

import gc
import runpy

# By default Python looks for garbage after every 700 new objects, and Airflow's imports make
# millions that stay.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

if __name__ == "__main__":
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    runpy.run_module("airflow", run_name="__main__", alter_sys=True)
